"""A connection to the Redis that replicas share."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from redis.asyncio import Redis

PATIENCE = 5


def connect(url: str, connections: int = 16) -> Redis:
    """Dials nothing yet. Options in the URL win over those here."""
    from redis.asyncio import BlockingConnectionPool, Redis
    from redis.asyncio.retry import Retry
    from redis.backoff import NoBackoff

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
    return Redis.from_pool(pool)
