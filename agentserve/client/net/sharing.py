"""Lets callers who want the same thing at the same time wait for one piece of work."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from agentserve.client.errors import ResolutionError
from agentserve.core.problems import Problem
from agentserve.core.system.background import cancel_and_wait

T = TypeVar("T")


def _closed_while_resolving() -> Problem:
    return ResolutionError("The client was closed while it was resolving.")


class SharedWork(Generic[T]):
    """Owns its tasks, so that one caller's cancellation does not fail the others.

    The work must bound its own time. `closed` makes the problem for callers who are waiting at `aclose`.
    """

    def __init__(self, closed: Callable[[], Problem] = _closed_while_resolving) -> None:
        self.running: dict[Hashable, asyncio.Task[T]] = {}
        self._closed = closed

    async def join(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        task = self.running.get(key)
        if task is None or task.done():
            task = self.running[key] = asyncio.create_task(work())
            task.add_done_callback(lambda done: self._finished(key, done))
        await asyncio.wait([task])
        if task.cancelled():
            raise self._closed()
        if isinstance(error := task.exception(), Problem):
            raise own_copy(error) from error.__cause__
        return task.result()

    async def aclose(self) -> None:
        await cancel_and_wait(self.running.values())

    def _finished(self, key: Hashable, task: asyncio.Task[T]) -> None:
        if self.running.get(key) is task:
            del self.running[key]
        if not task.cancelled():
            task.exception()  # every caller may have left, and that is no fault to log


def own_copy(problem: Problem) -> Problem:
    """Raising an exception changes it, so callers cannot share one."""
    return copy.copy(problem)
