"""Reads a task and its log as they change."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence

from agentserve.core.calls import FINAL_EVENTS, Emit, Event
from agentserve.core.system.background import wake
from agentserve.storage.contract import Append, Logged
from agentserve.tasks.record import Task, event_of
from agentserve.tasks.repository import TaskRepository, task_not_found


class Follower:
    """What this process has just written is not read back. One that falls behind reads the store."""

    def __init__(self, repository: TaskRepository, task: Task) -> None:
        self._repository = repository
        self._loop = asyncio.get_running_loop()
        # The newest that is known to be stored
        self._task, self._revision = task, task.revision
        self._append: Append | None = None  # the last since `_task`
        self._events: Sequence[Logged] = ()  # the last of the log
        self._given = task  # by `latest`
        self._unread = not task.finished  # another process may have written it
        self._changed: asyncio.Future[None] | None = None
        self._told = True

    async def latest(self) -> Task:
        """The task: first at once, then whenever it may have changed. Raises `task-not-found`."""
        if not self._told:
            await self._next_change()
        self._told = False
        if self._unread:
            await self._read()
        self._given = self._task.after(self._append) if self._append else self._task
        return self._given

    async def log(self, after: int) -> AsyncIterator[Logged]:
        """The events up to the last of the task that `latest` gave. Raises `task-not-found`."""
        events, until = self._events, self._given.seq
        if events and (events[0].seq, events[-1].seq) == (after + 1, until):
            self._events = ()
            for event in events:
                yield event
        else:
            async for event in self._repository.log(self._task.id, after, until):
                yield event

    async def relay(self, after: int, emit: Emit) -> Event:
        """Emits the log as it grows, and returns its last event. Raises `task-not-found`."""
        while True:
            if not self._told:
                await self._next_change()
            events = self._events
            if self._append and events and events[0].seq == after + 1 and not self._unread:
                self._events, self._told = (), False  # only chunks are new, so the task need not be made
                for logged in events:
                    await emit(event_of(logged))
                after = events[-1].seq
                continue
            await self.latest()
            async for logged in self.log(after):
                if logged.kind in FINAL_EVENTS:
                    return event_of(logged)
                await emit(event_of(logged))
                after = logged.seq

    def notice(self) -> None:
        if (written := self._repository.telling) is None:
            self._unread = True
        elif written.task.revision > self._revision:
            self._task, self._revision, self._append = written.task, written.task.revision, None
            self._events = written.events
        self._told = True
        wake(self._changed)

    def notice_chunks(self, task: Task, append: Append) -> None:
        if append.revision > self._revision:  # its reply may come after that of a later write
            self._task, self._revision, self._append = task, append.revision, append
            self._events, self._told = append.items, True
            wake(self._changed)

    def _next_change(self) -> asyncio.Future[None]:
        self._changed = self._loop.create_future()
        return self._changed

    async def _read(self) -> None:
        self._unread, before = False, self._revision
        if (found := await self._repository.load(self._task.id)) is None:
            raise task_not_found()
        # Unless this process has written a later one meanwhile
        if self._revision == before or self._revision < found.revision:
            self._task, self._revision, self._append, self._events = found, found.revision, None, ()


@contextlib.contextmanager
def following(repository: TaskRepository, task: Task) -> Iterator[Follower]:
    follower = Follower(repository, task)
    with repository.listening(task.id, follower.notice), repository.reading(task.id, follower.notice_chunks):
        yield follower
