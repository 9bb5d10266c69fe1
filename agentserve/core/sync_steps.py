"""How a sync skill waits for the loop, and takes a step."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

from agentserve.core.calls import Call
from agentserve.core.threads import Outcome, outcome_of, portal
from agentserve.core.unwinding import handles_cancel, in_finally

T = TypeVar("T")
Wait: TypeAlias = Callable[[Callable[[], Awaitable[Any]]], Any]
_Try: TypeAlias = tuple[contextvars.Context, concurrent.futures.Future[Outcome]]


class Waiter:
    """Made on the skill's thread. After a cancel every wait raises, except those of a task's clean-up."""

    def __init__(self, call: Call, loop: asyncio.AbstractEventLoop) -> None:
        self._call = call
        self._portal = portal(loop)
        self._own = threading.current_thread()
        self._told = False  # the skill's own thread has had the cancel, and may go on as async code may
        self._earlier: set[threading.Thread] | None = None  # all that there were when the first one had it

    @property
    def cleaning_up(self) -> bool:
        """A pool's thread is so only while it unwinds, or it would go on to the jobs that wait behind it."""
        if self._call.stopped is None or self._call.journal is None:
            return False
        thread = threading.current_thread()
        started_since = self._earlier is not None and thread not in self._earlier
        return (self._told and thread is self._own) or started_since or handles_cancel() or in_finally()

    def wait(self, start: Callable[[], Awaitable[T]], cleaning_up: bool | None = None) -> T:
        try:
            return self._portal(start, self.cleaning_up if cleaning_up is None else cleaning_up)
        except asyncio.CancelledError:
            if self._call.stopped is not None:
                self._earlier = self._earlier or set(threading.enumerate())
                self._told |= threading.current_thread() is self._own
            raise


class SyncStep:
    """A step that is recorded and retried on the loop, while its function runs on the skill's own thread.

    Things that are bound to that thread, such as a SQLite connection, then work inside the step.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._step: asyncio.Task[Outcome] | None = None

    async def run(self) -> Any:
        """One try, for the step to call on the loop."""
        outcome: concurrent.futures.Future[Outcome] = concurrent.futures.Future()
        outcome.set_running_or_notify_cancel()  # the thread cannot be stopped
        self._wanted.set_result((contextvars.copy_context(), outcome))
        value, error = await asyncio.wrap_future(outcome)
        if error is not None:
            raise error
        return await value if inspect.isawaitable(value) else value

    def serve(self, step: Callable[[], Awaitable[Any]], wait: Wait) -> Any:
        """On the skill's thread: start `step` on the loop, and run each of its tries here until it ends."""
        try:
            while (wanted := wait(lambda: self._next_try(step))) is not None:
                variables, outcome = wanted
                try:
                    outcome.set_result((variables.run(self._function), None))
                except BaseException as failure:
                    outcome.set_result((None, failure))
        except BaseException:
            if self._step is not None:
                self._step.get_loop().call_soon_threadsafe(self._step.cancel)
            raise
        assert self._step is not None
        value, error = self._step.result()
        if type(error) is RuntimeError and isinstance(error.__cause__, StopIteration):
            raise error.__cause__  # as it was before it passed through a coroutine
        if error is not None:
            raise error
        return value

    async def _next_try(self, step: Callable[[], Awaitable[Any]]) -> _Try | None:
        if self._step is None:
            self._wanted: asyncio.Future[_Try] = asyncio.Future()
            self._step = asyncio.create_task(outcome_of(step))
        either: list[asyncio.Future[Any]] = [self._wanted, self._step]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._step.done():
            return None
        wanted, self._wanted = self._wanted, asyncio.Future()
        return wanted.result()
