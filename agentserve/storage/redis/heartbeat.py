"""The program that keeps a key alive in Redis while its parent runs. It reads its orders from stdin."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import sys

from redis import Redis, RedisError

from agentserve.storage.presence import is_stopped
from agentserve.storage.redis.memory import EVEN_IF_FULL


def beat(url: str, key: str, lease: float, parent: int) -> None:
    redis, lasting = Redis.from_url(url), max(1, round(lease * 1000))

    def renew() -> None:
        with contextlib.suppress(RedisError, OSError):
            if not is_stopped(parent) and not redis.pexpire(key, lasting):
                redis.eval(EVEN_IF_FULL + "redis.call('SET', KEYS[1], '', 'PX', ARGV[1])", 1, key, lasting)

    renew()
    os.close(sys.stdout.fileno())  # which tells the parent to go on
    # The pipe ends with the parent, unless a child that it forked holds it open.
    while not select.select([sys.stdin], [], [], lease / 4)[0] and os.getppid() == parent:
        renew()
    with contextlib.suppress(RedisError, OSError):
        redis.delete(key)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to the whole group, they only begin a drain
        signal.signal(number, signal.SIG_IGN)
    beat(**json.loads(sys.stdin.readline() or sys.exit()))
