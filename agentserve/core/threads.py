"""Runs users' blocking code off the event loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import queue
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
Outcome = tuple[Any, BaseException | None]  # a value, or an error

_IDLE_SECONDS = 30
# A thread that has waited on the loop for this long lends its place to another call.
_LEND_AFTER_SECONDS = 0.02

_running = threading.local()


class Places(Protocol):
    """Bounds the functions that compute at once, as a semaphore does."""

    async def acquire(self) -> object: ...

    def release(self) -> None: ...


class ThreadPool:
    """At most `size` functions compute at once. Threads that wait on the loop do not count.

    The standard executor would not do: its size is fixed, and a stuck thread blocks the process's exit.
    """

    def __init__(self, size: int) -> None:
        # A task sets its own, for all that it runs and calls, so that it takes none from direct calls.
        self.places = contextvars.ContextVar[Places]("places", default=asyncio.Semaphore(size))  # noqa: B039
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    async def run(
        self,
        function: Callable[[], T],
        *,
        urgent: bool = False,
        before: Callable[[], Awaitable[None]] | None = None,
    ) -> T:
        """A thread cannot be stopped, so a cancellation is raised only once the function has returned.

        `urgent` work takes no place: clean-up must not queue behind calls that wait for what it releases.
        `before` is awaited once the function has its place.
        """
        places = self.places.get()
        if not urgent:
            await places.acquire()
        job = _Job(function, places, has_place=not urgent)
        try:
            if before is not None:
                await before()
            if not self._idle.acquire(blocking=False):
                threading.Thread(target=self._work, name="agentserve-skill", daemon=True).start()
            self._jobs.put(job)
            try:
                await job.done.wait()
            except asyncio.CancelledError:
                job.cancel()
                await job.done.wait()
                raise
        finally:
            job.ended = True
            job.leave_place()
        if job.error is not None:
            raise job.error
        return job.result  # type: ignore[no-any-return]

    async def run_or_leave(self, function: Callable[[], T]) -> T:
        """As `run`, but a cancellation is raised at once, and the thread is left to finish alone."""
        work = asyncio.ensure_future(outcome_of(lambda: self.run(function)))
        try:
            value, error = await asyncio.shield(work)
        finally:
            work.cancel()
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]

    def close(self) -> None:
        while self._idle.acquire(blocking=False):
            self._jobs.put(None)

    def _work(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return
                continue
            if job is None:
                return
            job.execute()
            self._idle.release()
            with contextlib.suppress(RuntimeError):  # the loop closed without waiting for this thread
                job.loop.call_soon_threadsafe(job.done.set)
            del job


class _Job:
    def __init__(self, function: Callable[[], Any], places: Places, has_place: bool) -> None:
        self.loop = asyncio.get_running_loop()
        self.done = asyncio.Event()
        self.result: Any = None
        self.error: BaseException | None = None
        self.ended = False  # a dependency's context outlives its job, which must then take no place
        self._function = function
        self._context = contextvars.copy_context()
        self._places = places
        self._has_place = has_place
        self._cancelled = False
        self._waits: set[asyncio.Task[Any]] = set()

    def execute(self) -> None:
        _running.job = self
        try:
            self.result = self._context.run(self._function)
        except BaseException as error:
            self.error = error
        finally:
            _running.job = None

    def cancel(self) -> None:
        self._cancelled = True
        for wait in self._waits:
            wait.cancel()

    def leave_place(self) -> None:
        if self._has_place:
            self._has_place = False
            self._places.release()

    def wait_for(self, start: Callable[[], Awaitable[T]], despite_cancel: bool = False) -> T:
        waiting = self._on_loop(start, despite_cancel)
        value, error = asyncio.run_coroutine_threadsafe(waiting, self.loop).result()
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]

    async def _on_loop(self, start: Callable[[], Awaitable[Any]], despite_cancel: bool) -> Outcome:
        """Returns the error instead of raising it, so that a cancellation keeps its type across threads."""
        if self._cancelled and not despite_cancel:
            return None, asyncio.CancelledError()
        task = asyncio.current_task()
        assert task is not None
        if not despite_cancel:
            self._waits.add(task)
        lend = self.loop.call_later(_LEND_AFTER_SECONDS, self.leave_place)
        try:
            try:
                return await start(), None
            finally:
                lend.cancel()
                if not (self._has_place or self._cancelled or self.ended):
                    await self._places.acquire()
                    if self._has_place:  # another of the skill's own threads got it back first
                        self._places.release()
                    self._has_place = True
        except BaseException as error:
            return None, error
        finally:
            self._waits.discard(task)


async def outcome_of(start: Callable[[], Awaitable[Any]]) -> Outcome:
    """For an asyncio task of its own, which SystemExit must not escape, or it stops the whole loop."""
    try:
        return await start(), None
    except GeneratorExit:
        raise
    except BaseException as error:
        return None, error


class Portal(Protocol):
    """Runs something on the loop and blocks until it is done. Threads may share one."""

    def __call__(self, start: Callable[[], Awaitable[T]], despite_cancel: bool = False) -> T:
        """Raises CancelledError once the call is cancelled, unless `despite_cancel`."""


def portal(loop: asyncio.AbstractEventLoop) -> Portal:
    """For the current thread. No cancellation reaches one that is not the pool's."""
    job: _Job | None = getattr(_running, "job", None)
    if job is not None:
        return job.wait_for

    def wait_for(start: Callable[[], Awaitable[T]], despite_cancel: bool = False) -> T:
        async def on_loop() -> T:
            return await start()

        try:
            return asyncio.run_coroutine_threadsafe(on_loop(), loop).result()
        except concurrent.futures.CancelledError:  # an Exception, which a handler for failures would take
            raise asyncio.CancelledError from None

    return wait_for
