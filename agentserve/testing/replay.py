"""`check_replay`: whether a skill does the same however it is interrupted."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from agentserve.client.calls.handles import TaskHandle
from agentserve.core.calls import Event
from agentserve.core.problems import Problem, quoted
from agentserve.core.values import jsontext
from agentserve.server.runtime import Runtime
from agentserve.tasks.workflow.journal import TaskJournal
from agentserve.tasks.workflow.records import StepRecord

# Is given the request id to submit the task with.
Submit = Callable[[str], Awaitable[TaskHandle]]

_REMEDY = (
    "Get anything that varies, such as the time or a random id, from a step, and keep nothing but its result."
)
# A step may give another value each time, and so a difference between two runs proves nothing by itself.
_CONFIRMATIONS = 5
_POLL_SECONDS = 0.005


class _Trace(NamedTuple):
    """What a run did."""

    steps: list[tuple[str, bytes]]
    chunks: list[Any]
    outcome: Any


async def check_replay(runtime: Runtime, submit: Submit) -> Any:
    """Returns the result of the uninterrupted run, or its problem. Raises AssertionError."""
    straight = await _Run(runtime, None, repeat=True).go(submit)
    varies = False
    for point in range(1, len(straight.points) + 1):
        run = await _Run(runtime, point).go(submit)
        if run.trace != straight.trace and not varies:
            for _ in range(_CONFIRMATIONS):
                varies = varies or (await _Run(runtime, None).go(submit)).trace != straight.trace
                varies = varies or (await _Run(runtime, point).go(submit)).trace != run.trace
            if not varies:
                raise run.fault(_difference(straight.trace, run.trace))
    return straight.outcome


class _Run:
    """One task, which is handed back after its record number `point`. With `repeat`, it runs again at its end."""

    def __init__(self, runtime: Runtime, point: int | None, repeat: bool = False) -> None:
        self.points: list[str] = []  # what each record was about
        self._runtime = runtime
        self._point = point
        self._repeat = repeat
        self._request_id = os.urandom(12).hex()
        self._attempts: list[TaskJournal] = []
        self._steps: dict[str, tuple[str, bytes]] = {}
        self._retries: list[float] = []
        self._first: Event | None = None  # the outcome before the repeat
        self._unfinished: set[str] = set()  # steps that the skill had left running by then
        self._added: list[str] = []  # what only the repeat did

    async def go(self, submit: Submit) -> _Run:
        inspectors = self._runtime.tasks.worker.inspectors
        inspectors.append(self._inspect)
        skipping = asyncio.create_task(self._skip_retry_waits())
        try:
            await self._follow(await submit(self._request_id))
        finally:
            skipping.cancel()
            inspectors.remove(self._inspect)
        self._judge()
        return self

    def fault(self, what: str) -> AssertionError:
        point = self._point or len(self.points)
        when = f"after {self.points[point - 1]}" if 0 < point <= len(self.points) else "at its end"
        return AssertionError(f"When the skill is interrupted {when}, {what}. {_REMEDY}")

    async def _follow(self, task: TaskHandle) -> None:
        try:
            self.outcome = await task.result()
        except Problem as problem:
            if await task.status() not in ("succeeded", "failed"):  # such as a question with no answer
                await task.cancel()
                raise
            self.outcome = problem if await task.status() == "failed" else (await task.get())["result"]
        chunks, last = [], None
        async with contextlib.aclosing(task.watch()) as log:
            async for kind, last, _ in log:
                if kind == "chunk":
                    chunks.append(last)
        self.trace = _Trace(sorted(self._steps.values()), chunks, _comparable(last))

    def _judge(self) -> None:
        if not self._attempts or not self._attempts[0].attempt.task.resumable:
            raise AssertionError("The skill is never run again, so it has no replay. Give it resume=True.")
        first = self._first and _comparable(self._first.problem or jsontext.loads(self._first.data))
        ends_otherwise = self._first is not None and first != self.trace.outcome
        if ends_otherwise and isinstance(self.outcome, Problem):
            cause = self.outcome.__cause__ or self.outcome
            raise self.fault(
                f"the rerun fails with {type(cause).__name__}: {str(cause).rstrip('.')}"
            ) from cause
        if missed := self._attempts[-1].order.unclaimed():
            raise self.fault(f"the rerun does not come to {_named(missed[0])} with the same arguments")
        if self._added:
            raise self.fault(f"the rerun adds {self._added[0]}")
        if any(journal.output.restarted for journal in self._attempts):
            raise self.fault("the rerun sends other chunks")
        if ends_otherwise:
            raise self.fault(f"the rerun ends with {quoted(self.trace.outcome)} and not {quoted(first)}")

    def _inspect(self, journal: TaskJournal) -> Callable[[Event], bool]:
        journal.observers.append(self._note_retry)
        if journal.attempt.task.meta.get("x-request-id") != self._request_id:
            return lambda outcome: True
        self._attempts.append(journal)
        journal.observers.append(lambda record: self._note(journal, record))

        def may_end(outcome: Event) -> bool:
            if self._first is not None or not (self._repeat and journal.attempt.task.resumable):
                return True
            self._first, self._unfinished = outcome, {entry.record.name for entry in journal.open}
            return False

        return may_end

    def _note(self, journal: TaskJournal, record: StepRecord) -> None:
        if record.kind == "end":
            return
        if self._first is not None:
            if record.name not in self._unfinished and record.name not in self._steps:
                self._added.append(_named(record))
            return
        self.points.append(_named(record))
        if record.settled:  # a child's id is never the same twice
            self._steps[record.name] = _named(record), b"" if record.kind == "submit" else record.outcome
        if len(self.points) == self._point:
            journal.waits.drain()

    def _note_retry(self, record: StepRecord) -> None:
        if record.retry_at is not None:
            self._retries.append(record.retry_at)

    async def _skip_retry_waits(self) -> None:
        tasks = self._runtime.tasks
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if self._retries and tasks.worker.resting:
                self._retries.remove(moment := min(self._retries))
                self._runtime.dispatcher.skip(max(moment - tasks.repository.clock.now(), 0))


def _named(record: StepRecord) -> str:
    what = {"step": "step", "ask": "the question", "answer": "the step"}.get(record.kind, "the call to")
    return f"{what} {quoted(record.label)}"


def _comparable(outcome: Any) -> Any:
    """The detail of a failure that the skill did not word holds a request's id."""
    if isinstance(outcome, Problem):
        return f"{outcome.status} {outcome.code}" if "request_id" in outcome.extensions else str(outcome)
    return outcome


def _difference(straight: _Trace, other: _Trace) -> str:
    for step in (*straight.steps, *other.steps):
        if straight.steps.count(step) != other.steps.count(step):
            return f"{step[0]} does not do what it does otherwise"
    if straight.chunks != other.chunks:
        return "it sends other chunks"
    return f"it ends with {quoted(other.outcome)} and not {quoted(straight.outcome)}"
