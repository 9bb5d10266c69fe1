"""Schedules. Installed only where a skill declares one, or lets its callers make them."""

from __future__ import annotations

from agentserve.server.runtime import Runtime
from agentserve.tasks.schedules.operations import ScheduleLimits, ScheduleOperations
from agentserve.tasks.schedules.repository import ScheduleRepository
from agentserve.tasks.schedules.service import ScheduleService


def install(runtime: Runtime) -> None:
    settings, repository = runtime.settings, ScheduleRepository(runtime.tasks.repository)
    limits = ScheduleLimits(*(getattr(settings, name) for name in ScheduleLimits._fields))
    ScheduleOperations(runtime.dispatcher, repository, limits)
    runtime.services["schedules"] = ScheduleService(runtime.dispatcher, repository, settings.lease)
