"""One process's hold on a task: its lease, and its writes, which are ordered and fenced."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator
from time import monotonic
from typing import Any, TypeVar

from agentserve.core.calls import Call, Event, enclosing_attempt
from agentserve.core.dispatch.failures import error_event
from agentserve.core.problems import Problem
from agentserve.storage.contract import Append, Logged, StoreError
from agentserve.tasks import lifecycle
from agentserve.tasks.chunk_writer import ChunkWriter
from agentserve.tasks.record import Change, Policy, Task
from agentserve.tasks.repository import Edit, TaskRepository

T = TypeVar("T")

RETRY_SECONDS = 0.25
# A change may come between the claim and the listening for changes. A short task ends before this look.
_FIRST_LOOK_SECONDS = 0.02
# A claim says that the function begins. One that has not by then is stored as not begun, at two writes' cost.
_BEGINNING_SECONDS = 0.1
_MOST_PENDING = 256
_MOST_PENDING_BYTES = 1024 * 1024
# More chunks than this are worth a write of their own.
_MOST_SHARED = 64
_MOST_SHARED_BYTES = 8 * 1024
# A suspended skill gets a moment to end, but one that ignores the cancellation does not keep the task.
_UNWINDING_SECONDS = 1.0


class Attempt:
    """`keep` and the chunk writer do all the writing, so a skill that is cancelled cannot leave a write half made."""

    def __init__(
        self,
        repository: TaskRepository,
        chunk_writer: ChunkWriter,
        policy: Policy,
        task: Task,
        call: Call,
        after_crash: bool,
    ) -> None:
        self.repository = repository
        self.policy = policy
        self.task = task  # as last read or written, but for chunks that were appended since
        self.call = call
        self.held = True
        self.after_crash = after_crash
        self.cleans_up = task.finished  # it is made only so that the skill can unwind
        self.idle = False
        self.waiting_for = task.waiting  # as it is to be stored
        self._children = task.children
        self.begun = False  # its function has been called
        self.turn: object = None  # what its success adds to its conversation
        self.on_cancel: Callable[[], None] = lambda: None  # may be called more than once
        self.on_progress: Callable[[], None] | None = None  # is called once
        self.on_wait: Callable[[int], None] = lambda more: None  # is given 1, and later -1
        self.on_misfit: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)  # may release the task
        self.refreshed = asyncio.Event()
        self._clock = repository.store.clock
        # On the monotonic clock, so that a step of the other neither skips a renewal nor ends the lease.
        self._lease_ends = monotonic() + min(policy.lease, (task.lease or 0.0) - self._clock())
        self._number = task.attempt
        self._writes = 0
        self._chunk_writer = chunk_writer
        self._chunks: list[bytes] = []  # they come before the edits
        self._shared: Append | None = None  # taken by the chunk writer, and not yet known to be stored
        self._appended: Append | None = None  # the last that was stored since `task`
        self._renewing: tuple[Task, float] | None = None  # `task` and `_lease_ends`, if `_shared` renews
        self._template: bytes | None = None  # of `task`
        self._edits: list[Edit] = []
        self._pending_bytes = 0
        self._stored = asyncio.Event()  # of the edits that are pending now
        self._wake = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._writing = False
        self._proposed: Task | None = None  # by its latest write
        self._erased = False
        self._release: Edit | None = None  # how the task is let go of, once the attempt is suspended
        self._unwinding: asyncio.TimerHandle | None = None
        self._concluded = False
        self._accompanied = False
        self._delayed = False  # the store is to say that it has not begun
        self._delay = asyncio.get_running_loop().call_later(_BEGINNING_SECONDS, self._note_delay)

    @property
    def cancelled(self) -> bool:
        """Whether the task has ended or was erased, so that the skill can do no more than clean up."""
        return self._erased or self.task.finished

    @property
    def suspended(self) -> bool:
        """Whether the skill was stopped so that another attempt can carry on, which makes it powerless."""
        stopped = self.call.stopped
        cut_off = stopped is not None and stopped.code == "interrupted" and self._may_run_again
        return cut_off or self._release is not None

    @property
    def _may_run_again(self) -> bool:
        return self.task.resumable or not self.begun

    @property
    def stored(self) -> bool:
        """Whether it has nothing more to write or to read."""
        unwritten = self._edits or self._chunks or self._shared or self._writing
        return not (unwritten or self._wake.is_set() or self.suspended)

    @property
    def may_release(self) -> bool:
        returned = self.call.finished and self.call.stopped is None
        return not (returned or self._concluded or self.suspended)

    @property
    def out_of_date(self) -> bool:
        """Whether the store must be written before work starts: it says idle, or the lease may be lost."""
        return self.held and (self.task.idle or self._lease_ends <= monotonic())

    async def keep(self) -> None:
        """Write edits, renew the lease and notice others' changes, until the task is no longer held."""
        stored = self._stored
        self._wake_in(_FIRST_LOOK_SECONDS)
        try:
            with self.repository.listening(self.task.id, self._notice):
                while self.held:
                    await self._wake.wait()
                    if self._shared is not None:
                        await self._chunk_writer.settled(self)
                    self._wake.clear()
                    self._wake_in(None)
                    edits, stored = [*_logging(self._chunks), *self._edits], self._stored
                    self._chunks, self._edits, self._stored, self._pending_bytes = [], [], asyncio.Event(), 0
                    self._writing = True
                    try:
                        await self._make_sure_of_shared()
                        await self._write(edits)
                    except (
                        Exception
                    ) as error:  # such as text that cannot be stored; a rerun would meet it too
                        await self._fail(error)
                    self._writing = False
                    if not (self.held or self._erased or self._concluded):
                        self._lose()
                    elif self.cancelled:
                        self.on_cancel()
                    stored.set()
                    self.refreshed.set()
                    if self._chunks:
                        self._chunk_writer.add(self)
                    if self.held:
                        self._wake_in(self._until_renewal())
        finally:
            self._wake_in(None)
            if self.held and not self._concluded:
                self._lose()
            self.held = False
            stored.set()
            self._stored.set()

    def post(self, edit: Edit) -> None:
        """Queue an edit. It is dropped if the task has passed out of this attempt's hands."""
        if self.held:
            self._edits.append(edit)
            self._wake.set()

    def post_chunk(self, data: bytes) -> None:
        """As `post`. Unless an edit follows first, it is stored together with other tasks' chunks."""
        chunks = self._chunks
        if self._edits or len(chunks) >= _MOST_SHARED or self._pending_bytes + len(data) > _MOST_SHARED_BYTES:
            self.post(lambda change: lifecycle.log(change, "chunk", data))
        elif self.held:
            chunks.append(data)
            if len(chunks) == 1:
                self._chunk_writer.add(self)

    def take_chunks(self, now: float, now_json: bytes) -> Append | None:
        """For the chunk writer. None if they are left to `keep`."""
        if not self._chunks or self._writing or self._wake.is_set() or not self.held:
            return None
        task, last, indexes = self.task, self._appended, None
        # A webhook is listed as soon as there is an event for it.
        changes_more = task.webhooks or task.finished or task.children != self._children
        if changes_more or not self.repository.may_append(task.id):
            self._wake.set()
            return None
        # A little before `keep` would, whose write of its own costs far more and holds the chunks up.
        if monotonic() > self._lease_ends - self.policy.lease * 3 / 4:
            self._renewing = (task := task.copy(), monotonic() + self.policy.lease)
            task.lease = self._clock() + self.policy.lease
            self._template, indexes = None, task.indexes()
        revision, seq = (last.revision, last.items[-1].seq) if last else (task.revision, task.seq)
        events = []
        for data in self._chunks:
            events.append(Logged(seq := seq + 1, "chunk", data, now))
        self._template = self._template or task.template()
        body = self._template % (now_json, revision + 1, seq, self._writes + 1)
        self._shared = Append(task.id, revision, revision + 1, body, events, indexes)
        self._chunks.clear()
        self._pending_bytes = 0
        return self._shared

    def settle_chunks(self, stored: bool) -> None:
        renewal, self._renewing = self._renewing, None
        if stored and (append := self._shared) is not None:
            self._appended, self._shared = append, None
            self._writes += 1
            if renewal is not None:
                self.task, self._lease_ends = renewal
                self._wake_in(self._until_renewal())
            self.repository.announce_chunks(self.task, append)
        else:
            self._wake.set()

    async def commit(self, edit: Edit) -> None:
        """Returns once the edit is durable, or the task is gone. A suspended skill is cancelled instead."""
        self.post(edit)
        await self._flushed()

    async def flush(self) -> None:
        """As `commit`, for all that has been posted."""
        await self.commit(_nothing)

    async def keep_up(self, size: int) -> None:
        """Call after posting that many bytes. It waits while the store is behind."""
        self._pending_bytes += size
        if len(self._edits) >= _MOST_PENDING or self._pending_bytes >= _MOST_PENDING_BYTES:
            await self._flushed()

    async def begin(self) -> None:
        """Call just before the skill's function, or anything that is recorded. Raises as `commit` does."""
        if not self.begun:
            self._delay.cancel()
            self._delayed = False
            if self._edits or self._writing or not self.task.begun or self.out_of_date:
                await self.flush()
            elif self.suspended:
                raise asyncio.CancelledError
            self.begun = True

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """For a wait that the journal does not see. The task holds no slot meanwhile."""
        self.on_wait(1)
        try:
            yield
        finally:
            self.on_wait(-1)

    async def patiently(self, use_store: Callable[[], Awaitable[T]]) -> T:
        """For what the skill asks of the store, such as a child."""
        with contextlib.suppress(StoreError):
            return await use_store()
        with self.waiting():
            return await patiently(use_store)

    def progress(self) -> None:
        """The skill has got further than it had. One that does so before each crash must still come to an end."""
        if (tell := self.on_progress) is not None and self.task.crashes < self.policy.task_attempts:
            self.on_progress = None
            self.post(lambda change: setattr(change.task, "losses", 0))
            tell()

    def set_accompanied(self, accompanied: bool) -> None:
        if accompanied != self._accompanied:
            self._accompanied = accompanied
            self.post(_nothing)

    def set_idle(self, idle: bool) -> None:
        self.idle = idle
        if self.task.resumable:
            self.post(_nothing)

    def set_waiting_for(self, waiting: dict[str, Any] | None) -> None:
        if waiting != self.waiting_for and not self.suspended:
            self.waiting_for = waiting
            self.post(_nothing)

    def count_child(self, more: int) -> None:
        """Raises `conflict` beyond the cap, having counted that one too."""
        self._children += more
        if more > 0 and self._children > (most := self.policy.max_task_children):
            raise Problem.of("conflict", f"The task has had {most} children already (max_task_children).")

    async def until_refreshed(self, latest: float | None) -> None:
        """Returns once `task` has been read or written again, or at that time. Clear `refreshed` before looking."""
        expiry = None if latest is None else self.repository.clock.call_at(latest, self.refreshed.set)
        try:
            await self.refreshed.wait()
        finally:
            if expiry is not None:
                expiry.cancel()

    async def entry(self, name: str) -> bytes | None:
        return await patiently(lambda: self.repository.entry(self.task.id, name))

    def release(self, why: str, edit: Edit | None = None) -> None:
        """Suspend the skill, and then let go of the task by `edit`. This uses up no attempt."""
        if self.may_release:
            self._release = edit or self._hand_back
            self.call.cancel(Problem(499, why, code="suspended"))
            self._unwinding = asyncio.get_running_loop().call_later(_UNWINDING_SECONDS, self.conclude, None)

    def conclude(self, outcome: Event | None) -> None:
        """Let go of the task. No outcome means that this process cut the attempt short."""
        if self._concluded:
            return
        if (outcome is None or self.suspended) and self._may_run_again:
            self._release = self._release or self._hand_back
            self.post(self._release)
        else:
            last = outcome or lifecycle.interrupted("its server shut down")
            self.post(lambda change: lifecycle.finish(change, last, self.policy))
        self._concluded = True
        self._delay.cancel()
        if self._unwinding is not None:  # it would keep all that a parked task had in memory
            self._unwinding.cancel()

    def _notice(self) -> None:
        """Its own write need not be read back."""
        if (written := self.repository.telling) is None or written.task is not self._proposed:
            self._wake.set()

    def _wake_in(self, seconds: float | None) -> None:
        """In place of any time that was set before."""
        if self._timer is not None:
            self._timer.cancel()
        self._timer = (
            None if seconds is None else asyncio.get_running_loop().call_later(seconds, self._wake.set)
        )

    def _hand_back(self, change: Change) -> None:
        if self.begun:
            lifecycle.enqueue(change)
        else:
            change.task.crashed = self.after_crash
            lifecycle.unclaim(change)

    def _note_delay(self) -> None:
        if not self.task.resumable:
            self._delayed = True
            self.post(_nothing)

    def _lose(self) -> None:
        self._release = _nothing
        self.call.cancel(Problem.of("cancelled", "The task has moved to another worker."))

    async def _flushed(self) -> None:
        if self.held:
            await self._stored.wait()
        if self.suspended:
            raise asyncio.CancelledError

    def _until_renewal(self) -> float:
        return max(0.0, self._lease_ends - self.policy.lease * 2 / 3 - monotonic())

    def _is_renewal_due(self, task: Task) -> bool:
        """By either clock. Not every write renews, since the store has to list a lease anew when it moves."""
        left = ((task.lease or 0.0) - self._clock()) / self.policy.lease
        return not (self._until_renewal() and 2 / 3 <= left <= 1)

    def _holds(self, task: Task) -> bool:
        return task.attempt == self._number and task.lease is not None

    async def _fail(self, error: Exception) -> None:
        outcome, unwinds = error_event(self.call, error), not self._concluded
        await self._write([lambda change: lifecycle.finish(change, outcome, self.policy, cleanup=unwinds)])

    async def _make_sure_of_shared(self) -> None:
        """An append that failed may have been made, so it is written again alone, and under the same number."""
        if (append := self._shared) is not None:
            self._shared = None
            await self._write(_logging([event.data for event in append.items]))
            self.repository.changed(self.task.id)  # if it had been made, its watchers have not been told

    async def _write(self, edits: list[Edit]) -> None:
        self._writes += 1
        renewed = None
        if self._appended is not None:
            self.task, self._appended = self.task.after(self._appended), None

        def apply(change: Change) -> bool:
            nonlocal renewed
            task = change.task
            if not self._holds(task) or task.written == self._writes or (not edits and self._until_renewal()):
                return False
            change.turn, self._proposed = self.turn, task
            task.written, task.idle = self._writes, self.idle and task.resumable
            task.begun, task.accompanied = not self._delayed, self._accompanied
            task.waiting, task.children = None if task.finished else self.waiting_for, self._children
            renewed = monotonic() if self._is_renewal_due(task) else None
            if renewed is not None:
                task.lease = self._clock() + self.policy.lease
            for edit in edits:
                if task.lease is not None:
                    edit(change)
            return True

        task = await patiently(lambda: self.repository.update(self.task.id, apply, self.task))
        if renewed is not None:
            self._lease_ends = renewed + self.policy.lease
        self.task, self._erased, self._template = task or self.task, task is None, None
        self.held = task is not None and self._holds(task)


def _logging(chunks: list[bytes]) -> list[Edit]:
    return [functools.partial(lifecycle.log, kind="chunk", data=data) for data in chunks]


def _nothing(change: Change) -> None:
    """Makes a write all the same."""


def attempt_behind(call: Call | None) -> Attempt | None:
    """The worker's hold on the task of `enclosing_attempt`."""
    journal = enclosing.journal if (enclosing := enclosing_attempt(call)) else None
    return getattr(journal, "attempt", None)


async def patiently(use_store: Callable[[], Awaitable[T]]) -> T:
    """Work that has been acknowledged waits out an outage."""
    while True:
        try:
            return await use_store()
        except StoreError:
            await asyncio.sleep(RETRY_SECONDS)
