"""Reads tasks from a store, changes them without losing another writer's change, and tells those who wait."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from time import monotonic
from typing import NamedTuple, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from agentserve.core.clock import Clock
from agentserve.core.problems import Problem, unavailable
from agentserve.storage.contract import ANY, Append, Logged, Record, Store, StoreError, StoreFull, Write
from agentserve.storage.next_due import NextDue
from agentserve.tasks import lifecycle
from agentserve.tasks.queues import GROUP, Queue, memory_for
from agentserve.tasks.record import INDEXES, KIND, Change, Index, Task

T = TypeVar("T")

log = logging.getLogger("agentserve")

_EVENTS_PER_READ = 256
_WARN_EVERY_SECONDS = 60.0
_MIGRATED = "migrated"  # where a store lists the tasks that it has brought from format 1

# Returns False to write nothing. It may run more than once, each time on the latest record.
Edit: TypeAlias = Callable[[Change], object]
Writer: TypeAlias = Callable[[Change], Awaitable[bool]]
Read: TypeAlias = Callable[[], Awaitable[Task]]
Reader: TypeAlias = Callable[[Task, Append], None]


class Written(NamedTuple):
    task: Task
    events: Sequence[Logged]  # that the write added, if they are at hand


class TaskRepository:
    def __init__(self, store: Store, clock: Clock | None = None) -> None:
        self.store = store
        self.clock = clock or Clock()
        self.observers: list[Callable[[Task], None]] = []  # told of each write that this process makes
        # Makes the writes of a task that is a conversation's turn, by way of the function that it is given.
        self.turn_writer: Callable[[Change, Writer], Awaitable[bool]] | None = None
        self.failing = False  # the last write did not go through, for a reason other than room
        self.full = False  # it refuses new tasks, though deletions and small changes go through
        self._tidying = asyncio.Lock()
        self._warned = -math.inf
        self.changes = 0  # rises whenever any process may have written a task
        self.telling: Written | None = None  # what this process wrote, while its listeners are told
        self._listeners: dict[str, set[Callable[[], None]]] = {}
        self._readers: dict[str, set[Reader]] = {}
        # One process's edits of a task go in order, or a chatty skill could starve a cancel.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        store.watchers[KIND] = self.changed

    async def load(self, task_id: str) -> Task | None:
        record = await self.store.get(KIND, task_id)
        return None if record is None else Task.decode(record.body)

    async def latest(self, task_id: str) -> Task | None:
        """The task, or the last of its retries that is still there."""
        task = await self.load(task_id)
        while task is not None and task.retried and (retry := await self.load(task.retried[0])) is not None:
            task = retry
        return task

    async def found(self, indexes: Iterable[str], before: str | None, limit: int) -> list[Task]:
        """The newest that any of the indexes lists."""
        records = {
            record.id: record
            for index in indexes
            for record in await self.store.find(KIND, index, before, limit)
        }
        return [Task.decode(records[task_id].body) for task_id in sorted(records, reverse=True)[:limit]]

    async def events(self, task_id: str, after: int, limit: int) -> list[Logged]:
        return await self.store.log(KIND, task_id, after, limit)

    async def log(self, task_id: str, after: int, until: int) -> AsyncIterator[Logged]:
        """The events up to one that is known to be logged, read in pages. Raises `task-not-found`."""
        while after < until:
            events = await self.events(task_id, after, min(_EVENTS_PER_READ, until - after))
            if not events:
                raise task_not_found()
            for event in events:
                yield event
            if (after := events[-1].seq) < until:
                await asyncio.sleep(0)

    async def entry(self, task_id: str, name: str) -> bytes | None:
        return await self.store.entry(KIND, task_id, name)

    async def entries(self, task_id: str, prefix: str) -> dict[str, bytes]:
        return await self.store.entries(KIND, task_id, prefix)

    async def due(self, index: Index, until: float, limit: int) -> list[str]:
        return await self.store.due(KIND, index, until, limit)

    def next_due(self, index: Index) -> NextDue:
        return NextDue(self.store, KIND, index, lambda: self.changes)

    async def count(self, index: Index) -> int:
        return await self.store.count(KIND, index)

    async def queues(self) -> dict[str, int]:
        """The size of each by its name."""
        return await self.store.sizes(KIND, GROUP)

    async def queued(self, queue: Queue, limit: int) -> list[str]:
        """The oldest first."""
        return await self.store.due(KIND, queue.name, math.inf, limit)

    async def list_migrated(self) -> None:
        """Format 1 had one index for all queued tasks, and lacked others. Writing a task lists it anew."""
        for index in (GROUP, _MIGRATED):
            while ids := await self.store.due(KIND, index, math.inf, _EVENTS_PER_READ):
                await asyncio.gather(*map(self._list_anew, ids))

    async def _list_anew(self, task_id: str) -> None:
        async def measure(change: Change) -> bool:
            if not change.task.finished:
                change.task.memory = memory_for(await self.entry(task_id, lifecycle.PARAMETERS) or b"")
            return True

        if await self.update_reading(task_id, measure) is None:
            await self.erase(task_id, GROUP, _MIGRATED)

    def change(self, task: Task) -> Change:
        return Change(task, now=self.clock.now())

    async def write(self, change: Change) -> bool:
        if change.task.conversation is not None and self.turn_writer is not None:
            return await self.turn_writer(change, self._write)
        return await self._write(change)

    def announce(self, task: Task, events: Sequence[Logged] = ()) -> None:
        """Tell those who wait of a task that this process has just written."""
        self.telling = Written(task, events)
        try:
            self.changed(task.id)
        finally:
            self.telling = None
        for observer in self.observers:
            observer(task)

    def announce_chunks(self, task: Task, append: Append) -> None:
        """As `announce`, for `task.after(append)`. Chunks are news only to those who read the log."""
        self.changes += 1
        for reader in self._readers.get(append.id, ()):
            reader(task, append)

    def may_append(self, task_id: str) -> bool:
        """Whether `Store.append` may be used for it, which neither waits its turn nor reports on the store."""
        return not (self.failing or self.full or task_id in self._turns)

    async def _write(self, change: Change) -> bool:
        change.task.revision += 1
        if written := await self.checked(self._save(change)):
            self.announce(change.task, change.events)
        return bool(written)

    async def update(self, task_id: str, edit: Edit, guess: Task | None = None) -> Task | None:
        """The task after the edit, or None if there is none. A `guess` at the record saves a read if right."""
        async with self._turns.setdefault(task_id, asyncio.Lock()):
            if (
                guess is not None
                and edit(change := self.change(guess.copy())) is not False
                and await self.write(change)
            ):
                return change.task
            while (task := await self.load(task_id)) is not None:
                change = self.change(task)
                if edit(change) is False or await self.write(change):
                    break
            return task

    async def update_reading(self, task_id: str, edit: Callable[[Change], Awaitable[bool]]) -> Task | None:
        """As `update`, for an edit that reads the task's entries, which are then as the record says."""
        async with self._turns.setdefault(task_id, asyncio.Lock()):
            while (task := await self.load(task_id)) is not None:
                if not await edit(change := self.change(task)) or await self.write(change):
                    break
            return task

    async def erase(self, task_id: str, *indexes: str) -> None:
        record = Record(KIND, task_id, 0, b"", dict.fromkeys((*INDEXES, *indexes), 0))  # should it be lost
        await self.checked(self.store.write(Write(record, ANY, delete=True)))
        self.changed(task_id)

    async def view(self, task: Task, for_operator: bool = False) -> bytes:
        last = await self.events(task.id, task.seq - 1, 1) if task.finished else []
        return lifecycle.view(task, last[0].data if last else b"null", for_operator)

    async def _save(self, change: Change) -> bool:
        return await self.store.write(*change.writes())

    async def checked(self, write: Awaitable[bool | None]) -> bool | None:
        """Make a write, and log the beginning and the end of an outage once each."""
        try:
            outcome = await write
        except StoreFull as error:
            await self._refused(error)
            raise
        except StoreError as error:
            self._set_failing(error)
            raise
        except asyncio.CancelledError:
            self.changes += 1  # it may have been made
            raise
        if outcome is not False:
            self._set_failing(None)
        return outcome

    async def tidy(self) -> None:
        """Free what has expired. This alone decides whether the store is full, since a write may be of any size."""
        async with self._tidying:
            await self._tidy()

    async def _tidy(self) -> None:
        try:
            await self.store.tidy()
        except StoreFull as error:
            if not self.full:
                log.error(
                    "The task store is full (%s). New tasks get 503 until some are deleted or expire "
                    "(--task-retention), or it is given more room.",
                    error,
                )
            self.full, self.failing = True, False
        except StoreError as error:
            self._set_failing(error)
        else:
            if self.full:
                log.warning("The task store has room again.")
            self.full = False
            self._set_failing(None)

    async def _refused(self, error: StoreFull) -> None:
        if self.full:
            return
        async with self._tidying:
            if not self.full:
                await self._tidy()
        if not self.full and monotonic() > self._warned + _WARN_EVERY_SECONDS:
            self._warned = monotonic()
            log.warning("The task store had no room for a write (%s), but takes ordinary ones.", error)

    def _set_failing(self, error: StoreError | None) -> None:
        if error is not None and not self.failing:
            log.error("The task store cannot be written (%s). Tasks wait, and new ones get 503.", error)
        elif error is None and self.failing:
            log.warning("The task store works again.")
            self.store.missed_changes()  # a write that seemed to fail may have happened
        self.failing = error is not None

    def changed(self, task_id: str | None) -> None:
        self.changes += 1
        for each in [*self._listeners] if task_id is None else [task_id]:
            for listener in [*self._listeners.get(each, ())]:
                listener()

    def listening(self, task_id: str, listener: Callable[[], None]) -> AbstractContextManager[None]:
        return listed(self._listeners, task_id, listener)

    def reading(self, task_id: str, reader: Reader) -> AbstractContextManager[None]:
        return listed(self._readers, task_id, reader)

    async def wait_until(
        self, task_id: str, reached: Callable[[Task], object], seconds: float, first: Read | None = None
    ) -> Task | None:
        """The task once it has reached a state, or as it is when the time is up. `first` makes the first read."""
        changed, found = asyncio.Event(), None

        def notice() -> None:
            """This process's own writes need not be read back."""
            nonlocal found
            own = self.telling.task if self.telling else None
            if own is None or reached(own):
                found = own if own is not None and own.finished else None
                changed.set()

        with self.listening(task_id, notice):
            task = await (first() if first else self.load(task_id))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while task is not None and not reached(task):
                        await changed.wait()
                        changed.clear()
                        task = found or await self.load(task_id)
                    return task
        return await self.load(task_id)


@contextlib.contextmanager
def listed(groups: dict[str, set[T]], key: str, member: T) -> Iterator[None]:
    """For as long as the block runs. A group goes with its last member."""
    group = groups.setdefault(key, set())
    group.add(member)
    try:
        yield
    finally:
        group.discard(member)
        if not group:
            del groups[key]


@contextlib.contextmanager
def refusing_outages() -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise unavailable("The task store cannot be used just now. The server's log has the cause.") from None


def task_not_found() -> Problem:
    return Problem.of("task-not-found", "There is no such task. It may have been erased, or have expired.")
