"""Replicas: task records in Redis, and Docket to bring their ids to workers."""

from __future__ import annotations

from importlib.util import find_spec

from agentserve.core.problems import SetupError
from agentserve.tasks.store import Delivery, Store


def connect(url: str, *, lease: float, concurrency: int) -> tuple[Store, Delivery]:
    """Dials nothing yet. Raises SetupError for a URL that cannot be used, or without the `redis` extra."""
    if not (find_spec("redis") and find_spec("docket")):
        raise SetupError(
            "A Redis store needs the libraries pydocket and redis. Install them with "
            "`pip install '.[redis]'` in agentserve's source folder."
        )
    from agentserve.tasks.redis.delivery import DocketDelivery
    from agentserve.tasks.redis.location import Location
    from agentserve.tasks.redis.store import RedisStore

    store = RedisStore(Location.parse(url))
    return store, DocketDelivery(store, lease, concurrency)
