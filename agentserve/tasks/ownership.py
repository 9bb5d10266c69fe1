"""Who may see a task."""

from __future__ import annotations

import contextlib

from agentserve.core.calls import Call
from agentserve.core.definition.catalog import Catalog
from agentserve.core.gate import Gate, presents_credentials
from agentserve.core.principals import Principal
from agentserve.core.problems import Problem
from agentserve.tasks.record import ANONYMOUS, TASK_ID, Task, owner_of
from agentserve.tasks.repository import TaskRepository, task_not_found


class Ownership:
    def __init__(self, catalog: Catalog, repository: TaskRepository) -> None:
        self._catalog = catalog
        self._repository = repository
        self._gates = [skill.gate for skill in self._catalog.skills()]
        self._distinct_gates = [*{gate.authenticators: gate for gate in self._gates}.values()]

    async def owned(self, call: Call, task_id: str) -> Task:
        """The task, if it is the caller's. Anyone else is told what they would be told if it did not exist."""
        task = await self._repository.load(task_id) if TASK_ID.fullmatch(task_id) else None
        gate = self._gate_of(task) if task else None
        if task is not None and task.owner == ANONYMOUS:
            if gate is not None:
                await gate.admit(call)
            return task
        identified = await self._identify(call, gate)
        for candidate, principal in identified.items():
            if task and owner_of(principal) == task.owner and _same_proof(gate, candidate):
                call.principal = principal
                if gate is not None:
                    await gate.admit(call)
                return task
        presented = presents_credentials(call.meta)
        if not identified and (presented or not any(gate.open or gate.public for gate in self._gates)):
            await self._demand_credentials(call)  # so that a client with an old token renews it
        raise task_not_found()

    async def lister(self, call: Call) -> dict[Gate, Principal]:
        """Who asks for a list, for `may_see`. Raises for an anonymous caller."""
        identified = await self._identify(call)
        if not identified:
            await self._demand_credentials(call)
            raise Problem.of("forbidden", "Anonymous callers cannot list tasks. Keep the id of each instead.")
        call.principal = next(iter(identified.values()))
        return identified

    def may_see(self, task: Task, identified: dict[Gate, Principal]) -> bool:
        gate = self._gate_of(task)
        return any(
            owner_of(principal) == task.owner
            and _same_proof(gate, candidate)
            and (gate is None or gate.open or gate.permits(principal))
            for candidate, principal in identified.items()
        )

    def _gate_of(self, task: Task) -> Gate | None:
        """None once the skill is no longer served."""
        with contextlib.suppress(Problem):
            skill = self._catalog.find(task.agent, task.version).skills.get(task.skill)
            return skill.gate if skill else None
        return None

    async def _identify(self, call: Call, own: Gate | None = None) -> dict[Gate, Principal]:
        """Who the caller is to each set of authenticators. Two sets may give one name to different people."""
        gates = [own] if own and own.authenticators else self._distinct_gates
        if call.principal is not None:
            return dict.fromkeys(gates, call.principal)
        identified, refusal = {}, None
        for gate in gates:
            try:
                if (principal := await gate.identify(call)) is not None:
                    identified[gate] = principal
            except Problem as problem:
                refusal = refusal or problem
        if refusal is not None and not identified:
            raise refusal
        return identified

    async def _demand_credentials(self, call: Call) -> None:
        for gate in self._gates:
            if gate.authenticators and not gate.public:
                await gate.admit(call)


def _same_proof(gate: Gate | None, candidate: Gate) -> bool:
    return gate is None or not gate.authenticators or gate.authenticators == candidate.authenticators
