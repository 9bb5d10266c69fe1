"""A connection to the Redis that replicas share."""

from __future__ import annotations

import asyncio
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

PATIENCE = 5


def connect(url: str, connections: int = 16) -> Redis:
    """Dials nothing yet. Options in the URL win over those here."""
    pool = BlockingConnectionPool.from_url(
        url,
        protocol=2,
        max_connections=connections,
        timeout=PATIENCE,
        socket_timeout=PATIENCE,
        socket_connect_timeout=PATIENCE,
        # A write that was made but not confirmed would, if sent again, seem to have lost a race.
        retry=Retry(NoBackoff(), 0),
    )
    pool.connection_class = _cancellable(pool.connection_class)
    return Redis.from_pool(pool)


def _cancellable(connection_class: Any) -> Any:
    """redis-py sends inside `asyncio.wait_for`, which on Python 3.11 drops a cancellation that comes as it ends."""

    class Cancellable(connection_class):  # type: ignore[misc]
        async def send_packed_command(self, *arguments: Any, **options: Any) -> None:
            task = asyncio.current_task()
            assert task is not None
            before = task.cancelling()
            try:
                await super().send_packed_command(*arguments, **options)
            finally:
                if task.cancelling() > before:
                    await self.disconnect(nowait=True)  # or the next command would read this one's reply
                    raise asyncio.CancelledError

    return Cancellable
