"""Reads a task and its log as they change."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence

from agentserve.core.system.background import wake
from agentserve.storage.contract import Logged
from agentserve.tasks.record import Task
from agentserve.tasks.repository import TaskRepository, Written, task_not_found


class Follower:
    """What this process has just written is not read back. One that falls behind reads the store."""

    def __init__(self, repository: TaskRepository, task: Task) -> None:
        self._repository = repository
        self._task = task
        self._events: Sequence[Logged] = ()  # the last of `_task`'s log
        self._written: Written | None = None  # since `latest` returned
        self._unread = not task.finished  # another process may have written it
        self._changed: asyncio.Future[None] | None = None
        self._told = True

    async def latest(self) -> Task:
        """The task: first at once, then whenever it may have changed. Raises `task-not-found`."""
        self._events = ()
        if not self._told:
            self._changed = asyncio.get_running_loop().create_future()
            await self._changed
        written, self._written, self._told = self._written, None, False
        if self._unread:
            self._unread = False
            if (found := await self._repository.load(self._task.id)) is None:
                raise task_not_found()
            self._task = found
        elif written is not None and written.task.revision > self._task.revision:
            self._task, self._events = written
        return self._task

    async def log(self, after: int) -> AsyncIterator[Logged]:
        """The events up to the last of the task that `latest` gave. Raises `task-not-found`."""
        if self._events and self._events[0].seq == after + 1:
            for event in self._events:
                yield event
        else:
            async for event in self._repository.log(self._task.id, after, self._task.seq):
                yield event

    def notice(self) -> None:
        self._written = self._repository.telling
        self._unread |= self._written is None
        self._told = True
        wake(self._changed)


@contextlib.contextmanager
def following(repository: TaskRepository, task: Task) -> Iterator[Follower]:
    follower = Follower(repository, task)
    with repository.listening(task.id, follower.notice):
        yield follower
