"""Work that runs beside whoever started it: loops that last until a service stops, and single tasks."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar
from weakref import WeakSet

T = TypeVar("T")

_CANCEL_AGAIN_SECONDS = 0.1


class Background:
    """Runs loops, and to stop one cancels it again and again until it has ended.

    One cancellation is not enough. A TaskGroup whose child fails at that moment raises the failure instead,
    and some libraries swallow it, so a loop that tries again after errors would run on.
    Not for users' code, whose clean-up would be cut short. AnyIO's cancel scopes do much the same, but its
    asyncio backend costs every server 1.5 MB.
    """

    def __init__(self) -> None:
        self._tasks = TaskSet()
        self._stopping: WeakSet[asyncio.Task[None]] = WeakSet()

    def start(
        self, loop: Coroutine[Any, Any, None], context: contextvars.Context | None = None
    ) -> asyncio.Task[None]:
        return self._tasks.spawn(loop, context)

    async def stop(self) -> None:
        """Returns once all that was started has ended. May be called twice, or with nothing started."""
        while self._tasks:
            for task in self._tasks.difference(self._stopping):
                self._stopping.add(task)
                # Not at once, so that one which has only just been started reaches its `try`.
                task.get_loop().call_soon(_cancel_until_done, task)
            await asyncio.wait(self._tasks)


def _cancel_until_done(task: asyncio.Task[None]) -> None:
    if task.cancel():
        task.get_loop().call_later(_CANCEL_AGAIN_SECONDS, _cancel_until_done, task)


class TaskSet(set[asyncio.Task[Any]]):
    """Holds each task until it ends, since the event loop keeps only a weak reference."""

    def spawn(
        self, work: Coroutine[Any, Any, T], context: contextvars.Context | None = None
    ) -> asyncio.Task[T]:
        task = asyncio.create_task(work, context=context)
        self.add(task)
        task.add_done_callback(self.discard)
        return task

    async def wait(self, seconds: float) -> None:
        if self:
            await asyncio.wait(self, timeout=seconds)

    def cancel(self) -> None:
        for task in self:
            task.cancel()


class BuiltOnThread(Generic[T]):
    """A value that takes too long to make on the loop. It is made once, when first asked for."""

    def __init__(self, build: Callable[[], T]) -> None:
        self._build = build
        self._building: asyncio.Future[T] | None = None

    async def get(self) -> T:
        """Those who wait share a failure, and the next to ask tries again."""
        building = self._building
        if building is None or (building.done() and building.exception()):
            executor = ThreadPoolExecutor(1)  # not the loop's own, which users' code may keep full
            building = self._building = asyncio.wrap_future(executor.submit(self._build))
            executor.shutdown(wait=False)
        return await asyncio.shield(building)


def wake(waiter: asyncio.Future[None] | None) -> None:
    """For a single waiter, a future is lighter than an `asyncio.Event`, which takes nearly 1 kB."""
    if waiter is not None and not waiter.done():
        waiter.set_result(None)


async def cancel_and_wait(tasks: Collection[asyncio.Task[Any]]) -> None:
    """What they raise is dropped."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
