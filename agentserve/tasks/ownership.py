"""Whose a task is."""

from __future__ import annotations

import contextlib

from agentserve.core.calls import Call
from agentserve.core.definition.catalog import Catalog
from agentserve.core.dispatch.access import Owned, Owner
from agentserve.core.problems import Problem
from agentserve.tasks.record import TASK_ID, Task
from agentserve.tasks.repository import TaskRepository, task_not_found


class Ownership(Owner):
    """The rule for an operation whose operand `task` names one."""

    def __init__(self, catalog: Catalog, repository: TaskRepository) -> None:
        super().__init__(lambda call: self._load(call.operands.task), task_not_found)
        self._catalog = catalog
        self._repository = repository

    async def owned(self, call: Call, task_id: str) -> Task:
        """The task, if it is the caller's."""
        task: Task = await self.check(call, self._catalog, await self._load(task_id))
        return task

    def of(self, task: Task) -> Owned:
        skill = None
        with contextlib.suppress(Problem):
            skill = self._catalog.find(task.agent, task.version).skills.get(task.skill)
        return Owned(task, task.owner, skill.gate if skill else None)

    async def _load(self, task_id: str) -> Owned | None:
        task = await self._repository.load(task_id) if TASK_ID.fullmatch(task_id) else None
        return self.of(task) if task else None
