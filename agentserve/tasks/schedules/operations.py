"""The `schedule.*` operations."""

from __future__ import annotations

import asyncio
import functools
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from agentserve.core.calls import Call, Emit, Event, Handler
from agentserve.core.definition.catalog import CompiledSkill
from agentserve.core.definition.schedules import Timing
from agentserve.core.dispatch.access import OwnData
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.dispatch.operators import may_operate
from agentserve.core.operations import Operation, Route
from agentserve.core.principals import OPERATE, owner_of
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.core.values.blob_references import holds_blobs
from agentserve.core.values.encoder import to_json
from agentserve.storage.contract import VALUE, Record, Write
from agentserve.tasks import idempotency
from agentserve.tasks.lifecycle import timestamp
from agentserve.tasks.record import owner_index, principal_snapshot
from agentserve.tasks.schedules import access
from agentserve.tasks.schedules.firing import api_keys_of
from agentserve.tasks.schedules.models import (
    NamedSchedule,
    NewSchedule,
    ScheduleFilter,
    SchedulePage,
    ScheduleView,
)
from agentserve.tasks.schedules.record import ALL, KIND, StoredSchedule, callers_index, fingerprint
from agentserve.tasks.schedules.repository import ScheduleRepository

_LIFETIME = 30 * 24 * 3600.0
_LARGEST_PARAMS = 64 * 1024
_MOST_SCANNED = 1000
_PAGE = 100
_GUARD_SECONDS = 3600.0


class ScheduleLimits(NamedTuple):
    max_schedules_per_caller: int
    min_schedule_interval: float
    idempotency_retention: float


class ScheduleOperations:
    def __init__(
        self, dispatcher: Dispatcher, repository: ScheduleRepository, limits: ScheduleLimits
    ) -> None:
        self._repository = repository
        self._store = repository.store
        self._limits = limits
        self._admit_blobs = dispatcher.resources.admit_blobs
        self._messages = dispatcher.limits
        self._ownership = access.ScheduleOwnership(dispatcher.catalog, repository)
        # One owner's creations go in order, or each would be tried again for every other.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

        def declare(verb: str, handler: Handler, summary: str, route: Route, **own: Any) -> None:
            routes = [route._replace(id=f"schedules:{verb}")]
            dispatcher.declare(
                Operation(
                    f"schedule.{verb}", handler, summary=summary, routes=routes, rate_class="caller", **own
                )
            )

        declare(
            "create",
            self.create,
            "Make a schedule, or renew one that is the same",
            Route("POST", "/-/schedules", 201, headers={"Idempotency-Key": None}),
            access=access.SkillAdmission(),
            operands=NewSchedule,
            returns=ScheduleView,
        )
        declare(
            "list",
            self.listing,
            "List the caller's schedules",
            Route("GET", "/-/schedules"),
            access=OwnData(access.NEEDS_PRINCIPAL),
            operands=ScheduleFilter,
            returns=SchedulePage,
            read_only=True,
        )
        named = functools.partial(declare, access=self._ownership, operands=NamedSchedule)
        path = "/-/schedules/{schedule}"
        named("get", self.get, "Read a schedule", Route("GET", path), returns=ScheduleView, read_only=True)
        named("delete", self.delete, "Erase a schedule", Route("DELETE", path, 204), counts_as="control")

    async def create(self, call: Call, emit: Emit) -> Event:
        key = None
        if idempotency.HEADER in call.meta:
            key = idempotency.Key.of(call)
            key = key._replace(name=f"{key.name}:{fingerprint(call.op, str(call.subject))}")
        skill, asked = call.subject, call.operands
        if asked.params and holds_blobs(schema := skill.signature.parameters.schema):
            admitted = await self._admit_blobs(call.on_behalf_of(skill), jsontext.dumps(asked.params), schema)
            asked.params = jsontext.loads(admitted)
        async with self._turns.setdefault(owner_of(call.principal), asyncio.Lock()):
            while True:
                if key is not None and (used := await self._store.get(VALUE, key.name)):
                    return await self._repeat(call, key.read(used.body)["schedule"])
                schedule = self._checked(call)
                writes = await self._creation(schedule)
                if key is not None:
                    expires = self._store.clock() + idempotency.retention_for(
                        call, self._limits.idempotency_retention
                    )
                    writes.append(Write(key.stored(key.record(schedule=schedule.id), expires), None))
                if await self._repository.write(*writes):
                    return await self._shown(schedule)

    async def get(self, call: Call, emit: Emit) -> Event:
        return await self._shown(call.subject)

    async def delete(self, call: Call, emit: Emit) -> Event:
        schedule: StoredSchedule | None = call.subject
        if call.subject.declared:
            raise Problem.of("conflict", "The schedule is declared in its skill's code. Remove it there.")
        while schedule is not None and not await self._repository.write(schedule.deleting()):
            schedule = await self._repository.load(schedule.id)
        return Event("result")

    async def listing(self, call: Call, emit: Emit) -> Event:
        asked: ScheduleFilter = call.operands
        indexes = {owner_index(owner_of(principal)) for principal in call.subject.values()}
        if asked.owner is not None and any(map(may_operate, call.subject.values())):
            indexes, call.role = {ALL}, "operator"
        elif asked.owner not in (None, *(principal.subject for principal in call.subject.values())):
            detail = f"Only an operator may list others' schedules. That takes the scope {OPERATE}."
            raise Problem.of("forbidden", detail, missing_scopes=[OPERATE])
        page, size = SchedulePage(schedules=[], next=asked.cursor), 0
        for _ in range(_MOST_SCANNED // _PAGE):
            found = [
                one for index in indexes for one in await self._repository.listed(index, page.next, _PAGE)
            ]
            scanned = sorted(found, key=lambda schedule: schedule.id, reverse=True)[:_PAGE]
            listed = {schedule.id: schedule for schedule in scanned if self._is_listed(schedule, call)}
            statuses = await self._repository.statuses(listed.values())
            for schedule in scanned:
                if schedule.id in listed:
                    size += len(to_json(view := ScheduleView.of(schedule, statuses)))
                    if len(page.schedules) == asked.limit or (
                        page.schedules and size > self._messages.max_message
                    ):
                        return Event.of("result", page)
                    page.schedules.append(view)
                page.next = schedule.id
            if len(found) < _PAGE:
                page.next = None
                break
        return Event.of("result", page)

    def _is_listed(self, schedule: StoredSchedule, call: Call) -> bool:
        asked: ScheduleFilter = call.operands
        if asked.agent not in (None, schedule.agent) or asked.skill not in (None, schedule.skill):
            return False
        if asked.owner not in (None, "*", schedule.subject):
            return False
        visible = self._ownership.is_visible(schedule, call.subject)
        return visible and schedule.is_shown(self._repository.clock.now())

    async def _repeat(self, call: Call, schedule_id: str) -> Event:
        schedule = await self._repository.load(schedule_id)
        if schedule is None or not schedule.is_shown(self._repository.clock.now()):
            raise Problem.of("gone", "The schedule that this Idempotency-Key made was deleted or has lapsed.")
        call.reply_meta = {**call.reply_meta, "idempotent-replayed": "true"}
        return await self._shown(schedule)

    def _checked(self, call: Call) -> StoredSchedule:
        """The schedule that the call asks for, as a new one."""
        asked: NewSchedule = call.operands
        skill: CompiledSkill = call.subject
        principal, now = call.principal, self._repository.clock.now()
        assert principal is not None
        try:
            timing, params = (
                Timing.of(asked.cron, asked.every, asked.at, asked.tz),
                to_json(asked.params or {}),
            )
        except ValueError as error:
            raise Problem.of("invalid-input", f"The schedule is not valid. {error}") from None
        if timing.at is not None and timing.at <= now:
            raise Problem.of("invalid-input", f"at is in the past. It is now {timestamp(now)}.")
        if (interval := timing.least_interval(now)) < (least := self._limits.min_schedule_interval):
            detail = f"The schedule would fire twice in {interval:g} s. The least interval is {least:g} s"
            raise Problem.of("invalid-input", f"{detail} (min_schedule_interval).")
        if len(params) > _LARGEST_PARAMS:
            raise Problem.of("too-large", f"A schedule's params may have at most {_LARGEST_PARAMS} bytes.")
        skill.signature.parameters.read(params, self._messages.max_depth)
        agent, version, owner = skill.agent.key, skill.agent.definition.version, owner_of(principal)
        index = callers_index(agent, version, skill.id)
        return StoredSchedule(
            fingerprint(owner, index, timing, asked.params or {}, asked.overlap),
            *(agent, version, skill.id, timing, params.decode(), asked.overlap, owner, index),
            created=now,
            next=timing.first(now),
            principal=principal_snapshot(principal, call.meta),
            key_id=next(
                filter(None, (keys.id_of(call.meta, principal) for keys in api_keys_of(skill))), None
            ),
            expires=(timing.at or now) + _LIFETIME,
        )

    async def _creation(self, schedule: StoredSchedule) -> list[Write]:
        """A renewal carries on where the stored one is. Raises `conflict` at the cap."""
        if (stored := await self._repository.load(schedule.id)) is not None:
            if not stored.has_lapsed(schedule.created):
                schedule.resume(stored)
                return [schedule.saving()]
            schedule.revision = stored.revision
        # Each creation replaces this, so that two servers cannot both take an owner's last place.
        guard = await self._store.get(VALUE, name := f"schedules:{owner_index(schedule.owner)}")
        replacement = Record.value(name, b"", self._store.clock() + _GUARD_SECONDS)
        room = [] if stored else await self._room(schedule.owner, schedule.created)
        return [schedule.saving(), Write(replacement, guard.revision if guard else None), *room]

    async def _room(self, owner: str, now: float) -> list[Write]:
        """At the cap, one that has no firing left gives way."""
        most, index = self._limits.max_schedules_per_caller, owner_index(owner)
        if (count := await self._store.count(KIND, index)) < most:
            return []
        held = await self._repository.listed(index, None, count)
        spent = [one for one in held if one.next is None or one.has_lapsed(now)]
        if (active := len(held) - len(spent)) >= most:
            raise Problem.of(
                "conflict",
                f"This caller has {active} schedules already (max_schedules_per_caller). Delete one first.",
            )
        spent.sort(key=lambda one: one.expires or 0)
        return [one.deleting() for one in spent[: max(len(held) + 1 - most, 0)]]

    async def _shown(self, schedule: StoredSchedule) -> Event:
        return Event.of("result", ScheduleView.of(schedule, await self._repository.statuses([schedule])))
