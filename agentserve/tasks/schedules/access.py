"""Who may make a schedule, and who may see one."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from agentserve.core.calls import Call
from agentserve.core.definition.catalog import Catalog, CompiledSkill
from agentserve.core.dispatch.access import Owned, Owner
from agentserve.core.dispatch.operators import admit_operator, operator_of
from agentserve.core.dispatch.screening import screen_gates
from agentserve.core.dispatch.versions import select_agent, signal_lifecycle
from agentserve.core.gate import Gate
from agentserve.core.operations import AccessRule
from agentserve.core.principals import Principal
from agentserve.core.problems import Problem
from agentserve.tasks.schedules.record import SCHEDULE_ID, StoredSchedule
from agentserve.tasks.schedules.repository import ScheduleRepository

NEEDS_PRINCIPAL = "Anonymous callers cannot have schedules. Call with credentials that the skill accepts."


class SkillAdmission(AccessRule):
    """A caller with a principal who may call the skill that the operands name. The subject is that skill."""

    personal = reads_operands = True

    async def screen(self, call: Call, catalog: Catalog) -> None:
        await screen_gates(call, (skill.gate for skill in catalog.skills()))

    async def admit(self, call: Call, catalog: Catalog) -> CompiledSkill:
        call.reply_meta = {**call.reply_meta, "cache-control": "no-store"}
        agent, named = select_agent(catalog, call), call.operands.skill or call.skill
        if agent.private and agent.named(named) is None:
            await agent.gate.admit(call)  # or the refusal would suggest its skills to anyone
        skill = agent.find(named)
        call.agent, call.skill = agent.key, skill.id
        await skill.gate.admit(call)
        if not skill.schedulable:
            raise Problem.of(
                "forbidden", f"The skill {skill} cannot be scheduled. It needs schedulable=True."
            )
        if call.principal is None:
            raise Problem.of("forbidden", NEEDS_PRINCIPAL)
        signal_lifecycle(call, agent, skill)
        return skill


class ScheduleOwnership(Owner):
    """The owner of the schedule that the operand `schedule` names, or an operator."""

    def __init__(self, catalog: Catalog, repository: ScheduleRepository) -> None:
        super().__init__(self._load, schedule_not_found)
        self._catalog = catalog
        self._repository = repository

    def of(self, schedule: StoredSchedule) -> Owned:
        """An owner who has lost the skill's scope may still learn why it is skipped, and delete it."""
        skill = None
        with contextlib.suppress(Problem):
            skill = self._catalog.find(schedule.agent, schedule.version).skills.get(schedule.skill)
        return Owned(schedule, schedule.owner, skill.gate.variant() if skill else None)

    async def check(self, call: Call, catalog: Catalog, found: Owned | None) -> StoredSchedule:
        try:
            schedule: StoredSchedule = await super().check(call, catalog, found)
        except Problem as problem:
            if found is None or problem.status != 404:
                raise
            schedule = found.value
            if not await admit_operator(call, catalog, found, schedule.tenant):
                raise
        return schedule

    def is_visible(self, schedule: StoredSchedule, known: Mapping[Gate, Principal]) -> bool:
        owned = self.of(schedule)
        return owned.is_of(known) or operator_of(self._catalog, owned, schedule.tenant, known) is not None

    async def _load(self, call: Call) -> Owned | None:
        named = call.operands.schedule
        schedule = await self._repository.load(named) if SCHEDULE_ID.fullmatch(named) else None
        return self.of(schedule) if schedule and schedule.is_shown(self._repository.clock.now()) else None


def schedule_not_found() -> Problem:
    return Problem.of("not-found", "There is no such schedule. It may have been deleted, or have lapsed.")
