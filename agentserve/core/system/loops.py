"""Makes and runs the event loops on which users' code runs."""

from __future__ import annotations

import asyncio
import inspect
import logging
import sys
import traceback
from typing import Literal, TypeVar
from weakref import WeakSet

log = logging.getLogger("agentserve")

T = TypeVar("T")
LoopName = Literal["uvloop", "asyncio"]

outlasting_exits: WeakSet[asyncio.AbstractEventLoop] = WeakSet()  # those that `run_until_done` runs

_UNPATCHABLE = "Can't patch loop of type"
_NESTED = ("event loop is already running", "from a running event loop", "while another loop is running")


def new_loop(name: LoopName) -> asyncio.AbstractEventLoop:
    if name == "asyncio":
        return asyncio.SelectorEventLoop()  # not the policy's, which users' code may have set to uvloop
    import uvloop

    return uvloop.new_event_loop()


def run_until_done(loop: asyncio.AbstractEventLoop, future: asyncio.Future[T]) -> T:
    """As `run_until_complete`, but only `future` ends it.

    asyncio lets SystemExit and KeyboardInterrupt out of any task or callback, and the loop is unharmed by
    that. Ctrl-C is no exception, so on the main thread install a handler for it first.
    """
    outlasting_exits.add(loop)
    future.add_done_callback(lambda _: loop.stop())
    while not future.done():
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt) as error:
            frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
            # A task keeps the error for whoever awaits it, and asyncio logs it if nobody has.
            if not any(frame.f_code.co_flags & inspect.CO_COROUTINE for frame in frames):
                log.error("A callback raised %r, which does not stop the server.", error, exc_info=error)
            traceback.clear_frames(error.__traceback__)  # they would keep the task, and put off that line
        except IndexError:
            # Applied inside a callback, nest_asyncio runs those that the unpatched loop was about to.
            if not hasattr(loop, "_nest_patched"):
                raise
    return future.result()


def nesting_advice(error: BaseException | None) -> str:
    """A sentence to add to the report of an error that came of running a loop inside another, or else ""."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        text = str(error) if type(error) in (RuntimeError, ValueError) else ""
        if _UNPATCHABLE in text or any(words in text for words in _NESTED):
            if _UNPATCHABLE in text or "nest_asyncio" in sys.modules:
                return "nest_asyncio needs `apply()` and the standard event loop: serve with --loop asyncio."
            return (
                "Async code cannot run a second event loop. Await the coroutine, or make the function a "
                "plain `def`, which runs on a thread. For nest_asyncio, serve with --loop asyncio."
            )
        inner = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else None
        error = inner or error.__cause__ or error.__context__
    return ""
