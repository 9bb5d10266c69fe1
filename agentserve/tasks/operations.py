"""The `task.*` operations, and who may use them."""

from __future__ import annotations

import contextlib
import functools
from time import monotonic
from typing import Any

import orjson
from pydantic import BaseModel, ConfigDict, Field

from agentserve.core import meta
from agentserve.core.calls import FINAL_EVENTS, Call, Emit, Event, Handler
from agentserve.core.definition.catalog import Catalog
from agentserve.core.dispatch.access import OwnData, Owned, Owner
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.operations import Operation, Route
from agentserve.core.principals import owner_of
from agentserve.core.problems import Problem
from agentserve.core.values.encoder import to_json
from agentserve.storage.contract import StoreError
from agentserve.tasks import lifecycle
from agentserve.tasks.record import TASK_ID, Policy, Status, Task
from agentserve.tasks.repository import TaskRepository, refusing_outages, task_not_found
from agentserve.tasks.routes import ROUTES
from agentserve.tasks.workflow import questions
from agentserve.tasks.workflow.journal import attempt_behind

_MOST_SCANNED = 1000
_UNWINDING_SECONDS = 5.0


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


class _Operands(BaseModel):
    model_config = ConfigDict(extra="ignore")


class _Named(_Operands):
    task: str


class _Watch(_Named):
    after: int | None = Field(None, ge=0, lt=2**53)


class _Answer(_Named):
    question: str = Field(max_length=64)
    data: Any


class _Listing(_Operands):
    status: Status | None = None
    agent: str | None = None
    skill: str | None = None
    labels: dict[str, str] | None = None
    limit: int | None = Field(None, ge=1, le=500)
    cursor: str | None = Field(None, pattern=f"^{TASK_ID.pattern}$")

    def admits(self, task: Task) -> bool:
        asked = [(self.status, task.status), (self.agent, task.agent), (self.skill, task.skill)]
        labelled = (self.labels or {}).items() <= task.labels.items()
        return labelled and all(wanted in (None, found) for wanted, found in asked)


class TaskOperations:
    def __init__(self, dispatcher: Dispatcher, repository: TaskRepository, policy: Policy) -> None:
        self.ownership = Ownership(dispatcher.catalog, repository)
        self._limits = dispatcher.limits
        self._repository = repository
        self._policy = policy

        def declare(name: str, handler: Handler, summary: str, **own: Any) -> None:
            usual: Any = {
                "access": self.ownership,
                "operands": _Named,
                "routes": [ROUTES[name]],
                "returns": "Task",
            }
            dispatcher.declare(Operation(name, handler, summary=summary, rate_class="caller", **usual | own))

        declare(
            "task.list",
            self.list,
            "List the caller's tasks",
            access=OwnData("Anonymous callers cannot list tasks. Keep the id of each instead."),
            operands=_Listing,
            read_only=True,
            returns="TaskPage",
        )
        declare(
            "task.watch",
            self.watch,
            "Follow a task",
            operands=_Watch,
            read_only=True,
            timing="endless",
            counts_as="watcher",
        )
        control = functools.partial(declare, counts_as="control")
        control("task.delete", self.delete, "Erase a task")
        # A task that a drain is waiting for may itself be waiting for one of these three.
        control("task.answer", self.answer, "Answer its question", operands=_Answer, during_drain=True)
        control("task.cancel", self.cancel, "Cancel a task", during_drain=True)
        routes = [ROUTES["task.get"], Route("HEAD", ROUTES["task.watch"].path)]  # a stream would never end
        # A control too, since it tells which question to answer.
        control(
            "task.get",
            self.get,
            "Read a task",
            routes=routes,
            read_only=True,
            during_drain=True,
            may_wait=True,
        )
        dispatcher.operation_stages.append(_refusing_outages)

    async def get(self, call: Call, emit: Emit) -> Event:
        task: Task = call.subject
        if seconds := patience(call):
            return await self._shown(await self._repository.wait_until(task.id, needs_caller, seconds))
        return await self._shown(task)

    async def watch(self, call: Call, emit: Emit) -> Event:
        asked: _Watch = call.operands
        task: Task = call.subject
        seen = min(asked.after or 0, task.seq - 1) if task.finished else asked.after or 0
        if seen > task.seq:
            raise Problem.of(
                "invalid-input", f"The task has only {task.seq} events, so none is after {seen}."
            )
        if seen == task.seq:
            await emit(Event("opened"))
        with self._repository.following(task) as latest:
            while True:
                async for logged in self._repository.log(task.id, seen, (await latest()).seq):
                    if logged.kind in FINAL_EVENTS:
                        return logged.event()
                    await emit(logged.event())
                    seen = logged.seq

    async def answer(self, call: Call, emit: Emit) -> Event:
        asked: _Answer = call.operands
        try:
            data = to_json(asked.data)
        except ValueError as error:
            raise Problem.of("invalid-input", f"The answer is not valid: {error}.") from None
        return await self._shown(await questions.answer(self._repository, asked.task, asked.question, data))

    async def cancel(self, call: Call, emit: Emit) -> Event:
        task: Task = call.subject
        return await self._shown(
            await self._repository.update(task.id, lambda change: lifecycle.cancel(change, self._policy))
        )

    async def delete(self, call: Call, emit: Emit) -> Event:
        task: Task = call.subject
        if task.suspended or (task.finished and task.ready):
            await self._unwind(task.id)
        await self._repository.erase(task.id)
        return Event("result")

    async def list(self, call: Call, emit: Emit) -> Event:
        asked: _Listing = call.operands
        limit, cursor = asked.limit or 50, asked.cursor
        views: list[bytes] = []
        size = 0
        for _ in range(_MOST_SCANNED // max(limit, 20)):
            owners = set(map(owner_of, call.subject.values()))
            found = [
                task for owner in owners for task in await self._repository.owned(owner, cursor, limit + 1)
            ]
            for task in sorted(found, key=lambda task: task.id, reverse=True)[: limit + 1]:
                if asked.admits(task) and self.ownership.of(task).is_of(call.subject):
                    view = await self._repository.view(task)
                    if len(views) == limit or (views and size + len(view) > self._limits.max_message):
                        return _page(views, cursor)
                    views.append(view)
                    size += len(view)
                cursor = task.id
            if len(found) <= limit:
                return _page(views, None)
        return _page(views, cursor)

    async def _unwind(self, task_id: str) -> None:
        """A suspended skill can clean up only while the records that lead it there still exist."""
        with contextlib.suppress(StoreError, Problem):  # it is erased all the same
            await self._repository.update(task_id, lambda change: lifecycle.cancel(change, self._policy))
            await self._repository.wait_until(
                task_id, lambda task: not task.ready and task.lease is None, _UNWINDING_SECONDS
            )

    async def _shown(self, task: Task | None) -> Event:
        if task is None:
            raise task_not_found()
        return Event("result", await self._repository.view(task))


def patience(call: Call) -> float:
    """The seconds of `Prefer: wait`, cut so that the wait ends before the call's own time does."""
    seconds = meta.wait(call.meta)
    return min(seconds, 0.9 * (call.expires - monotonic())) if seconds else 0.0


def needs_caller(task: Task) -> bool:
    return task.finished or task.question is not None


def _page(views: list[bytes], cursor: str | None) -> Event:
    return Event("result", orjson.dumps({"tasks": [*map(orjson.Fragment, views)], "next": cursor}))


def _refusing_outages(operation: Operation, handler: Handler) -> Handler:
    async def refusing(call: Call, emit: Emit) -> Event:
        if call.parent is not None and (parent := attempt_behind(call.parent)) is not None:
            # Its journal sees a task wait for its own child, but not for that of a skill which it calls.
            unseen = operation.counts_as == "watcher" and call.parent is not parent.call
            with parent.waiting() if unseen else contextlib.nullcontext():
                return await parent.patiently(lambda: handler(call, emit))  # each of these may be repeated
        with refusing_outages():
            return await handler(call, emit)

    return refusing
