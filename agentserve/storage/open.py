"""The task store's Redis, for features that replicas must also agree on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from agentserve.core.problems import MissingExtra

if TYPE_CHECKING:
    from agentserve.server.settings.model import Settings


def is_redis(store: str) -> bool:
    return store.strip().lower().startswith(("redis://", "rediss://"))


def redis_url(settings: Settings) -> str | None:
    """As redis-py takes it, without the store's own options; None if the store is not a Redis."""
    if not settings.store or not is_redis(settings.store):
        return None
    try:
        from agentserve.tasks.redis.location import Location
    except ImportError as error:
        raise MissingExtra("A Redis store", "redis", error) from None
    return Location.parse(settings.store).url()
