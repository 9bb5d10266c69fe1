"""A connection to the Redis that replicas share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from agentserve.core.problems import SetupError

if TYPE_CHECKING:
    from redis.asyncio import Redis

_PATIENCE = 5


def redis_url(store: object) -> str | None:
    """The store's URL, if it is a Redis."""
    return store if isinstance(store, str) and store.lower().startswith(("redis://", "rediss://")) else None


def connect(url: str) -> Redis:
    try:
        from redis.asyncio import BlockingConnectionPool, Redis
    except ImportError:
        raise SetupError("A Redis store needs the redis library: pip install '.[redis]'.") from None
    pool = BlockingConnectionPool.from_url(
        url, max_connections=16, timeout=_PATIENCE, socket_timeout=_PATIENCE, socket_connect_timeout=_PATIENCE
    )
    return Redis.from_pool(pool)
