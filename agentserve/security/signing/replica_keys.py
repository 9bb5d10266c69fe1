"""Replicas tell each other their public keys, so that each serves the same key set. No secret is stored."""

from __future__ import annotations

import json
import logging
from typing import Any

from agentserve.storage.redis.connection import connect

log = logging.getLogger("agentserve")

_KEY = "agentserve:signing-keys"
# A key outlasts its last replica by this long, which is far longer than a descriptor may be cached.
LEASE = 600


class ReplicaKeys:
    def __init__(self, url: str) -> None:
        self._redis = connect(url)
        self._known: list[dict[str, Any]] = []

    async def exchange(self, own: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Renew our keys and return everyone's. While Redis is away, those last seen stand."""
        from redis import RedisError

        try:
            now, _ = await self._redis.time()  # one clock for all replicas
            async with self._redis.pipeline() as steps:
                steps.zadd(_KEY, {json.dumps(key, sort_keys=True): now + LEASE for key in own})
                steps.zremrangebyscore(_KEY, "-inf", now)
                steps.zrange(_KEY, 0, -1)
                self._known = [json.loads(entry) for entry in (await steps.execute())[-1]]
        except (RedisError, OSError) as error:
            log.warning("Public signing keys could not be shared through Redis (%s).", type(error).__name__)
        named = {key["kid"]: dict(sorted(key.items())) for key in [*self._known, *own]}
        return [named[name] for name in sorted(named)]

    async def close(self) -> None:
        await self._redis.aclose()
