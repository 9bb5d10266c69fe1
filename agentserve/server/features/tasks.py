"""Durable tasks and idempotency keys."""

from __future__ import annotations

from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from agentserve.core.problems import SetupError
from agentserve.storage.open import is_redis
from agentserve.tasks.engine import TaskEngine
from agentserve.tasks.record import Policy
from agentserve.tasks.running.polling import PollingDelivery
from agentserve.tasks.sqlite.store import SqliteStore
from agentserve.tasks.store import Delivery, Store
from agentserve.transports.http.task_routes import add_task_routes

if TYPE_CHECKING:
    from agentserve.server.runtime import Runtime


def install(runtime: Runtime) -> None:
    policy = Policy(**{field.name: getattr(runtime.settings, field.name) for field in fields(Policy)})
    engine = runtime.services["tasks"] = TaskEngine(runtime.dispatcher, *_backend(runtime, policy), policy)
    runtime.gauges["agentserve_task_queue_depth"] = ("Tasks waiting to run.", engine.queue_depth)
    add_task_routes(runtime.http)


def _backend(runtime: Runtime, policy: Policy) -> tuple[Store, Delivery]:
    url = runtime.settings.store
    if url and is_redis(url):
        from agentserve.tasks.redis import connect

        return connect(url, lease=policy.lease, concurrency=policy.task_concurrency)
    store = SqliteStore(sqlite_path(url) if url else runtime.state_dir / "tasks.db")
    return store, PollingDelivery(store, policy.max_queued_tasks)


def sqlite_path(url: str) -> Path:
    """As SQLAlchemy reads it: three slashes before a relative path, and so four in all for an absolute one."""
    path = url.removeprefix("sqlite:///")
    if not path or "://" in path or path == ":memory:":  # the value is not shown: it may hold a password
        raise SetupError("--store takes a file's path, sqlite:///FILE, redis://HOST or rediss://HOST.")
    return Path(path).expanduser()
