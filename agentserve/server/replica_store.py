"""The task store's Redis, for features that replicas must also agree on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import SecretStr

from agentserve.core.problems import SetupError

if TYPE_CHECKING:
    from agentserve.server.settings import Settings


def redis_url(settings: Settings) -> str | None:
    """As redis-py takes it, without the store's own options; None if the store is not a Redis."""
    store = getattr(settings, "store", None)
    url = store.get_secret_value() if isinstance(store, SecretStr) else str(store)
    if not url.strip().lower().startswith(("redis://", "rediss://")):
        return None
    try:
        from agentserve.tasks.redis.location import Location
    except ImportError:
        raise SetupError("A Redis store needs the redis extra: pip install '.[redis]'.") from None
    return Location.parse(url).url()
