"""Claims the tasks that the scheduler chooses, and runs each attempt through the dispatcher."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from collections.abc import Callable, Coroutine, Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from agentserve.core.calls import Call, Event
from agentserve.core.definition.catalog import CompiledSkill
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.memory import SMALL
from agentserve.core.principals import Principal
from agentserve.core.problems import Problem
from agentserve.core.system.background import TaskSet
from agentserve.storage.contract import StoreError
from agentserve.tasks import lifecycle, workflow
from agentserve.tasks.attempt import Attempt, patiently
from agentserve.tasks.chunk_writer import ChunkWriter
from agentserve.tasks.record import Change, Policy, Task
from agentserve.tasks.repository import TaskRepository
from agentserve.tasks.running.builds import Builds
from agentserve.tasks.running.capacity import Allocation
from agentserve.tasks.running.scheduler import Scheduler

if TYPE_CHECKING:
    from agentserve.tasks.workflow.journal import TaskJournal

log = logging.getLogger("agentserve")

_LAST_WRITES_SECONDS = 3.0
# An attempt that has run for this many leases since a crash is taken to have got further.
_PROBATION_LEASES = 20
_PARKING_SECONDS = 0.25  # between looks for tasks to park early, since each look is at all

# For tests. One is shown each attempt as it starts, and then its outcome, to which False means: run it again.
Inspector = Callable[["TaskJournal"], Callable[[Event], bool]]


class TaskWorker:
    def __init__(
        self,
        dispatcher: Dispatcher,
        repository: TaskRepository,
        policy: Policy,
        builds: Builds,
        submitted: Mapping[str, Call],
    ) -> None:
        self.attempts: dict[str, Attempt] = {}
        self.inspectors: list[Inspector] = []
        self.scheduler = Scheduler(repository, policy, dispatcher.resources, builds, self._start)
        self.scheduler.observers.extend([self._note_company, self._park_for_memory])
        self._journals: dict[Attempt, TaskJournal] = {}
        self._last_attempts: dict[Attempt, Allocation] = {}
        self._dispatcher = dispatcher
        self._repository = repository
        self._policy = policy
        self._chunk_writer = ChunkWriter(repository)
        self._builds = builds
        self._submitted = submitted  # a task that starts at once need not be read back and checked again
        self._parked_early = 0.0
        self._tasks = TaskSet()
        self._context = contextvars.copy_context()  # an attempt inherits nothing from its submitter

    @property
    def resting(self) -> bool:
        """Whether every attempt here only waits, with all that it has done stored."""
        waiting = all(attempt.idle and attempt.stored for attempt in self.attempts.values())
        return waiting and not self.scheduler.capacity.slots

    def stop(self) -> None:
        """Start nothing more. Hand back what has not begun, and what can resume once its steps have finished."""
        self.scheduler.stopped = True
        for attempt, journal in self._journals.items():
            if not attempt.begun:
                attempt.release("The server is shutting down, and another will start the task.")
            elif attempt.task.resumable:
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
        await self._chunk_writer.close()

    def _start(self, task_id: str, allocation: Allocation, known: Task | None) -> None:
        submitted = self._submitted.get(task_id) if known else None
        self._spawn(
            self._serve(task_id, allocation, known and known.copy(), submitted.payload if submitted else None)
        )

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._tasks.spawn(work, self._context.copy())

    async def _serve(
        self, task_id: str, allocation: Allocation, known: Task | None, checked: bytes | None
    ) -> None:
        attempt = probation = None
        try:
            workflow.load()  # before the claim, so that if it fails the task stays queued
            if attempt := await self._claim(task_id, allocation, known, checked):
                self.scheduler.claiming.discard(task_id)
                self.attempts[task_id] = attempt
                if allocation.suspect:
                    probation = self._put_on_probation(attempt, allocation)
                running = self._spawn(self._run(attempt, allocation))
                await attempt.keep()
                await running
        except StoreError:
            self.scheduler.pause()
        except Exception:
            self.scheduler.pause()
            log.exception("The attempt at task %s failed.", task_id)
        finally:
            self.attempts.pop(task_id, None)
            self.scheduler.leave(task_id)
            if attempt is not None:
                self._last_attempts.pop(attempt, None)
                self.scheduler.note(attempt.task)  # answered just as it was being parked
            if probation is not None:
                probation.cancel()

    async def _claim(
        self, task_id: str, allocation: Allocation, task: Task | None, checked: bytes | None
    ) -> Attempt | None:
        """`checked` is the parameters, if this process has just admitted them."""
        repository, skill, payload = self._repository, allocation.skill, checked
        await repository.store.presence.start(self._policy.lease)
        if (task := task or await repository.load(task_id)) is None:
            await repository.erase(task_id, allocation.queue.name)  # a Redis that evicts leaves its listing
        while (
            task is not None
            and task.runnable
            and task.queue() == allocation.queue
            and not self.scheduler.stopped
        ):
            if payload is None and (payload := await repository.entry(task_id, lifecycle.PARAMETERS)) is None:
                break
            change, after_crash = repository.change(task), task.crashed
            refusal = None if checked is not None else self._misfit(task, skill, payload)
            if refusal is None and skill is not None:
                task.resumable = skill.resume or skill.idempotent
                task.build, task.version = self._builds.own, skill.agent.definition.version
                store = repository.store
                lifecycle.claim(change, store.presence.name, store.clock() + self._policy.lease)
            elif refusal is not None and await self._is_last(task):
                lifecycle.finish(change, refusal, self._policy)
            else:
                lifecycle.decline(change, self._builds.own)
            if await self._write_claim(change):
                if refusal is not None:
                    if not task.runnable:
                        problem = refusal.problem
                        log.warning(
                            "Task %s cannot run, nor clean up: %r", task.id, problem and problem.detail
                        )
                    break
                call = Call(task.agent, task.skill, payload, task.meta, task.transport)
                call.task_id, call.target, call.borrows = task.id, skill, allocation.borrows
                call.content_type, call.reply_type = task.content_type, task.reply_type
                call.principal = Principal(**task.principal) if task.principal else None
                return Attempt(repository, self._chunk_writer, self._policy, task, call, after_crash)
            task = await repository.load(task_id)
        return None

    async def _write_claim(self, change: Change) -> bool:
        """One that is in doubt is taken back, or the task would count as started."""
        claimed = change.task

        def take_back(now: Change) -> bool:
            task = now.task
            if task.lease is None or (task.attempt, task.holder) != (claimed.attempt, claimed.holder):
                return False
            lifecycle.unclaim(now)
            return True

        try:
            return await self._repository.write(change)
        except StoreError:
            self.scheduler.pause()
            await patiently(lambda: self._repository.update(claimed.id, take_back))
            raise

    async def _is_last(self, task: Task) -> bool:
        await self._builds.read()
        return self._builds.is_last(task.declined)

    def _misfit(self, task: Task, skill: CompiledSkill | None, payload: bytes) -> Event | None:
        """Why this server cannot run the task."""
        if skill is None:
            detail = f"The skill {task.agent}/{task.skill} (version {task.version}) was removed"
            return Event.error(Problem.of("gone", f"{detail} after the task was submitted."))
        if task.attempt > task.unstarted and not (skill.resume or skill.idempotent):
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

    def _put_on_probation(self, attempt: Attempt, allocation: Allocation) -> asyncio.TimerHandle:
        """Others' last attempts keep apart from it for a time, since it may go on to kill at a later step."""

        def passed() -> None:
            self._last_attempts.pop(attempt, None)
            attempt.set_accompanied(False)
            allocation.update(suspect=False)

        def lasted() -> None:
            attempt.progress()
            allocation.update(suspect=False)

        attempt.on_progress = lambda: None
        if self._policy.is_last_attempt(attempt.task.losses):
            attempt.on_progress = passed  # it is past the step where it met each crash
            self._last_attempts[attempt] = allocation
            self._note_company()
        return asyncio.get_running_loop().call_later(_PROBATION_LEASES * self._policy.lease, lasted)

    def _note_company(self) -> None:
        slots = self.scheduler.capacity.slots
        for attempt, allocation in self._last_attempts.items():
            attempt.set_accompanied(len(slots) > (allocation in slots))

    def _park_for_memory(self) -> None:
        """A task that only waits gives its memory to one that is queued for it."""
        short = self.scheduler.capacity.short_of_memory
        if short and monotonic() > self._parked_early + _PARKING_SECONDS:
            self._parked_early = monotonic()
            for attempt, journal in self._journals.items():
                if (attempt.task.memory > SMALL) in short:
                    journal.waits.park_early()
            short.clear()

    async def _run(self, attempt: Attempt, allocation: Allocation) -> None:
        task_id, call = attempt.task.id, attempt.call
        self._dispatcher.resources.pool.places.set(allocation)
        task, output = attempt.task, workflow.output.Output(attempt)
        stored, counted, renewed = {}, {}, None
        if task.attempt - task.unstarted > 1 or task.origin:
            await output.load()
            stored = await patiently(lambda: self._repository.entries(task_id, workflow.records.PREFIX))
            if task.usage or task.origin:
                counted = await patiently(lambda: self._repository.entries(task_id, workflow.usage.PREFIX))
            if task.origin:
                renewed = await attempt.entry(workflow.records.RENEWED)
        if self.scheduler.stopped:  # claimed as the drain began
            attempt.conclude(None)
            return
        if attempt.cleans_up and not (stored or (call.target and call.target.signature.needs)):
            attempt.conclude(Event("result"))  # it has no steps to take, and would only run again
            return
        journal = self._journals[attempt] = workflow.journal.TaskJournal(
            attempt,
            stored,
            output,
            self._dispatcher.resources.outbound,
            lambda idle: allocation.update(idle=idle),
            from_json(renewed) if renewed else {},
        )
        call.journal = journal
        call.respondent = call.workflow = workflow.workflow.TaskWorkflow(journal, counted)
        attempt.on_cancel = journal.ending.cancel
        attempt.on_wait = lambda more: allocation.update(waits=allocation.waits + more)
        attempt.on_misfit = lambda: self._leave_to_another_build(attempt)
        if attempt.cancelled:
            journal.ending.cancel()
        checks = [inspect(journal) for inspect in self.inspectors]
        outcome = None
        try:
            outcome = await self._dispatcher.dispatch(call, output.emit)
            if attempt.suspended:
                if attempt.begun and call.stopped is not None and call.stopped.code == "interrupted":
                    log.warning(
                        "Task %s (%s) outlasted --grace, so its running steps run again.",
                        task_id,
                        call.target,
                    )
                return
            if call.stopped is not None:
                if call.stopped.code == "interrupted":
                    outcome = lifecycle.interrupted("its server shut down")
                last = outcome
                attempt.post(lambda change: lifecycle.finish(change, last, self._policy, cleanup=True))
                allocation.update(idle=True)
                self._dispatcher.keep(cleaning := asyncio.create_task(journal.clean_up()))
                await asyncio.wait([cleaning])
                outcome = None if cleaning.cancelled() else outcome
                return
            if journal.waits.held_back:  # it has ended without a step that it asked for
                outcome = None
                return
            if outcome.kind == "result":
                output.complete()
            elif journal.failure is not None and any(journal.failure) and attempt.task.resumable:
                entries = {workflow.failure.ENTRY: journal.failure.encode()}
                attempt.post(lambda change: change.entries.update(entries))
            if not all(check(outcome) for check in checks):
                outcome = None
        finally:
            del self._journals[attempt]
            attempt.conclude(outcome)
            journal.close()

    async def _leave_to_another_build(self, attempt: Attempt) -> None:
        await patiently(self._builds.read)
        if self._builds.others(attempt.task.declined):
            own = self._builds.own
            attempt.release(
                "The task's records do not fit this version, so another will resume it.",
                lambda change: lifecycle.decline(change, own),
            )
