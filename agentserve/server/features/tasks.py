"""Durable tasks and idempotency keys."""

from __future__ import annotations

from dataclasses import fields

from agentserve.core.problems import MissingExtra
from agentserve.server.runtime import Runtime
from agentserve.tasks.engine import TaskEngine
from agentserve.tasks.record import Policy
from agentserve.tasks.repository import TaskRepository
from agentserve.tasks.running.delivery import Delivery, PollingDelivery


def install(runtime: Runtime) -> None:
    policy = Policy(**{field.name: getattr(runtime.settings, field.name) for field in fields(Policy)})
    repository = TaskRepository(runtime.store, runtime.dispatcher.resources.clock)
    engine = runtime.services["tasks"] = TaskEngine(
        runtime.dispatcher, repository, _delivery(repository, policy), policy
    )
    runtime.gauges["agentserve_task_queue_depth"] = ("Tasks waiting to run.", engine.queue_depth)


def _delivery(repository: TaskRepository, policy: Policy) -> Delivery:
    if not repository.store.replicated:
        return PollingDelivery(repository, policy.max_queued_tasks)
    try:
        from agentserve.tasks.running.docket import DocketDelivery
    except ImportError as error:
        raise MissingExtra("A Redis store", "redis", error) from None
    return DocketDelivery(repository, policy.lease, policy.task_concurrency)
