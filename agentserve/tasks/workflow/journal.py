"""A task's record of what its skill has done, from which a rerun does the same without doing it again."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import logging
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from time import monotonic
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

from agentserve.core.calls import Emit, Event, discard
from agentserve.core.outbound.children import Outbound
from agentserve.core.ports import Activity, Child
from agentserve.core.problems import Problem, quoted
from agentserve.core.system.exits import must_propagate
from agentserve.core.threads import Outcome
from agentserve.core.unwinding import handles_cancel
from agentserve.core.values.jsontext import well_formed
from agentserve.core.workflow import steps
from agentserve.tasks.attempt import Attempt
from agentserve.tasks.workflow import outcomes
from agentserve.tasks.workflow.arguments import digest
from agentserve.tasks.workflow.ending import Ending
from agentserve.tasks.workflow.failure import ExceptionLog, Failure
from agentserve.tasks.workflow.matching import Matcher, Occurrence, Place, stem_of
from agentserve.tasks.workflow.order import Order, Turn, settle
from agentserve.tasks.workflow.output import EVENT_OVERHEAD, Output, Source, coming_from
from agentserve.tasks.workflow.records import CANCEL, RUNNING, StepRecord
from agentserve.tasks.workflow.waits import State, Wait, Waits

log = logging.getLogger("agentserve")

_SLACK_SECONDS = 1.0
# A parked task is woken this long before its sleep ends, so that it is back in memory to end it on time.
_EARLY_SECONDS = 0.5
# Steps that have run for this long are stored as running, for those who look.
_SHOWING_SECONDS = 0.1
_MOST_SHOWN = 100
_RUNS_CODE = ("step", "call", "stream")
_SHARED = "shared"  # in a record's note


class SharedState(Protocol):
    """What a step may change beside its result, such as a conversation. A rerun has to put that back."""

    def mark(self) -> Any: ...

    def changes(self, mark: Any) -> Any:
        """Plain data, or None for no change."""

    def restore(self, mark: Any, changes: Any) -> None:
        """Is called for every outcome that is recalled. Raises a Problem that ends the task."""


class JournalEntry:
    """One try at an activity, in this attempt. It fills the port of that name."""

    def __init__(
        self, journal: TaskJournal, parent: JournalEntry | None, activity: Activity, record: StepRecord
    ) -> None:
        self.journal = journal
        self.parent = parent
        self.activity = activity
        self.record = record
        self.note = record.note
        self.recorded = activity.recorded
        self.task = asyncio.current_task()
        self.cleans_up = journal.ending.stopped.is_set()
        self.state: State | None = None
        self.inner = 0  # entries that are open beneath it
        self.until: float | None = None  # the end of its wait for a retry, or of its timeout
        self.turns: deque[Turn] = deque()
        self.source = Source.CODE
        self.chunk_bytes = 0
        self.succeeded = False

    @property
    def key(self) -> str:
        return digest([self.journal.attempt.task.id, self.record.name])

    @property
    def step_key(self) -> str:
        """As `key`, but the same for every try."""
        task, path = self.journal.attempt.task, self.record.path
        return digest([self.journal.renewed.get(path) or task.origin or task.id, path])

    @property
    def suspended(self) -> bool:
        return self.journal.attempt.suspended

    @property
    def counted(self) -> State | None:
        """A step that has others open in it is taken to be waiting for them."""
        return None if self.inner and self.activity.kind == "step" else self.state

    def enter(self, state: State | None, cause: Wait | None = None) -> None:
        """None closes it."""
        waits, parent, before = self.journal.waits, self.parent, self.counted
        waits.note(self, cause)
        if parent is None:
            self.state = state
            waits.move((before, self.counted))
            return
        around = parent.counted
        parent.inner += (state is not None) - (self.state is not None)
        self.state = State.HELD_IN_STEP if state is State.HELD else state
        waits.move((before, self.counted), (around, parent.counted))

    def mark(self) -> None:
        """Record that it waits, with its note."""
        self.record.resumes = True
        self.journal.post(self)

    def wait(self, cause: Wait) -> None:
        self.until = cause.until
        self.enter(State.WAITING, cause)

    def follow(self, task: str, may_park: bool) -> None:
        if self.note and not self.record.resumes:
            self.mark()
        self.note["task"] = task
        self.enter(State.FOLLOWING, Wait("task", task, may_park=may_park))

    def adopt(self, child: Child) -> None:
        if not self.cleans_up:
            self.journal.ending.adopt(child)

    async def next_item(self, number: int | None = None) -> None:
        await self.journal.next_item(self, number)

    def lineage(self) -> Iterator[JournalEntry]:
        entry: JournalEntry | None = self
        while entry is not None:
            yield entry
            entry = entry.parent


class _Here(NamedTuple):
    journal: TaskJournal
    entry: JournalEntry | None
    place: Place
    known: bool = True  # False in a thread that was started without the skill's context variables


# Concurrent steps share one context object, so only the running code can tell where it is.
_here: ContextVar[_Here | None] = ContextVar("place in the journal", default=None)


class TaskJournal:
    """An activity waits for its turn and gets its record, or else it is carried out and recorded.

    While the attempt is suspended, nothing starts and nothing is recorded. After a real cancel, the skill's
    clean-up goes on as usual. Make it in the asyncio task that will run the skill.
    `renewed` has the steps of a retry that need a new `step_key`, by path, with the task that gives it.
    """

    def __init__(
        self,
        attempt: Attempt,
        stored: Mapping[str, bytes],
        output: Output,
        outbound: Outbound | None,
        on_idle: Callable[[bool], None],
        renewed: Mapping[str, str],
    ) -> None:
        records = {name: StepRecord.decode(name, text) for name, text in stored.items()}
        if not attempt.cancelled:  # its process died before the end itself was stored
            records.pop(CANCEL, None)
        self.attempt = attempt
        self.output = output
        self.renewed = renewed
        self.failure: Failure | None = None  # once the skill has ended with an exception
        self.replay: Emit = discard
        self.flow: object = None
        self.shared: SharedState | None = None
        self.open: set[JournalEntry] = set()
        self.observers: list[Callable[[StepRecord], None]] = []  # told of each record that is written
        # Wraps each try that is carried out, and is given its number. Tracing sets it.
        self.around: (
            Callable[[JournalEntry, int, Callable[[], Awaitable[Outcome]]], Awaitable[Outcome]] | None
        ) = None
        self._call = attempt.call
        self._clock = attempt.repository.clock
        self._records = records
        self._approvals = [name for name, record in records.items() if record.kind == "approval"]
        self._parents = {name for record in records.values() for name in record.ancestors()}
        self._numbers = itertools.count(1 + max([0, *(record.order or 0 for record in records.values())]))
        self._seen_before = self._seen = max([0, *(record.seen for record in records.values())])
        self._room = attempt.policy.max_task_steps - len(records)
        self._exceptions = ExceptionLog()
        self._showing: asyncio.TimerHandle | None = None
        self.waits = Waits(attempt, on_idle, self._before_release, self._next_time, self._only_sleeps)
        self.order = Order(filter(self._is_expected, records.values()), self._warn_of_missed)
        self.ending = Ending(attempt, records, self.order, self.waits.blocked, self._write, outbound)
        alias = (attempt.task.id, attempt.task.origin) if attempt.task.origin else None
        self._matcher = Matcher(records.values(), self.order.catch_up, alias)
        self._began = monotonic()
        self._owed_cancel: WeakSet[asyncio.Task[Any]] = WeakSet()
        self._unwinding: set[asyncio.Task[Any]] = set()  # those that used the journal after a real cancel
        self._in_doubt = self._made_sure = 0  # records that the next effect depends on; those of them stored
        self._closed = False
        self._outside = _Here(self, None, Place(since=self._began), known=False)
        _here.set(_Here(self, None, self._outside.place))

    @property
    def step_key(self) -> str | None:
        entry = self._where().entry
        inside = (entry for entry in (entry.lineage() if entry else ()) if entry.activity.kind == "step")
        return next((entry.step_key for entry in inside), None)

    @property
    def record_name(self) -> str | None:
        return entry.record.name if (entry := self._where().entry) else None

    def note_failure(self, error: BaseException) -> None:
        self.failure = self._exceptions.explain(error)

    async def begin(self) -> None:
        await self.attempt.begin()

    def place(self, activity: Activity) -> None:
        here, activity.handling = self._where(), sys.exception()
        activity.place = here = _Here(self, here.entry, self._matcher.place(activity, here.place), here.known)
        _here.set(here)

    def has_unclaimed(self, approval: Activity) -> bool:
        """Whether a record of it, in the step that is running here, has yet to be asked for."""
        if not self._approvals:
            return False
        stem = stem_of(self.record_name, self._matcher.place(approval, self._where().place).identity)
        return any(name.startswith(f"{stem}:") and name in self._records for name in self._approvals)

    async def run(self, activity: Activity) -> Any:
        if activity.place is None:
            self.place(activity)
        place: Place = activity.place.place
        parent = await self._admit(activity.place.entry)
        lead = monotonic() - (place.previous or place).since
        stem = stem_of(parent.record.name if parent else None, place.identity)
        try:
            occurrence = await self._matcher.claim(stem, activity.step.name, place)
        except Problem as problem:
            await self.ending.fail(problem)
        retry_at, succeeded = None, False
        try:
            for tries in itertools.count(1):
                name = f"{stem}:{occurrence.number}" + (f"#{occurrence.tries}" if occurrence.tries else "")
                occurrence.tries += 1
                if (record := self._records.pop(name, None)) is None:
                    await self._check_room()
                    record = self._new_record(name, activity, occurrence, lead)
                if activity.handling is not None:
                    self._exceptions.of(activity.handling).cleanup.append(name)
                value, error = await self._try(JournalEntry(self, parent, activity, record), tries, retry_at)
                if error is None:
                    succeeded = True
                    return value
                if (retry_at := record.retry_at) is None:
                    self._exceptions.of(error).steps.append(name)
                    raise error
        finally:
            place.since, place.previous, place.flow, activity.handling = monotonic(), None, None, None
            if not succeeded and activity.kind == "step":
                self._matcher.release(stem, place, occurrence)

    async def emit(self, event: Event, emit: Emit) -> None:
        here = self._where()
        entry = await self._admit(here.entry if here.known or here.entry else self._only_step())
        await self._send(event, emit, entry, entry.source if entry else Source.CODE)

    async def next_item(self, entry: JournalEntry, number: int | None) -> None:
        """See `Entry.next_item`. An item that comes during a replay gets no place, as later records may need it."""
        if number is None:
            entry.record.items.append(0 if self.order.replaying else next(self._numbers))
            if entry.record.items[-1]:
                entry.turns.append(self.order.add())
        if entry.turns and entry.record.items[-1 if number is None else number]:
            await self._take_turn(entry)
            self.order.leave(entry.turns.popleft())

    def post(self, entry: JournalEntry) -> None:
        """Queue the entry's record as it is now, last in the order."""
        if entry.recorded:
            self._write(entry.record)

    async def clean_up(self) -> None:
        """After a real cancel: returns once the skill and its branches have ended, and its children are cancelled."""
        self.ending.notice()
        if self._call.unwinding is not None:
            await asyncio.wait([self._call.unwinding])
        while not self.attempt.suspended:
            await settle()
            # A cancel does not reach the skill's own asyncio tasks. Their running steps are left to finish.
            self._cancel_entries(lambda entry: not entry.cleans_up and entry.state is not State.RUNNING)
            tasks = {*self._unwinding, *self.ending.background, *(entry.task for entry in self.open)}
            working = [task for task in tasks if task is not None and not task.done()]
            if not working or not (
                (await asyncio.wait(working, timeout=_SLACK_SECONDS))[0]
                or self.open
                or self.ending.background
            ):
                return

    def close(self) -> None:
        """The attempt is over. Steps that a finished skill left running go on, but are not recorded."""
        self._closed = True
        self.waits.close()
        self.order.give_up()
        self.ending.background.cancel()
        self._exceptions.clear()
        if self._showing is not None:
            self._showing.cancel()
        if self.open:
            self._leftovers = asyncio.create_task(self._end_leftovers())

    async def _try(self, entry: JournalEntry, tries: int, not_before: float | None) -> Outcome:
        record = entry.record
        self.open.add(entry)
        try:
            entry.enter(State.HELD)
            entry.turns = self.order.claim(record)
            outcome = await self._recall(entry) if record.settled else None
            if outcome is None:
                self._leave_turns(entry)
                await self._begin(entry, not_before)
                if self.around is None:
                    outcome = await self._carry_out(entry, tries)
                else:
                    outcome = await self.around(entry, tries, lambda: self._carry_out(entry, tries))
            entry.succeeded = outcome[1] is None
            return outcome
        except asyncio.CancelledError:
            self.ending.notice()
            cut_off = self.attempt.suspended or (entry.cleans_up and self.waits.draining)
            if record.abandoned is None and not cut_off:
                record.abandoned, record.abandoned_at = monotonic() - self._began, self._clock.now()
                self._in_doubt += 1
                self.post(entry)
            raise
        finally:
            if entry.task is not None and self.ending.stopped.is_set():
                self._unwinding.add(entry.task)
            self.open.discard(entry)
            self._leave_turns(entry)
            entry.enter(None)
            record.outcome, record.chunks = b"", []

    async def _recall(self, entry: JournalEntry) -> Outcome | None:
        """None if the activity must be carried out after all."""
        record, activity, task = entry.record, entry.activity, entry.task
        assert task is not None
        mark = self.shared and self.shared.mark()
        if activity.recall is not None:
            await activity.recall(entry)
        for data in record.chunks:
            await self._send(Event("chunk", data), self.replay, entry.parent, Source.RECORD)
        if record.abandoned is not None:
            if task in self._owed_cancel and task.cancelling():
                self._owed_cancel.discard(task)
                raise asyncio.CancelledError
            # The skill will give up on it again, at the latest after as long as it took before.
            await asyncio.sleep(1.5 * record.abandoned + _SLACK_SECONDS)
            record.abandoned = None
            if not record.settled:
                return None
        try:
            outcome = outcomes.read(record, activity)
        except Problem as problem:
            entry.recorded = False
            await self.attempt.on_misfit()
            self._refuse_if_suspended()
            await self.ending.fail(problem)
        taken_before = record.order is not None and record.order <= self._seen_before
        while True:
            try:
                await self._deliver(entry)
                break
            except asyncio.CancelledError:
                if self._call.stopped is not None or self._closed or not taken_before:
                    raise
                # The skill took this outcome the first time. Its timer has only run out in the wait for a turn.
                self._owed_cancel.add(task)
        if self.shared is not None:
            try:
                self.shared.restore(mark, record.note.get(_SHARED))
            except Problem as problem:
                await self.attempt.on_misfit()
                self._refuse_if_suspended()
                await self.ending.fail(problem)
        return outcome

    async def _begin(self, entry: JournalEntry, not_before: float | None) -> None:
        """Returns when the activity may have its effects."""
        record, kind = entry.record, entry.activity.kind
        if entry.recorded and not record.resumes and record.name not in self._parents:
            if not self._is_cancelled(entry):
                await self.order.catch_up(
                    patient=kind in ("ask", "approval")
                )  # an earlier question may still be open
            if not_before is not None and not_before > self._clock.now() and not self._is_cancelled(entry):
                entry.wait(Wait("retry", well_formed(record.label), not_before))
                await self._clock.sleep_until(not_before)
                entry.enter(State.HELD)
            if self._is_cancelled(entry):
                await self.ending.cancellation()
            entry.source = Source.NEW_STEP if self.order.replaying else Source.CODE
            self.output.move_on()
        if self.waits.draining and (
            entry.parent is None or kind in ("step", "ask", "approval", "sleep", "signal")
        ):
            entry.enter(State.HELD_BACK)  # but a running step may make its calls
            await self.waits.hold()
        record.started, record.chunks, record.items = record.started or self._clock.now(), [], []
        in_a_branch = entry.task is not (entry.parent.task if entry.parent else self.flow)
        if record.arrays is not None and record.order is None and in_a_branch and self.attempt.task.resumable:
            self.post(entry)  # or after a crash its `step_key` could go to another step with other contents
            self._in_doubt += 1
        if (in_doubt := self._in_doubt) > self._made_sure or self.attempt.out_of_date:
            await self.attempt.flush()
            self._made_sure = max(in_doubt, self._made_sure)
        self._refuse_if_suspended()
        entry.until = record.deadline or steps.deadline_of(entry.activity.step, self._clock.now())
        entry.enter(State.RUNNING)
        if self._showing is None and not self._closed:
            self._showing = asyncio.get_running_loop().call_later(_SHOWING_SECONDS, self._show_running)

    async def _carry_out(self, entry: JournalEntry, tries: int) -> Outcome:
        activity, record, task = entry.activity, entry.record, entry.task
        assert task is not None
        cancels = task.cancelling()
        shared = self.shared if activity.kind in _RUNS_CODE else None
        mark = shared and shared.mark()

        async def expiry() -> None:
            await self._clock.sleep_until(entry.until or 0)
            # A rerun first goes as far into the step as it had come, which may be to this very timeout.
            while self.order.replaying and not any(
                inner.record.abandoned is not None and entry in inner.lineage() for inner in self.open
            ):
                await self.order.catch_up(patient=False)

        token = _here.set(_Here(self, entry, Place(since=monotonic())))
        try:
            work = activity.run(entry)
            if activity.step.timeout is not None:
                work = steps.within_timeout(activity.step, work, expiry)
            outcome: Outcome = await work, None
        except BaseException as error:
            if must_propagate(error, task):
                raise
            stopping = task.cancelling() > cancels or (self._call.stopped is not None and not entry.cleans_up)
            if stopping and isinstance(error, asyncio.CancelledError):
                raise
            outcome = None, error
            if not stopping:
                record.retry_at = steps.retry_time(activity.step, tries, error, self._clock.now())
        finally:
            with contextlib.suppress(ValueError):  # the collector closes a coroutine in another context
                _here.reset(token)
        self._refuse_if_suspended()
        if entry.recorded and not self._closed:
            outcome = outcomes.write(record, activity, outcome)
            record.ended = self._clock.now()
            if shared is not None and (changes := shared.changes(mark)) is not None:
                record.note[_SHARED] = changes
            self.post(entry)
            self.attempt.progress()
            self.output.move_on()
            self._leave_turns(entry)
            entry.turns.append(self.order.add())
            entry.enter(State.HELD)
            await self.attempt.flush()
            await self._deliver(entry)
        return outcome

    async def _deliver(self, entry: JournalEntry) -> None:
        await (self._take_turn(entry) if entry.turns else asyncio.sleep(0))
        self._refuse_if_suspended()
        if self._call.stopped is not None and not entry.cleans_up:  # it outlasted the cancel, as if shielded
            self.ending.notice()
            await self.ending.cancellation()
        self._seen = max(self._seen, entry.record.order or 0)

    async def _take_turn(self, entry: JournalEntry) -> None:
        flow = entry.activity.place.place.flow
        alone = len(self.open) == len([*entry.lineage()])
        await self.order.take(
            entry.turns[0], flow if isinstance(flow, threading.Thread) else entry.task, alone
        )

    def _leave_turns(self, entry: JournalEntry) -> None:
        if entry.turns:
            self.order.leave(*entry.turns)
            entry.turns.clear()

    async def _send(self, event: Event, emit: Emit, entry: JournalEntry | None, source: Source) -> None:
        if self.ending.stopped.is_set():  # the log is closed, which must not cut the clean-up short
            await asyncio.sleep(0)
            return
        if entry is not None and event.kind == "chunk":
            for holder in entry.lineage():
                # One more than the log takes, so that a replay is truncated too.
                if holder.chunk_bytes <= self.attempt.policy.max_task_log:
                    holder.chunk_bytes += len(event.data) + EVENT_OVERHEAD
                    holder.record.chunks.append(event.data)
        if source is Source.CODE:
            await emit(event)
        else:
            with coming_from(source):
                await emit(event)

    async def _check_room(self) -> None:
        """A task that has reached the cap gets as many again for its clean-up."""
        self._room -= 1
        most = self.attempt.policy.max_task_steps
        if self._room < (-most if self.ending.stopped.is_set() else 0):
            detail = f"The task has recorded {most} steps (max_task_steps). Hand the rest of the work to a new task."
            await self.ending.fail(Problem.of("conflict", detail))

    def _show_running(self) -> None:
        self._showing = None
        unstored = (
            entry.record for entry in self.open if entry.record.order is None and entry.record.started
        )
        if running := [
            [each.name, each.label, each.kind, each.started]
            for each in itertools.islice(unstored, _MOST_SHOWN)
        ]:
            entries = {RUNNING: json.dumps(running).encode()}
            self.attempt.post(lambda change: change.entries.update(entries))

    def _new_record(self, name: str, activity: Activity, occurrence: Occurrence, lead: float) -> StepRecord:
        record = StepRecord(
            name, activity.step.name, activity.kind, opened=next(self._numbers), lead=round(lead, 2)
        )
        if (place := activity.place.place).contents is not None:
            record.arrays, record.objects = place.contents.arrays, place.contents.objects
            record.position, record.rival = place.position, occurrence.rival
        elif place.hint is not None:
            record.position, record.hint = place.position, place.hint
        return record

    def _write(self, record: StepRecord) -> None:
        if not self._closed:
            record.order, record.seen = next(self._numbers), self._seen
            entries = {record.name: record.encode()}
            self.attempt.post(lambda change: change.entries.update(entries))
            for observer in self.observers:
                observer(record)

    def _before_release(self) -> None:
        """Record where each branch stands, so that a rerun waits for them all before it is cancelled."""
        for entry in sorted(self.open, key=lambda entry: entry.record.opened):
            if not (record := entry.record).settled:
                record.chunks, record.items = [], []
                record.resumes = record.resumes or entry.counted is None
                # The time that a deploy takes is not the step's.
                if entry.counted is None and self.attempt.idle:
                    record.deadline = entry.until
                self.post(entry)

    def _next_time(self) -> float | None:
        return min(
            (
                entry.until - _EARLY_SECONDS * (entry.activity.kind == "sleep")
                for entry in self.open
                if entry.until is not None
            ),
            default=None,
        )

    def _only_sleeps(self) -> bool:
        if len(self.open) != 1 or (entry := next(iter(self.open))).activity.kind != "sleep":
            return False
        return entry.task is self.flow or not (self._call.target and self._call.target.signature.is_async)

    def _where(self) -> _Here:
        here = _here.get()
        return here if here is not None and here.journal is self else self._outside

    def _only_step(self) -> JournalEntry | None:
        """Whose thread it must be that has no context variables, such as one for an SDK's callbacks."""
        running = [
            entry for entry in self.open if entry.counted is State.RUNNING and entry.activity.place.known
        ]
        if len(running) > 1:
            outcomes.warn_once(
                "A thread emitted a chunk while several steps were running, so it is in none of their records, "
                "and a rerun loses it. Start the thread with asyncio.to_thread or contextvars.copy_context."
            )
        return running[0] if len(running) == 1 else None

    async def _admit(self, entry: JournalEntry | None) -> JournalEntry | None:
        """The open entry that code belongs to. What a failed step or a cancelled skill left running is stopped."""
        if not self.attempt.begun and not self.attempt.suspended:  # a dependency has an effect
            await self.attempt.begin()
        self.ending.notice()
        while entry is not None and entry.state is None and entry.succeeded:
            entry = entry.parent
        stopped = self._call.stopped is not None
        try:
            self._refuse_if_suspended()
            if (entry is not None and entry.state is None) or (
                self._closed and stopped and not handles_cancel()
            ):
                raise asyncio.CancelledError
        except asyncio.CancelledError:
            await self.ending.pause()
            raise
        return entry

    def _refuse_if_suspended(self) -> None:
        if self.attempt.suspended:
            raise asyncio.CancelledError

    def _is_cancelled(self, entry: JournalEntry) -> bool:
        return (self.ending.asked or self.ending.stopped.is_set()) and not entry.cleans_up

    def _is_expected(self, record: StepRecord) -> bool:
        """Whether a rerun will ask for it, and in its turn."""
        around = (self._records.get(name) for name in record.ancestors())
        return record.order is not None and not any(parent and parent.settled for parent in around)

    def _warn_of_missed(self, record: StepRecord) -> None:
        log.warning(
            "The rerun of task %s (%s) has not come to its %s %s: the code has changed, or the arguments vary. %s",
            self._call.task_id,
            self._call.target,
            record.kind,
            quoted(record.label),
            "Its clean-up may be incomplete." if self.ending.asked else "With other arguments it runs again.",
        )

    def _cancel_entries(self, chosen: Callable[[JournalEntry], object]) -> None:
        for entry in self.open:
            if entry.task is not None and not entry.task.cancelling() and chosen(entry):
                entry.task.cancel()

    async def _end_leftovers(self) -> None:
        await settle()
        self._cancel_entries(
            lambda entry: (
                entry.suspended or entry.state is State.WAITING or entry.record.abandoned is not None
            )
        )
