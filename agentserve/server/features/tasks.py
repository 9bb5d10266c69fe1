"""Durable tasks and idempotency keys."""

from __future__ import annotations

from dataclasses import fields

from agentserve.server.runtime import Runtime
from agentserve.tasks.engine import TaskEngine
from agentserve.tasks.record import Policy


def install(runtime: Runtime) -> None:
    policy = Policy(**{field.name: getattr(runtime.settings, field.name) for field in fields(Policy)})
    engine = runtime.services["tasks"] = TaskEngine(runtime.dispatcher, runtime.store, policy)
    runtime.gauges["agentserve_task_queue_depth"] = ("Tasks waiting to run.", engine.queue_depth)
