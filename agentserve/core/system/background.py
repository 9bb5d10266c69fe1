"""Work that runs beside whoever started it: loops that last until a service stops, and single tasks."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Collection, Coroutine
from typing import Any, TypeVar

import anyio

T = TypeVar("T")


class Background:
    """Runs each loop in a cancel scope, which cancels at every await until the loop has ended.

    One cancellation is not enough. A TaskGroup whose child fails at that moment raises the failure instead,
    and some libraries swallow it, so a loop that tries again after errors would run on.
    Not for users' code, whose clean-up a scope would cut short. Nor is it a task group, which would have
    to be held open around whatever runs between a service's start and its stop.
    """

    def __init__(self) -> None:
        self._scopes: dict[asyncio.Task[None], anyio.CancelScope] = {}

    def start(
        self, loop: Coroutine[Any, Any, None], context: contextvars.Context | None = None
    ) -> asyncio.Task[None]:
        scope = anyio.CancelScope()

        async def run() -> None:
            with scope:
                await loop

        task = asyncio.create_task(run(), context=context)
        self._scopes[task] = scope
        task.add_done_callback(self._scopes.pop)
        return task

    async def stop(self) -> None:
        """Returns once all that was started has ended. May be called twice, or with nothing started."""
        while self._scopes:
            for scope in self._scopes.values():
                scope.cancel()
            await asyncio.wait(self._scopes)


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


async def cancel_and_wait(tasks: Collection[asyncio.Task[Any]]) -> None:
    """What they raise is dropped."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
