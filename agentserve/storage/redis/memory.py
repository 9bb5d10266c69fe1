"""What is done about a Redis that has reached its `maxmemory`."""

from __future__ import annotations

from redis.asyncio import Redis
from redis.exceptions import OutOfMemoryError, ResponseError

from agentserve.storage.redis.layout import PREFIX

# A full Redis refuses a script only at its first write, and never for a deletion. So a script that begins
# with this runs whole.
EVEN_IF_FULL = f"redis.call('DEL', '{PREFIX}nothing')\n"
# How far beyond `maxmemory` a process may go for records that exist, such as with results and cancels.
RESERVE = 1024 * 1024


def is_out_of_memory(error: Exception) -> bool:
    """Before version 7, Redis wraps the error of a command in a script in another."""
    return isinstance(error, OutOfMemoryError) or "OOM command not allowed" in str(error)


async def require_room(redis: Redis, size: int) -> None:
    """Raises OutOfMemoryError in place of sending that many bytes to a Redis that would refuse them.

    Even a refused command takes twice its size in buffers for a while, so retries alone could keep Redis full.
    """
    try:
        memory = await redis.info("memory")
    except ResponseError:  # it is not allowed
        return
    used = memory.get("used_memory", 0) - memory.get("mem_not_counted_for_evict", 0)
    if memory.get("maxmemory_policy") == "noeviction" and 0 < memory.get("maxmemory", 0) < used + 2 * size:
        raise OutOfMemoryError
