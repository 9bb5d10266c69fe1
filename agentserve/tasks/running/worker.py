"""Claims queued tasks as there is room, and runs each attempt through the dispatcher."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from agentserve.core.background import TaskSet
from agentserve.core.calls import Call, Event
from agentserve.core.definition.catalog import CompiledSkill, skill_of
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.principals import Principal
from agentserve.core.problems import Problem
from agentserve.storage.contract import ANY, VALUE, Record, StoreError, Write
from agentserve.tasks import lifecycle
from agentserve.tasks.attempt import Attempt, patiently
from agentserve.tasks.record import Change, Policy, Task
from agentserve.tasks.repository import TaskRepository
from agentserve.tasks.workflow import records
from agentserve.tasks.workflow.journal import TaskJournal
from agentserve.tasks.workflow.output import Output
from agentserve.tasks.workflow.questions import Questions

log = logging.getLogger("agentserve")

_LAST_WRITES_SECONDS = 3.0
# How long a task whose skill is not served here is left for a process that does serve it.
_STRANGER_SECONDS = 1.5

# For tests. One is shown each attempt as it starts, and then its outcome, to which False means: run it again.
Inspector = Callable[[TaskJournal], Callable[[Event], bool]]


class TaskWorker:
    """Each skill has a line of its own, so one at its `concurrency` holds up no other."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        repository: TaskRepository,
        policy: Policy,
        submitted: Mapping[str, Call],
    ) -> None:
        self.attempts: dict[str, Attempt] = {}
        self.inspectors: list[Inspector] = []
        self._journals: dict[Attempt, TaskJournal] = {}
        self._dispatcher = dispatcher
        self._repository = repository
        self._policy = policy
        self._submitted = submitted  # a task that starts at once need not be read back and checked again
        self._lines: dict[CompiledSkill, deque[str]] = {}
        self._known: dict[str, asyncio.Event] = {}  # set once the task needs no place here
        self._running: Counter[CompiledSkill] = Counter()
        self._busy: set[str] = set()  # running, and not just waiting
        self._tasks = TaskSet()
        self._stopped = False
        self._context = contextvars.copy_context()  # an attempt inherits nothing from its submitter

    @property
    def resting(self) -> bool:
        """Whether every attempt here only waits, with all that it has done stored."""
        return not self._busy and all(attempt.idle and attempt.stored for attempt in self.attempts.values())

    def knows(self, task_id: str) -> bool:
        return task_id in self._known

    def take(self, task: Task) -> None:
        if self._stopped or not task.runnable or task.id in self._known:
            return
        self._known[task.id] = asyncio.Event()
        try:
            admitted = skill_of(call) if (call := self._submitted.get(task.id)) else None
            skill = admitted or self._dispatcher.catalog.find(task.agent, task.version).find(task.skill)
        except Problem:
            self._spawn(self._give_up(task))
            return
        self._lines.setdefault(skill, deque()).append(task.id)
        if not self._has_room(skill):
            self._known[task.id].set()
        self._advance(task)

    async def attend(self, task_id: str) -> None:
        with contextlib.suppress(StoreError):
            if (task := await self._repository.load(task_id)) is not None:
                self.take(task)
        if task_id in self._known:
            await self._known[task_id].wait()

    async def advertise(self) -> None:
        """Tell processes that lack a skill that its queued tasks have a taker."""
        for skill in list(self._lines):
            key = _taker_key(skill.agent.key, skill.agent.definition.version, skill.id)
            await self._repository.store.write(
                Write(Record.value(key, b"1", time.time() + self._policy.lease), ANY)
            )

    def stop(self) -> None:
        """Start nothing more, and hand back what can resume once its running steps have finished."""
        self._stopped = True
        for line in self._lines.values():
            for task_id in line:
                self._known.pop(task_id).set()
        self._lines.clear()
        for attempt, journal in self._journals.items():
            if attempt.task.resumable:
                journal.waits.drain()

    async def close(self) -> None:
        """After the dispatcher's drain."""
        self.stop()
        for attempt in self.attempts.values():
            if not attempt.call.finished or attempt.call.stopped is not None:
                attempt.conclude(None)
        if self._tasks:
            _, stuck = await asyncio.wait(self._tasks, timeout=_LAST_WRITES_SECONDS)
            for task in stuck:
                task.cancel()

    def _has_room(self, skill: CompiledSkill) -> bool:
        limit = skill.options.get("concurrency")
        return not limit or self._running[skill] < limit

    def _advance(self, newest: Task | None = None) -> None:
        # Attempts count as calls, and those that wait for answers must leave room for the answers.
        most_held = max(1, self._dispatcher.limits.max_calls // 2)
        while len(self._busy) < self._policy.task_concurrency and self._running.total() < most_held:
            ready = [skill for skill in self._lines if self._has_room(skill)]
            if not ready:
                return
            skill = min(ready, key=lambda skill: self._lines[skill][0])
            task_id = self._lines[skill].popleft()
            if not self._lines[skill]:
                del self._lines[skill]
            self._running[skill] += 1
            self._busy.add(task_id)
            known = newest.copy() if newest and newest.id == task_id else None
            self._spawn(self._serve(skill, task_id, known, self._submitted.get(task_id)))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._tasks.spawn(work, self._context.copy())

    async def _serve(
        self, skill: CompiledSkill, task_id: str, known: Task | None, submitted: Call | None
    ) -> None:
        attempt = None
        try:
            if attempt := await self._claim(skill, task_id, known, submitted):
                self.attempts[task_id] = attempt
                running = self._spawn(self._run(attempt))
                await attempt.keep()
                await running
        except StoreError:
            pass  # it is still queued, so it will be delivered again
        except Exception:
            log.exception("The attempt at task %s failed.", task_id)
        finally:
            self.attempts.pop(task_id, None)
            self._running[skill] -= 1
            self._busy.discard(task_id)
            self._known.pop(task_id).set()
            if attempt is not None:
                self.take(attempt.task)  # answered just as it was being parked
            self._advance()

    async def _claim(
        self, skill: CompiledSkill, task_id: str, known: Task | None, submitted: Call | None
    ) -> Attempt | None:
        store = self._repository.store
        await store.presence.start(self._policy.lease)
        task = known or await self._repository.load(task_id)
        payload = (
            submitted.payload if submitted else await self._repository.entry(task_id, lifecycle.PARAMETERS)
        )
        while task is not None and payload is not None and task.runnable and not self._stopped:
            change, after_crash = self._repository.change(task), task.crashed
            task.resumable = skill.resume or skill.idempotent
            refusal = None if submitted else self._misfit(task, skill, payload)
            if refusal is None:
                lifecycle.claim(change, store.presence.name, store.clock() + self._policy.lease)
            else:
                lifecycle.finish(change, refusal, self._policy)
            if await self._repository.write(change):
                call = Call(task.agent, task.skill, payload, task.meta, task.transport)
                call.task_id, call.target = task.id, skill
                call.content_type, call.reply_type = task.content_type, task.reply_type
                call.principal = Principal(**task.principal) if task.principal else None
                lapsed = self._known[task_id].set  # or a delivery that waits on this would hold it back
                return (
                    None
                    if refusal
                    else Attempt(self._repository, self._policy, task, call, lapsed, after_crash)
                )
            task = await self._repository.load(task_id)
        return None

    def _misfit(self, task: Task, skill: CompiledSkill, payload: bytes) -> Event | None:
        """Why the skill, as it is deployed now, cannot take the task."""
        if task.attempt > task.unstarted and not task.resumable:
            return lifecycle.interrupted("its server stopped, and the skill has changed since")
        gate = skill.gate
        if not (gate.open or gate.public or (task.principal and gate.permits(Principal(**task.principal)))):
            detail = f"The access rules of {skill} changed, and no longer admit the task's owner."
            return Event.error(Problem.of("forbidden", detail))
        try:
            skill.signature.parameters.read(payload, self._dispatcher.limits.max_depth)
        except Problem as problem:
            detail = f"The skill {skill} changed after the task was submitted. {problem.detail}"
            return Event.error(Problem.of("conflict", detail, errors=problem.errors))
        except Exception:  # a validator's own bug, which the attempt will log and report
            return None
        return None

    async def _run(self, attempt: Attempt) -> None:
        task_id, call = attempt.task.id, attempt.call

        def waiting(waits: bool) -> None:
            if self.attempts.get(task_id) is not attempt:
                return
            if waits:
                self._busy.discard(task_id)
                self._known[task_id].set()
                self._advance()
            else:
                self._busy.add(task_id)

        output, stored = Output(attempt), {}
        if attempt.task.attempt - attempt.task.unstarted > 1:
            await output.load()
            stored = await patiently(lambda: self._repository.entries(task_id, records.PREFIX))
        if self._stopped:  # claimed as the drain began, and not started
            attempt.post(_unclaim)
            return
        if attempt.cleans_up and not (stored or (call.target and call.target.signature.needs)):
            attempt.conclude(Event("result"))  # it has no steps to take, and would only run again
            return
        journal = self._journals[attempt] = TaskJournal(
            attempt, stored, output, self._dispatcher.resources.outbound, waiting
        )
        call.journal, call.respondent = journal, Questions(attempt, journal)
        attempt.on_cancel = journal.ending.cancel
        if attempt.cancelled:
            journal.ending.cancel()
        checks = [inspect(journal) for inspect in self.inspectors]
        outcome = None
        try:
            outcome = await self._dispatcher.dispatch(call, output.emit)
            if attempt.suspended:
                return
            if call.stopped is not None:
                if call.stopped.code == "interrupted":
                    outcome = lifecycle.interrupted("its server shut down")
                last = outcome
                attempt.post(lambda change: lifecycle.finish(change, last, self._policy, cleanup=True))
                waiting(True)
                self._dispatcher.keep(cleaning := asyncio.create_task(journal.clean_up()))
                await asyncio.wait([cleaning])
                outcome = None if cleaning.cancelled() else outcome
                return
            if journal.waits.held_back:  # it has ended without a step that it asked for
                outcome = None
                return
            if outcome.kind == "result":
                output.complete()
            if not all(check(outcome) for check in checks):
                outcome = None
        finally:
            del self._journals[attempt]
            attempt.conclude(outcome)
            journal.close()

    async def _give_up(self, task: Task) -> None:
        """Fail a task whose skill is gone, unless it is only this process that lacks it."""
        detail = (
            f"The skill {task.agent}/{task.skill} (version {task.version}) was removed "
            "after the task was submitted."
        )

        def fail(change: Change) -> bool:
            if change.task.revision != task.revision:
                return False
            lifecycle.finish(change, Event.error(Problem.of("gone", detail)), self._policy)
            return True

        try:
            await asyncio.sleep(_STRANGER_SECONDS)
            key = _taker_key(task.agent, task.version, task.skill)
            if not self._stopped and await patiently(lambda: self._repository.store.get(VALUE, key)) is None:
                await patiently(lambda: self._repository.update(task.id, fail))
        finally:
            self._known.pop(task.id).set()


def _unclaim(change: Change) -> None:
    change.task.unstarted += 1
    lifecycle.enqueue(change)


def _taker_key(agent: str, version: str, skill: str) -> str:
    return f"taker:{agent}:{version.partition('.')[0]}:{skill}"
