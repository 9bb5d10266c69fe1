"""Turns a schedule that is due into a task, by way of an ordinary call."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from agentserve.core import meta
from agentserve.core.backoff import Backoff
from agentserve.core.calls import Call, discard
from agentserve.core.definition.catalog import CompiledSkill
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.principals import LOCAL_USER, Principal
from agentserve.core.problems import Problem
from agentserve.security.auth.api_keys import APIKeys
from agentserve.tasks.lifecycle import timestamp
from agentserve.tasks.record import Change
from agentserve.tasks.schedules.declarations import principal_for
from agentserve.tasks.schedules.record import StoredSchedule
from agentserve.tasks.schedules.repository import ScheduleRepository

log = logging.getLogger("agentserve")

_BACKOFF = Backoff(1.0, 60.0, jitter=0.2)
_PASSING = frozenset({499, 503, 504})  # such as a full queue, an outage or a drain
_LONGEST_DETAIL = 500


class Firing:
    def __init__(self, dispatcher: Dispatcher, repository: ScheduleRepository, lease: float) -> None:
        self._dispatcher = dispatcher
        self._repository = repository
        self._clock = repository.clock
        self._lease = lease

    async def fire(self, schedule: StoredSchedule, skills: Sequence[CompiledSkill]) -> None:
        """`skills` has its skill, in one version or more, oldest first. Raises StoreError.

        Only the write that makes the task keeps a firing from making two. The claim before it keeps the
        servers that lose from using up the caller's rate limit.
        """
        if await self._overlaps(schedule):
            detail = f"The task of an earlier firing, {schedule.task}, is unfinished."
            await self._skip(schedule, "overlap", detail)
            return
        schedule.held_until = self._clock.now() + self._lease
        if not await self._repository.write(claim := schedule.saving()):
            return
        schedule.revision = claim.record.revision
        named = [skill for skill in skills if skill.id == schedule.skill]
        same = (skill for skill in named if skill.agent.definition.version == schedule.version)
        skill = next(same, named[-1])
        try:
            call = self._call(schedule, skill)
        except Problem as problem:
            call = Call(skill.agent.key, skill.id, b"{}", {}, "schedule")
            call.target, call.principal = skill, Principal(**schedule.principal or {})
            outcome = self._dispatcher.refuse(call, problem)
        else:
            outcome = await self._dispatcher.dispatch(call, discard)
        # Neither of these is written if the schedule has moved on.
        if (refusal := outcome.problem) is not None and refusal.status in _PASSING:
            await self._postpone(schedule)
        elif refusal is not None:
            await self._skip(schedule, refusal.code, refusal.detail)

    async def _overlaps(self, schedule: StoredSchedule) -> bool:
        if schedule.overlap == "allow" or schedule.task is None:
            return False
        task = await self._repository.tasks.load(schedule.task)
        return task is not None and not task.finished

    def _call(self, schedule: StoredSchedule, skill: CompiledSkill) -> Call:
        """Raises the reason why its owner can no longer make one."""

        async def amend(change: Change) -> None:
            if (
                latest := await self._repository.load(schedule.id)
            ) is None or latest.revision != schedule.revision:
                raise Problem.of("conflict", "The schedule was deleted, renewed or fired by another server.")
            change.task.labels |= {"schedule": latest.id, "schedule.due": timestamp(latest.next or 0)}
            latest.task, latest.skipped = change.task.id, None
            latest.advance(self._clock.now())
            change.others.append(latest.saving())

        call = Call(
            skill.agent.key, skill.id, schedule.params.encode(), {"prefer": "respond-async"}, "schedule"
        )
        call.version, call.amend = skill.agent.definition.version, amend
        if skill.stateful:  # or each firing would begin a conversation, until there was room for no more
            call.meta = {**call.meta, meta.CONVERSATION: f"schedule-{schedule.id}"}
        call.principal = _caller(schedule, skill)
        return call

    async def _postpone(self, schedule: StoredSchedule) -> None:
        schedule.failures += 1
        schedule.held_until = self._clock.now() + _BACKOFF.delay(schedule.failures)
        await self._repository.write(schedule.saving())

    async def _skip(self, schedule: StoredSchedule, code: str, detail: str) -> None:
        is_news = (schedule.skipped or {}).get("code") != code
        due = timestamp(schedule.next or 0)
        schedule.skipped = {"due": due, "code": code, "detail": detail[:_LONGEST_DETAIL]}
        schedule.advance(self._clock.now())
        if await self._repository.write(schedule.saving()) and schedule.declared and is_news:
            log.warning("A schedule of %s/%s skipped a firing. %s", schedule.agent, schedule.skill, detail)


def api_keys_of(skill: CompiledSkill) -> list[APIKeys]:
    return [one for one in skill.gate.authenticators if isinstance(one, APIKeys)]


def _caller(schedule: StoredSchedule, skill: CompiledSkill) -> Principal | None:
    """The holder of an API key is looked up afresh. Of any other caller there is only what it once proved."""
    if schedule.principal is None:
        return principal_for(skill)
    owner = Principal(**schedule.principal)
    if owner.identity == LOCAL_USER.identity:
        return None
    if schedule.key_id is None:
        return owner
    for keys in api_keys_of(skill):
        if (holder := keys.holder_of(schedule.key_id)) is not None and holder.identity == owner.identity:
            return holder
    raise Problem.of(
        "unauthenticated",
        "The API key that made the schedule was revoked or has expired. Renew the schedule with another.",
    )
