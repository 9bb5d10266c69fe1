"""Runs a server as the whole of a process, until a signal or the death of its parent ends it."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
import signal
import threading
from collections.abc import Callable, Sequence

import uvloop

from agentserve.server.server import Server
from agentserve.server.telemetry import stderr
from agentserve.server.telemetry.logs import configure_logging, tell_operator

_YOUNG_OBJECTS = 20_000
_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def serve_until_signalled(
    server: Server, on_ready: Callable[[], None], signals: Sequence[int] = _SIGNALS
) -> None:
    """The first signal drains. Ctrl-C after that exits at once."""
    configure_logging(server.settings.log_format, server.settings.log_level)
    loop = uvloop.new_event_loop()
    try:
        # Not asyncio.run, which would wait without end for a skill that ignores its cancellation.
        loop.run_until_complete(_serve(server, on_ready, signals))
    finally:
        leftovers = asyncio.all_tasks(loop)
        for task in leftovers:
            task.cancel()
        if leftovers:
            loop.run_until_complete(asyncio.wait(leftovers, timeout=1))
        loop.run_until_complete(asyncio.wait([loop.create_task(loop.shutdown_asyncgens())], timeout=1))
        loop.close()


async def _serve(server: Server, on_ready: Callable[[], None], signals: Sequence[int]) -> None:
    loop = asyncio.get_running_loop()
    main = asyncio.current_task()
    stop = asyncio.Event()
    ready = signalled = False

    def on_signal(number: int, frame: object) -> None:
        # A plain handler, not the loop's, so that the second press works while a skill blocks the loop.
        nonlocal signalled
        if not signalled:
            signalled = True
            loop.call_soon_threadsafe(begin_stopping)
        elif number == signal.SIGINT:
            stderr.drain(0.5)
            os._exit(128 + number)

    def begin_stopping() -> None:
        stop.set()
        if not ready and main is not None:
            main.cancel()
            # A lifespan on a thread cannot be stopped; the second cancel gives up waiting for it.
            loop.call_later(server.settings.grace, main.cancel)

    for number in signals:
        signal.signal(number, on_signal)
    with contextlib.suppress(asyncio.CancelledError):
        async with server:
            ready = True
            _spare_the_collector()
            on_ready()
            await stop.wait()
            if busy := server.runtime.dispatcher.in_flight:
                grace = server.settings.grace
                tell_operator(
                    server.settings.log_format,
                    f"Waiting up to {grace:g} s for {busy} running call(s). Ctrl-C exits now.",
                )


def _spare_the_collector() -> None:
    """What start-up made lasts for good, and what a call makes is freed by its reference counts."""
    gc.collect()
    gc.freeze()
    youngest, *older = gc.get_threshold()
    if youngest:  # 0 means that the user has turned collection off
        gc.set_threshold(max(youngest, _YOUNG_OBJECTS), *older)


def stop_when_orphaned(descriptor: int) -> None:
    """Sends this process SIGTERM when the far end of a pipe or socket, held by the parent alone, closes.

    A server whose parent was killed would otherwise keep its ports.
    """
    os.set_inheritable(descriptor, False)

    def watch() -> None:
        try:
            os.read(descriptor, 1)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
