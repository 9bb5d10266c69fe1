"""Runs the asynchronous client for code that blocks."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import os
import queue
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

_Jobs = queue.SimpleQueue[Callable[[], None] | None]
_caller: contextvars.ContextVar[_Jobs] = contextvars.ContextVar("the blocked thread's jobs")
_END = object()


class Portal:
    """An event loop on a thread of its own, which any number of threads may use."""

    def __init__(self) -> None:
        self.closed = False
        self._process = os.getpid()
        self._loop = uvloop.new_event_loop()
        self._stop = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="agentserve-client", daemon=True)
        self._thread.start()

    def run(self, start: Callable[[], Awaitable[T]]) -> T:
        """Blocks, running any callbacks meanwhile. Ctrl-C cancels the work."""
        if self.closed:
            raise RuntimeError("The client is closed.")
        if os.getpid() != self._process:  # the loop's thread is not in the child, which would wait for ever
            raise RuntimeError("A blocking client does not survive a fork. Make one in each process.")
        if threading.current_thread() is self._thread:
            raise RuntimeError("A blocking client cannot be called from its own event loop.")
        jobs = _Jobs()

        async def work() -> T:
            _caller.set(jobs)
            return await start()

        future = asyncio.run_coroutine_threadsafe(work(), self._loop)
        future.add_done_callback(lambda _: jobs.put(None))
        try:
            while (job := jobs.get()) is not None:
                job()
        except BaseException:
            future.cancel()
            raise
        return future.result()

    def iterate(self, items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
        try:
            while (item := self.run(lambda: anext(items, _END))) is not _END:
                yield item  # type: ignore[misc]
        finally:
            # If it is being cancelled, or the client is closed, the loop closes it instead.
            with contextlib.suppress(RuntimeError):
                self.run(items.aclose)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stop.wait())


def on_callers_thread(callback: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """There a callback may block, read the terminal or use the client again."""

    async def relay(*arguments: Any) -> Any:
        outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def job() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(callback(*arguments))
                except StopIteration as error:  # which a future cannot hold
                    outcome.set_exception(RuntimeError(f"{callback!r} raised {error!r}"))
                except Exception as error:
                    outcome.set_exception(error)

        _caller.get().put(job)
        value = await asyncio.wrap_future(outcome)
        return await value if inspect.isawaitable(value) else value

    return relay
