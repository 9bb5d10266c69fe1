"""The operands and replies of the `schedule.*` operations."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import from_json

from agentserve.core.definition.schedules import Overlap
from agentserve.tasks.lifecycle import timestamp
from agentserve.tasks.record import Status, made_at
from agentserve.tasks.schedules.record import SCHEDULE_ID, StoredSchedule

_Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]


class NewSchedule(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelt `tz` must not mean UTC

    agent: str | None = Field(None, description="Default: the server's default agent.")
    skill: str | None = Field(None, description="Default: the agent's default skill.")
    params: dict[str, Any] | None = None
    cron: str | None = Field(None, description="Five fields, as in `0 7 * * MON-FRI`.")
    every: float | None = Field(None, description="Seconds between firings.")
    at: datetime | None = Field(None, description="The time of a single firing, with an offset.")
    tz: str = Field("UTC", description="The time zone of the cron line.")
    overlap: Overlap = Field("skip", description="Whether to fire while the last task is unfinished.")


class NamedSchedule(BaseModel):
    schedule: str


class ScheduleFilter(BaseModel):
    agent: str | None = None
    skill: str | None = None
    owner: str | None = Field(None, description="A subject, or * for everyone. For operators.")
    limit: int = Field(50, ge=1, le=500)
    cursor: str | None = Field(None, pattern=f"^{SCHEDULE_ID.pattern}$")


class SkippedFiring(BaseModel):
    due: _Time
    code: str = Field(description="`overlap`, or the code of the problem that refused it.")
    detail: str


class LastRun(BaseModel):
    time: _Time = Field(description="When its task was made.")
    status: Status | None = Field(description="Null once the task is erased.")


class ScheduleView(BaseModel):
    id: str
    agent: str
    skill: str
    params: dict[str, Any]
    cron: str | None
    every: float | None
    at: _Time | None
    tz: str
    overlap: Overlap
    next: _Time | None = Field(description="Null once it has no firing left.")
    expires: _Time | None = Field(description="When it lapses, unless it is created again.")
    owner: str | None = Field(description="The subject who made it, unless it is declared.")
    declared: bool = Field(description="Whether it comes from the skill's code.")
    task: str | None = Field(description="The latest task that it made.")
    last: LastRun | None = Field(description="When that task was made, and how it stands.")
    skipped: SkippedFiring | None = Field(description="Why the latest firing made no task.")

    @classmethod
    def of(cls, schedule: StoredSchedule, statuses: Mapping[str, Status]) -> ScheduleView:
        """`statuses` are those of tasks, by id."""
        task = schedule.task
        cron, every, at, tz = schedule.timing
        return cls(
            id=schedule.id,
            agent=schedule.agent,
            skill=schedule.skill,
            params=from_json(schedule.params),
            cron=cron,
            every=every,
            at=_time(at),
            tz=tz,
            overlap=schedule.overlap,
            next=_time(schedule.next),
            expires=_time(schedule.expires),
            owner=schedule.subject,
            declared=schedule.declared,
            task=task,
            last=LastRun(time=timestamp(made_at(task)), status=statuses.get(task)) if task else None,
            skipped=SkippedFiring(**schedule.skipped) if schedule.skipped else None,
        )


class SchedulePage(BaseModel):
    schedules: list[ScheduleView]
    next: str | None = Field(description="The cursor of the next page.")


def _time(moment: float | None) -> str | None:
    return None if moment is None else timestamp(moment)
