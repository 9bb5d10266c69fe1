"""Replicas: task records in Redis, and Docket to bring their ids to workers."""

from __future__ import annotations

from agentserve.core.problems import MissingExtra
from agentserve.tasks.store import Delivery, Store


def connect(url: str, *, lease: float, concurrency: int) -> tuple[Store, Delivery]:
    """Dials nothing yet. Raises SetupError for a URL that cannot be used, or without the `redis` extra."""
    try:
        from agentserve.tasks.redis.location import Location
        from agentserve.tasks.redis.store import RedisStore
        from agentserve.tasks.running.docket import DocketDelivery
    except ImportError as error:
        raise MissingExtra("A Redis store", "redis", error) from None

    store = RedisStore(Location.parse(url))
    return store, DocketDelivery(store, lease, concurrency)
