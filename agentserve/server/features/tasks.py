"""Durable tasks and idempotency keys."""

from __future__ import annotations

from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from agentserve.core.problems import SetupError
from agentserve.server.replica_store import is_redis
from agentserve.server.setting_types import Count, Seconds
from agentserve.tasks.engine import TaskEngine
from agentserve.tasks.policy import Policy
from agentserve.tasks.polling import PollingDelivery
from agentserve.tasks.sqlite.store import SqliteStore
from agentserve.tasks.store import Delivery, Store
from agentserve.transports.http.task_routes import add_task_routes

if TYPE_CHECKING:
    from agentserve.server.runtime import Runtime

_DEFAULT = Policy()


class TaskSettings(BaseModel):
    store: str | None = Field(
        None,
        repr=False,
        description="Where tasks are kept: sqlite:///FILE or redis://HOST. Default: the state folder.",
    )
    lease: Seconds = Field(_DEFAULT.lease, description="Seconds before a dead worker's tasks are taken over.")
    task_attempts: Count = Field(
        _DEFAULT.task_attempts, description="Crashes that a resumable task may meet."
    )
    task_concurrency: Count = Field(
        _DEFAULT.task_concurrency, description="Tasks that a worker runs at once."
    )
    max_queued_tasks: Count = Field(_DEFAULT.max_queued_tasks, description="Waiting tasks; more get 503.")
    max_task_log: Count = Field(_DEFAULT.max_task_log, description="Bytes of events logged for one task.")
    task_retention: Seconds = Field(_DEFAULT.task_retention, description="Seconds a finished task is kept.")
    question_timeout: Seconds = Field(
        _DEFAULT.question_timeout, description="Seconds before a task's question expires, unless it says."
    )
    park_after: Seconds = Field(
        _DEFAULT.park_after, description="Seconds a resumable task waits in memory for an answer or a retry."
    )
    idempotency_retention: Seconds = Field(
        _DEFAULT.idempotency_retention, description="Seconds an Idempotency-Key is remembered."
    )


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
