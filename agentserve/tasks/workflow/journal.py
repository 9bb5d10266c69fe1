"""A task's record of what its skill has done, from which a rerun does the same without doing it again."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextvars import ContextVar
from time import monotonic
from typing import Any, NamedTuple, NoReturn

from agentserve.core import steps
from agentserve.core.calls import Emit, Event, discard
from agentserve.core.ports import Activity, Child, Outbound
from agentserve.core.problems import Problem
from agentserve.core.threads import Outcome
from agentserve.tasks.attempt import Attempt
from agentserve.tasks.workflow import outcomes
from agentserve.tasks.workflow.arguments import digest
from agentserve.tasks.workflow.matching import Matcher, Occurrence, Place, stem_of
from agentserve.tasks.workflow.order import Order, Turn, settle
from agentserve.tasks.workflow.output import EVENT_OVERHEAD, recalling
from agentserve.tasks.workflow.records import CANCEL, Record
from agentserve.tasks.workflow.waits import State, Waits

log = logging.getLogger("agentserve")

# How long a rerun gets to come to the place where its task was waiting when it was cancelled.
_ARRIVAL_SECONDS = 1.0


class Entry:
    """One try at an activity, in this attempt."""

    def __init__(
        self,
        journal: Journal,
        parent: Entry | None,
        activity: Activity,
        occurrence: Occurrence,
        record: Record,
    ) -> None:
        self.journal = journal
        self.parent = parent
        self.activity = activity
        self.occurrence = occurrence.number
        self.record = record
        self.note = record.note
        self.recorded = activity.recorded
        self.task = asyncio.current_task()
        self.cleans_up = journal.stopped.is_set()
        self.state: State | None = None
        self.inner = 0  # entries that are open beneath it
        self.until: float | None = None  # the end of its wait for a retry, or of its timeout
        self.turn: Turn | None = None
        self.chunk_bytes = 0
        self.succeeded = False

    @property
    def key(self) -> str:
        return digest([self.journal.attempt.task.id, self.record.name])

    @property
    def step_key(self) -> str:
        """As `key`, but the same for every try."""
        path = "/".join(part.partition("#")[0] for part in self.record.name.split("/"))
        return digest([self.journal.attempt.task.id, path])

    @property
    def suspended(self) -> bool:
        return self.journal.attempt.suspended

    @property
    def counted(self) -> State | None:
        """A step that has others open in it is taken to be waiting for them."""
        return None if self.inner and self.activity.kind == "step" else self.state

    def enter(self, state: State | None) -> None:
        """None closes it."""
        parent, before = self.parent, self.counted
        around = parent.counted if parent else None
        if parent is not None:
            parent.inner += (state is not None) - (self.state is not None)
        self.state = state
        self.journal.waits.move((before, self.counted), (around, parent.counted if parent else None))

    def mark(self) -> None:
        """Record that it waits, with its note."""
        self.record.resumes = True
        self.journal.post(self)

    def follow(self) -> None:
        if self.note and not self.record.resumes:
            self.mark()
        self.enter(State.FOLLOWING)

    def lineage(self) -> Iterator[Entry]:
        entry: Entry | None = self
        while entry is not None:
            yield entry
            entry = entry.parent


class _Here(NamedTuple):
    journal: Journal
    entry: Entry | None
    place: Place


# Concurrent steps share one context object, so only the running code can tell where it is.
_here: ContextVar[_Here | None] = ContextVar("place in the journal", default=None)


class Journal:
    """An activity waits for its turn and gets its record, or else it is carried out and recorded.

    While the attempt is suspended, nothing starts and nothing is recorded. After a real cancel, the skill's
    clean-up goes on as usual.
    """

    def __init__(
        self,
        attempt: Attempt,
        stored: Mapping[str, bytes],
        outbound: Outbound | None,
        on_idle: Callable[[bool], None],
    ) -> None:
        self.attempt = attempt
        self.waits = Waits(attempt, on_idle, self._before_release)
        self.stopped = asyncio.Event()  # the skill has been cancelled for good
        self.replay: Emit = discard
        self.observers: list[Callable[[Record], None]] = []  # told of each record that is written
        self._call = attempt.call
        self._clock = attempt.ledger.clock
        self._outbound = outbound
        self._began = monotonic()
        self._start = _Here(self, None, Place(since=monotonic()))
        self._records = records = {name: Record.decode(name, text) for name, text in stored.items()}
        if not attempt.cancelled:  # its process died before the end itself was stored
            records.pop(CANCEL, None)
        self._cancel = records.get(CANCEL)
        self._parents = {name for record in records.values() for name in record.ancestors()}
        self._numbers = itertools.count(
            1 + max((record.order or 0 for record in records.values()), default=0)
        )
        self.order = Order(filter(self._is_expected, records.values()))
        self._matcher = Matcher(records.values(), self._catch_up)
        self.children = {child.id: child for child in self._submitted()}
        self.open: set[Entry] = set()
        self._background: set[asyncio.Task[None]] = set()
        self._cancelling = False
        self._in_doubt = False  # the skill has acted on something that is not stored yet
        self._closed = False

    @property
    def step_key(self) -> str | None:
        entry = self._where().entry
        inside = (entry for entry in (entry.lineage() if entry else ()) if entry.activity.kind == "step")
        return next((entry.step_key for entry in inside), None)

    def place(self, activity: Activity) -> None:
        _, entry, previous = self._where()
        activity.place = here = _Here(self, entry, self._matcher.place(activity, previous))
        _here.set(here)

    async def run(self, activity: Activity) -> Any:
        if activity.place is None:
            self.place(activity)
        place: Place = activity.place.place
        parent = self._admit(activity.place.entry)
        lead = monotonic() - (place.previous or place).since
        stem = stem_of(parent.record.name if parent else None, place.identity)
        try:
            occurrence = await self._matcher.claim(stem, activity.step.name, place)
        except Problem as problem:
            await self._fail(problem)
        retry_at, succeeded = None, False
        try:
            for tries in itertools.count(1):
                name = f"{stem}:{occurrence.number}" + (f"#{occurrence.tries}" if occurrence.tries else "")
                occurrence.tries += 1
                known = self._records.pop(name, None)
                record = known or _new_record(name, activity, occurrence, place, lead)
                entry = Entry(self, parent, activity, occurrence, record)
                value, error = await self._try(entry, known is not None, tries, retry_at)
                if error is None:
                    succeeded = True
                    return value
                if (retry_at := record.retry_at) is None:
                    raise error
        finally:
            place.since, place.previous, place.flow = monotonic(), None, None
            if not succeeded and activity.kind == "step":
                self._matcher.release(stem, place, occurrence)

    async def emit(self, event: Event, emit: Emit) -> None:
        entry = self._admit(self._where().entry)
        if self.stopped.is_set():  # the log is closed, which must not cut the clean-up short
            await asyncio.sleep(0)
            return
        if entry is not None and event.kind == "chunk":
            for holder in entry.lineage():
                # One more than the log takes, so that a replay is truncated too.
                if holder.chunk_bytes <= self.attempt.policy.max_task_log:
                    holder.chunk_bytes += len(event.data) + EVENT_OVERHEAD
                    holder.record.chunks.append(event.data)
        await emit(event)

    def post(self, entry: Entry) -> None:
        """Queue the entry's record as it is now, last in the order."""
        if entry.recorded:
            self._write(entry.record)

    def cancel(self) -> None:
        """The task was cancelled or erased. A rerun first goes as far as earlier attempts went."""
        if not (self._cancelling or self._closed):
            self._cancelling = True
            if not self.stopped.is_set() and (self.order.replaying or self.attempt.cleans_up):
                turn = (self._cancel and self.order.claim(self._cancel)) or self.order.add()
                self._spawn(self._cancel_in_turn(turn))
            else:
                self._interrupt()

    async def cancellation(self) -> NoReturn:
        """Wait for the cancel that is on its way. Raised here, it would arrive again during the clean-up."""
        await self.stopped.wait()
        await settle()
        raise asyncio.CancelledError

    async def clean_up(self) -> None:
        """After a cancel or a timeout: returns once the skill has ended and its children are cancelled."""
        self._notice_stop()
        if working := [task for task in (self._call.unwinding, *self._background) if task is not None]:
            await asyncio.wait(working)

    def close(self) -> None:
        """The attempt is over. Steps that a finished skill left running go on, but are not recorded."""
        self._closed = True
        self.waits.close()
        self.order.give_up()
        for task in self._background:
            task.cancel()
        if self.open:
            self._spawn(self._end_leftovers())

    async def _try(self, entry: Entry, known: bool, tries: int, not_before: float | None) -> Outcome:
        record = entry.record
        self.open.add(entry)
        try:
            entry.enter(State.HELD)
            entry.turn = self.order.claim(record) if known else None
            outcome = await self._recall(entry) if record.settled else None
            if outcome is None:
                self.order.leave(entry.turn)
                await self._begin(entry, known, not_before)
                outcome = await self._carry_out(entry, tries)
            entry.succeeded = outcome[1] is None
            return outcome
        except asyncio.CancelledError:
            self._notice_stop()
            cut_off = self.attempt.suspended or (entry.cleans_up and self.waits.draining)
            if record.abandoned is None and not cut_off:
                record.abandoned, self._in_doubt = monotonic() - self._began, True
                self.post(entry)
            raise
        finally:
            self.open.discard(entry)
            self.order.leave(entry.turn)
            entry.enter(None)
            record.outcome, record.chunks = b"", []

    async def _recall(self, entry: Entry) -> Outcome | None:
        """None if the activity must be carried out after all."""
        record, activity = entry.record, entry.activity
        if activity.recall is not None:
            await activity.recall(record.note)
        with self._inside(entry.parent), recalling():
            for data in record.chunks:
                await self.emit(Event("chunk", data), self.replay)
        if record.abandoned is not None:
            # The skill will give up on it again, at the latest after as long as it took before.
            await asyncio.sleep(1.5 * record.abandoned + _ARRIVAL_SECONDS)
            record.abandoned = None
            if not record.settled:
                return None
        try:
            outcome = outcomes.read(record, activity)
        except Problem as problem:
            entry.recorded = False
            await self._fail(problem)
        await self._deliver(entry)
        return outcome

    async def _begin(self, entry: Entry, known: bool, not_before: float | None) -> None:
        """Returns when the activity may have its effects."""
        record = entry.record
        if entry.recorded and not record.resumes and record.name not in self._parents:
            if not self._cancelling or entry.cleans_up:
                await self._catch_up()
            if not_before is not None and not_before > self._clock.now() and not self._is_cancelled(entry):
                entry.until = not_before
                entry.enter(State.WAITING)
                await self._clock.sleep_until(not_before)
                entry.enter(State.HELD)
            if self._is_cancelled(entry):
                await self.cancellation()
        if self.waits.draining:
            await asyncio.Future()
        record.started, record.chunks = record.started or self._clock.now(), []
        if record.arrays is not None and not known and self.attempt.task.resumable:
            self.post(entry)  # or after a crash its `step_key` could go to another step with other contents
            self._in_doubt = True
        if self._in_doubt or self.attempt.out_of_date:
            await self.attempt.flush()
            self._in_doubt = False
        self._refuse_if_suspended()
        entry.until = record.deadline or steps.deadline_of(entry.activity.step, self._clock.now())
        entry.enter(State.RUNNING)

    async def _carry_out(self, entry: Entry, tries: int) -> Outcome:
        activity, record, task = entry.activity, entry.record, entry.task
        assert task is not None
        cancels = task.cancelling()

        async def expiry() -> None:
            await self._clock.sleep_until(entry.until or 0)
            await self._catch_up()

        try:
            with self._inside(entry):
                work = activity.run(entry)
                timed = activity.step.timeout is not None
                outcome: Outcome = (
                    await (steps.within_timeout(activity.step, work, expiry) if timed else work),
                    None,
                )
        except (GeneratorExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            stopping = task.cancelling() > cancels or (self._call.stopped is not None and not entry.cleans_up)
            if stopping and isinstance(error, asyncio.CancelledError):
                raise
            outcome = None, error
            if not stopping:
                record.retry_at = steps.retry_time(activity.step, tries, error, self._clock.now())
        self._refuse_if_suspended()
        if entry.recorded and not self._closed:
            outcome = outcomes.write(record, activity, outcome)
            record.ended = self._clock.now()
            self.post(entry)
            entry.turn = self.order.add()
            entry.enter(State.HELD)
            await self.attempt.flush()
            await self._deliver(entry)
        return outcome

    async def _deliver(self, entry: Entry) -> None:
        flow = entry.activity.place.place.flow
        if entry.turn is None:
            await asyncio.sleep(0)
        else:
            alone = len(self.open) == sum(1 for _ in entry.lineage())
            await self.order.take(
                entry.turn, flow if isinstance(flow, threading.Thread) else entry.task, alone
            )
        self._refuse_if_suspended()

    async def _catch_up(self) -> None:
        """Returns once the skill has been given all that earlier attempts recorded, and has acted on it."""
        if self.order.replaying:
            turn = self.order.add()
            try:
                await self.order.wait(turn)
                await settle()
            finally:
                self.order.leave(turn)

    def _write(self, record: Record) -> None:
        if not self._closed:
            record.order = next(self._numbers)
            entries = {record.name: record.encode()}
            self.attempt.post(lambda change: change.entries.update(entries))
            for observer in self.observers:
                observer(record)

    def _before_release(self) -> float | None:
        for entry in self.open:
            if entry.counted is None and not entry.record.settled:
                entry.record.deadline, entry.record.chunks = entry.until, []
                entry.mark()
        return min((entry.until for entry in self.open if entry.until is not None), default=None)

    def _where(self) -> _Here:
        here = _here.get()
        return here if here is not None and here.journal is self else self._start

    @contextlib.contextmanager
    def _inside(self, entry: Entry | None) -> Iterator[None]:
        token = _here.set(_Here(self, entry, Place(since=monotonic())))
        try:
            yield
        finally:
            _here.reset(token)

    def _admit(self, entry: Entry | None) -> Entry | None:
        """The open entry that code belongs to. What a failed step has left running gets no further."""
        self._refuse_if_suspended()
        self._notice_stop()
        while entry is not None and entry.state is None:
            if not entry.succeeded:
                raise asyncio.CancelledError
            entry = entry.parent
        return entry

    def _refuse_if_suspended(self) -> None:
        if self.attempt.suspended:
            raise asyncio.CancelledError

    def _is_cancelled(self, entry: Entry) -> bool:
        return self._cancelling and not entry.cleans_up

    def _is_expected(self, record: Record) -> bool:
        """Whether a rerun will ask for it, and in its turn."""
        around = (self._records.get(name) for name in record.ancestors())
        return record.order is not None and not any(parent and parent.settled for parent in around)

    def _submitted(self) -> Iterator[Child]:
        """Also those that a rerun will not meet, since they are inside a finished step."""
        for record in self._records.values():
            before_cancel = self._cancel is None or (record.order or 0) < (self._cancel.order or 0)
            if record.kind == "submit" and record.note and before_cancel:
                yield Child(record.label, record.note["task"])

    async def _fail(self, problem: Problem) -> NoReturn:
        """End the task. Raised in the skill, the problem could be caught and taken for a step's own."""
        self._interrupt(problem)
        await self.cancellation()

    def _interrupt(self, reason: Problem | None = None) -> None:
        self._call.cancel(reason or Problem.of("cancelled", "The task was cancelled."))
        self._notice_stop()

    async def _cancel_in_turn(self, turn: Turn) -> None:
        try:
            await self.order.wait(turn)
            await settle()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ARRIVAL_SECONDS):
                    await self.waits.blocked.wait()
            await settle()
            self._interrupt()
            await settle()
        finally:
            self.order.leave(turn)

    def _notice_stop(self) -> None:
        if self._call.stopped is None or self.stopped.is_set() or self.attempt.suspended:
            return
        self.stopped.set()
        if self._cancel is None:
            self.order.give_up()
            self._write(Record(CANCEL, "cancel", "cancel"))
        for child in self.children.values():
            self._spawn(self._cancel_child(child))

    async def _cancel_child(self, child: Child) -> None:
        assert self._outbound is not None
        try:
            await self._outbound.cancel(self._call, child, recorded=False)
        except Problem as problem:
            log.warning(
                "Task %s could not cancel its child %s: %r", self._call.task_id, child.id, str(problem)
            )

    async def _end_leftovers(self) -> None:
        """Those that the skill started in asyncio tasks of its own, which a cancel does not reach."""
        await settle()
        for entry in list(self.open):
            waits = entry.state is State.WAITING or entry.record.abandoned is not None or self.waits.draining
            if entry.task and not entry.task.cancelling() and (waits or self._call.stopped is not None):
                entry.task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._background.discard)


def _new_record(name: str, activity: Activity, occurrence: Occurrence, place: Place, lead: float) -> Record:
    record = Record(name, activity.step.name, activity.kind, lead=round(lead, 2))
    if place.contents is not None:
        record.arrays, record.objects = place.contents.arrays, place.contents.objects
        record.position, record.rival = place.position, occurrence.rival
    return record
