"""The operations on tasks."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import re
from time import monotonic
from typing import Any

import orjson
from pydantic import BaseModel, ConfigDict, Field

from agentserve.core import meta
from agentserve.core.calls import Call, Emit, Event, Handler
from agentserve.core.devices import TASK_ID
from agentserve.core.dispatch.access import OwnData
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.operations import Operation, Route
from agentserve.core.principals import LOCAL_USER, owner_of
from agentserve.core.problems import Problem, quoted, too_large
from agentserve.core.values import jsontext
from agentserve.core.values.encoder import to_json
from agentserve.core.workflow.signals import CompiledSignal
from agentserve.storage.contract import StoreError
from agentserve.tasks import idempotency, lifecycle, waiters, workflow
from agentserve.tasks.access import Ownership, Standing, TaskAccess, is_same_caller, require_scope
from agentserve.tasks.attempt import attempt_behind
from agentserve.tasks.follower import following
from agentserve.tasks.listing import Listing, Paging, TaskFilters
from agentserve.tasks.record import Policy, Task, principal_snapshot
from agentserve.tasks.repository import TaskRepository, refusing_outages, task_not_found
from agentserve.tasks.routes import ROUTES

_MOST_STEPS = 10_000
_PAGE_OVERHEAD = 128
_QUESTION_ID = re.compile(r"q[0-9]+")
UNWINDING_SECONDS = 5.0


class _Operands(BaseModel):
    model_config = ConfigDict(extra="ignore", defer_build=True)


class _Named(_Operands):
    task: str


class _Watch(_Named):
    after: int | None = Field(None, ge=0, lt=2**53)


class _Answer(_Named):
    question: str = Field(max_length=64)
    data: Any


class _Signal(_Named):
    name: str
    data: Any = None


class _Steps(_Named):
    limit: int | None = Field(None, ge=1, le=_MOST_STEPS)
    cursor: str | None = Field(None, pattern="^[0-9]{1,9}$")
    after: str | None = Field(
        None,
        pattern="^[0-9]{1,15}-[0-9]{1,15}-[0-9]{1,15}$",
        description="An earlier reply's `mark`. Only what has changed since, or still runs, is listed.",
    )


class _Retry(_Named):
    start: str | None = Field(None, alias="from", description="A step's id or name. For operators.")


class TaskOperations:
    def __init__(self, dispatcher: Dispatcher, repository: TaskRepository, policy: Policy) -> None:
        rule = functools.partial(TaskAccess, dispatcher.catalog, repository)
        self.ownership = Ownership(dispatcher.catalog, repository)
        listing = Listing(repository, self.ownership, dispatcher.limits.max_message)
        self._dispatcher = dispatcher
        self._limits = dispatcher.limits
        self._admit_blobs = dispatcher.resources.admit_blobs
        self._repository = repository
        self._policy = policy

        def declare(name: str, handler: Handler, summary: str, **own: Any) -> None:
            usual: Any = {
                "access": rule(),
                "operands": _Named,
                "routes": [ROUTES[name]],
                "returns": "Task",
            }
            dispatcher.declare(Operation(name, handler, summary=summary, rate_class="caller", **usual | own))

        declare(
            "task.list",
            listing.tasks,
            "List the caller's tasks",
            access=OwnData("Anonymous callers cannot list tasks. Keep the id of each instead."),
            operands=TaskFilters,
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
        declare(
            "question.list",
            listing.questions,
            "List the questions that the caller may answer",
            access=OwnData("Anonymous callers cannot list questions. Read each task instead."),
            operands=Paging,
            read_only=True,
            returns="QuestionPage",
        )
        declare(
            "task.steps", self.steps, "List its steps", operands=_Steps, read_only=True, returns="StepPage"
        )
        declare("task.retry", self.retry, "Retry a failed task", operands=_Retry)
        control = functools.partial(declare, counts_as="control")
        control("task.delete", self.delete, "Erase a task")
        # A task that a drain is waiting for may itself be waiting for one of these four.
        control(
            "task.answer",
            self.answer,
            "Answer its question",
            operands=_Answer,
            access=rule(self._approving),
            returns="TaskOrNull",
            during_drain=True,
        )
        control(
            "task.signal",
            self.signal,
            "Send it a signal",
            operands=_Signal,
            access=rule(self._signalling),
            returns="TaskOrNull",
            during_drain=True,
        )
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
        task: Task = call.subject.task
        if not task.finished and (seconds := patience(call)):

            def is_news(now: Task) -> bool:
                """Another caller's approval is news only once, or the owner would poll without a pause."""
                return now.needs_caller or (has_news(now) and now.asked != task.asked)

            return await self._shown(call, await self._repository.wait_until(task.id, is_news, seconds))
        return await self._shown(call, task)

    async def watch(self, call: Call, emit: Emit) -> Event:
        asked: _Watch = call.operands
        task: Task = call.subject.task
        seen = min(asked.after or 0, task.seq - 1) if task.finished else asked.after or 0
        if seen > task.seq:
            raise Problem.of(
                "invalid-input", f"The task has only {task.seq} events, so none is after {seen}."
            )
        if seen == task.seq:
            await emit(Event("opened"))
        with following(self._repository, task) as follower:
            # By itself, or each chunk would resume all the coroutines that led here.
            return await asyncio.create_task(follower.relay(seen, emit))

    async def answer(self, call: Call, emit: Emit) -> Event:
        asked: _Answer = call.operands
        standing: Standing = call.subject
        scope = next(iter(await self._approving(call, standing.task)), None)
        if scope is None and not standing.owner:
            raise Problem.of("forbidden", "Only the task's owner may answer that question.")
        if scope is not None:
            if is_same_caller(standing):
                detail = f"The task's owner cannot give this approval. It takes another caller with the scope {scope}."
                raise Problem.of("forbidden", detail)
            require_scope(call, scope, "give this approval")
        who = standing.principal if scope else call.principal
        by = principal_snapshot(who, call.meta) if who and who is not LOCAL_USER else None
        data, task = _as_json(asked.data, "answer"), standing.task
        if task.question is not None and task.question.id == asked.question:
            data = await self._admit_blobs(
                self._as_caller_of(call, task), data, task.question.schema, task.id
            )
        return await self._shown(
            call,
            await workflow.questions.answer(self._repository, asked.task, asked.question, data, by, scope),
        )

    async def signal(self, call: Call, emit: Emit) -> Event:
        asked: _Signal = call.operands
        standing: Standing = call.subject
        signal = workflow.signals.declared(self.ownership.skill_of(standing.task), asked.name)
        if signal.scope is not None:
            require_scope(call, signal.scope, f"send the signal {quoted(asked.name)}")
        elif not standing.sees:
            raise task_not_found()
        key, data = idempotency.given_key(call.meta), _as_json(asked.data, "signal")
        sender = key and [owner_of(call.principal), key]
        return await self._shown(
            call,
            await self._send(
                self._as_caller_of(call, standing.task), standing.task, asked.name, signal, data, sender
            ),
        )

    async def signal_from_skill(
        self, call: Call, task_id: str, name: str, data: bytes, key: str | None
    ) -> None:
        """Fills `SendSignal`."""

        async def send() -> None:
            named = isinstance(task_id, str) and TASK_ID.fullmatch(task_id)
            task = await self._repository.load(task_id) if named else None
            tenant = call.principal and call.principal.tenant
            if task is None or task.agent != call.agent or (tenant and tenant != task.tenant):
                raise task_not_found()
            signal = workflow.signals.declared(self.ownership.skill_of(task), name)
            await self._send(call, task, name, signal, data, key and ["skill", key])

        if len(data) > self._limits.max_message:
            raise too_large("The signal", self._limits.max_message)
        with refusing_outages():
            await (attempt.patiently(send) if key and (attempt := attempt_behind(call)) else send())
        sent = Call(call.agent, call.skill, jsontext.dumps({"task": task_id}), {}, call.transport, call.peer)
        sent.op, sent.parent, sent.principal, sent.role = "task.signal", call, call.principal, "skill"
        self._dispatcher.record(sent, Event("result"))

    async def steps(self, call: Call, emit: Emit) -> Event:
        asked: _Steps = call.operands
        standing: Standing = call.subject
        steps, mark = await workflow.history.changed_steps(self._repository, standing.task, asked.after)
        page: dict[str, Any] = {"mark": mark}
        position, size = int(asked.cursor or 0), 0
        skill = self.ownership.skill_of(standing.task)  # which alone knows what is secret
        if standing.operator and skill and asked.cursor is None and asked.after is None:
            parameters = await self._repository.entry(standing.task.id, lifecycle.PARAMETERS)
            text = jsontext.dumps(
                workflow.history.shown_input(parameters or b"", skill.signature.parameters.schema)
            )
            page["input"], size = orjson.Fragment(text), len(text)
        views: list[bytes] = []
        for tries in steps[position : position + (asked.limit or _MOST_STEPS)]:
            view = jsontext.dumps(workflow.history.view(tries, standing.task, standing.operator))
            if (size := size + len(view) + 1) > self._limits.max_message - _PAGE_OVERHEAD and (
                views or "input" in page
            ):
                break
            views.append(view)
        cursor = str(end) if (end := position + len(views)) < len(steps) else None
        return Event("result", orjson.dumps({"steps": [*map(orjson.Fragment, views)], "next": cursor} | page))

    async def retry(self, call: Call, emit: Emit) -> Event:
        retries = workflow.retrying.Retries(self._dispatcher, self._repository)
        return await self._shown(call, await retries.retry(call, call.operands.start))

    async def cancel(self, call: Call, emit: Emit) -> Event:
        task: Task = call.subject.task
        return await self._shown(
            call,
            await self._repository.update(task.id, lambda change: lifecycle.cancel(change, self._policy)),
        )

    async def delete(self, call: Call, emit: Emit) -> Event:
        await self.erase(call.subject.task)
        return Event("result")

    async def erase(
        self, task: Task, patience: float = UNWINDING_SECONDS, even_if_running: bool = False
    ) -> None:
        """Waits that long for a clean-up that needs the record, or for any, `even_if_running`."""
        # A parent may be parked on its child at any moment, and must then find it ended.
        awaited = task.waiters or (task.parent is not None and not task.finished)
        running = even_if_running and task.lease is not None
        latest: Task | None = task
        if task.suspended or (task.finished and task.ready) or awaited or task.conversation or running:
            await self._unwind(task.id, patience)
            latest = await self._repository.load(task.id)
        if latest is not None:
            with contextlib.suppress(StoreError):  # a full store must still erase
                await waiters.wake(self._repository, latest)
        await self._repository.erase(task.id)

    async def _approving(self, call: Call, task: Task) -> list[str]:
        """The scope of the question that the call answers, if it has one."""
        asked: str = call.operands.question
        if task.question is not None and task.question.id == asked:
            return [*filter(None, [task.question.scope])]
        closed = _QUESTION_ID.fullmatch(asked) and await self._repository.entry(
            task.id, lifecycle.scope_entry(asked)
        )
        return [closed.decode()] if closed else []

    async def _signalling(self, call: Call, task: Task) -> list[str]:
        skill = self.ownership.skill_of(task)
        return [signal.scope for signal in skill.signals.values() if signal.scope] if skill else []

    def _as_caller_of(self, call: Call, task: Task) -> Call:
        return call.on_behalf_of(skill) if (skill := self.ownership.skill_of(task)) else call

    async def _send(
        self, call: Call, task: Task, name: str, signal: CompiledSignal, data: bytes, key: object
    ) -> Task:
        data = await self._admit_blobs(call, data, signal.reader.schema)
        signal.reader.read(data, f"The signal {quoted(name)}", self._limits.max_depth)
        if task.retried:  # whoever a kept step has told of the old id knows no other
            task = await self._repository.latest(task.id) or task
        if not task.finished:  # only now, so that a refused signal gives the task no file
            await self._admit_blobs(call, data, signal.reader.schema, task.id)
        return await workflow.signals.send(self._repository, self._policy, task.id, name, data, key or None)

    async def _unwind(self, task_id: str, patience: float) -> None:
        """A suspended skill can clean up only while the records that lead it there still exist."""
        with contextlib.suppress(StoreError, Problem):  # it is erased all the same
            await self._repository.update(task_id, lambda change: lifecycle.cancel(change, self._policy))
            await self._repository.wait_until(
                task_id, lambda task: not task.ready and task.lease is None, patience
            )

    async def _shown(self, call: Call, task: Task | None) -> Event:
        """A caller who was admitted by a scope alone gets null."""
        standing: Standing = call.subject
        if task is None:
            raise task_not_found()
        return Event(
            "result", await self._repository.view(task, standing.operator) if standing.sees else b"null"
        )


def patience(call: Call) -> float:
    """The seconds of `Prefer: wait`, cut so that the wait ends before the call's own time does."""
    seconds = meta.wait(call.meta)
    return min(seconds, 0.9 * (call.expires - monotonic())) if seconds else 0.0


def has_news(task: Task) -> bool:
    """Whether it ends a `Prefer: wait`."""
    return task.finished or task.question is not None


def _as_json(data: Any, what: str) -> bytes:
    try:
        return to_json(data)
    except ValueError as error:
        raise Problem.of("invalid-input", f"The {what} is not valid: {error}.") from None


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
