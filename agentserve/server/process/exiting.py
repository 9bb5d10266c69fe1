"""Keeps the threads and child processes that users' code leaves behind from holding up the exit.

Python exits as usual: it winds down idle executors, joins threads and runs `atexit`. A watchdog steps in
only once that has outlasted the grace period.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import math
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from time import monotonic, sleep
from types import FrameType
from typing import TYPE_CHECKING

from agentserve.server.process import children

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

log = logging.getLogger("agentserve")

# For what is already on its way out, such as an idle executor or a child that has had SIGTERM.
_WIND_DOWN_SECONDS = 1.0
# Beyond the grace period, for a lifespan's teardown that needs its child processes.
_TEARDOWN_SECONDS = 3.0
_POLL_SECONDS = 0.05
_INTERRUPT = signal.SIGURG  # ignored by default, so one that comes late does no harm


class _Abandoned(BaseException):
    """Ends a wait in multiprocessing's exit handler, which would swallow an Exception."""


class Watchdog:
    """There is one for the process, and it does nothing until it is told that the process is ending."""

    def __init__(self) -> None:
        self._grace_ends = -math.inf
        self._deadline = math.inf
        self._announce_at = math.inf
        self._tell: Callable[[str], None] = lambda text: None
        self._status = 0
        self._watching = self._exiting = self._overdue = False
        self._named: set[str] = set()
        self._pool_stuck_since = math.inf

    def begin_drain(self, grace: float, tell: Callable[[str], None]) -> None:
        """A teardown that waits for a pool at work is freed by the end of the pool's processes."""
        self._grace_ends, self._tell = monotonic() + grace, tell
        self._deadline = self._grace_ends + _TEARDOWN_SECONDS
        self._start()

    @contextlib.contextmanager
    def program(self) -> Iterator[None]:
        """Around all that the main thread does. The exit that follows keeps the status that it ends with."""
        try:
            yield
        except BaseException as error:
            self._status = children.status_of(error)
            raise
        finally:
            if _threads() or "multiprocessing.util" in sys.modules:
                # The last one to be registered runs first, ahead of the executors' own, which wait.
                threading._register_atexit(self._begin_exit)  # type: ignore[attr-defined]
                self._start()  # now, since Python 3.12 starts no thread during its exit

    def _start(self) -> None:
        if not self._watching:
            self._watching = True
            with contextlib.suppress(RuntimeError):  # there is no thread to be had
                threading.Thread(target=self._watch, name="agentserve-exit", daemon=True).start()

    def _begin_exit(self) -> None:
        signal.signal(_INTERRUPT, self._stop_waiting)
        self._announce_at = monotonic() + _WIND_DOWN_SECONDS
        self._deadline = max(self._grace_ends, self._announce_at)
        self._exiting = True
        # multiprocessing ends these without waiting. A pool's cannot be told from idle ones.
        daemons = [child for child in _children() if child.daemon and "PoolWorker" not in child.name]
        self._warn("The exit ends", _names(daemons, []))

    def _watch(self) -> None:
        while True:
            sleep(_POLL_SECONDS)
            self._unlock_pools()
            if monotonic() >= self._deadline:
                self._end_leftovers()
            elif self._announce_at == math.inf and self._exiting:
                _wake_main_thread()
            elif monotonic() >= self._announce_at:
                self._announce_at = math.inf
                left = self._deadline - monotonic()
                if left > _WIND_DOWN_SECONDS and (names := _names(_children(), _threads())):
                    text = f"Waiting up to {left:.0f} s for {', '.join(names)}. Ctrl-C exits now."
                    self._tell(text)

    def _end_leftovers(self) -> None:
        exiting, processes = self._exiting, _children()
        self._warn("Not waiting any longer for", _names(processes, _threads() if exiting else []))
        for process in processes:
            with contextlib.suppress(ValueError):  # its owner has closed it
                process.terminate()
        end = monotonic() + _WIND_DOWN_SECONDS
        # A pool's own threads end once its processes have.
        while processes and (_children() or (exiting and _threads())) and monotonic() < end:
            sleep(_POLL_SECONDS)
        kill_children()
        if exiting:
            self._overdue = True
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
            sleep(_WIND_DOWN_SECONDS)

    def _stop_waiting(self, number: int, frame: FrameType | None) -> None:
        """A signal handler, so that `atexit` handlers run on the main thread, as they expect."""
        if not self._overdue:
            return
        report = sys.unraisablehook
        for outer, _ in traceback.walk_stack(frame):
            place = outer.f_globals.get("__name__"), outer.f_code.co_name
            if place == ("multiprocessing.util", "_exit_function"):  # as for a queue that nobody reads
                sys.unraisablehook = lambda failure: failure.exc_type is _Abandoned or report(failure)
                raise _Abandoned
            if place == (__name__, "_stop_waiting"):  # users' handlers take as long as they need
                return
            if place == ("threading", "_shutdown"):
                atexit._run_exitfuncs()
                children.exit_now(self._status)  # a thread that still runs could crash the finalisation

    def _unlock_pools(self) -> None:
        """SIGTERM to the process group kills a `Pool`'s idle worker with a lock that `terminate` waits for."""
        frames = sys._current_frames().values()
        stuck = [frame for frame in frames if frame.f_code.co_name == "_help_stuff_finish"]
        self._pool_stuck_since = min(self._pool_stuck_since, monotonic()) if stuck else math.inf
        if monotonic() - self._pool_stuck_since > _WIND_DOWN_SECONDS:
            self._pool_stuck_since = math.inf
            for frame in stuck:
                with contextlib.suppress(KeyError, AttributeError, ValueError):
                    frame.f_locals["inqueue"]._rlock.release()

    def _warn(self, opening: str, names: list[str]) -> None:
        if new := [name for name in names if name not in self._named]:
            self._named.update(new)
            log.warning(
                "%s %s. Stop threads and processes in a lifespan's teardown.", opening, ", ".join(new)
            )


watchdog = Watchdog()
os.register_at_fork(after_in_child=lambda: Watchdog.__init__(watchdog))


def kill_children() -> None:
    for process in _children():
        with contextlib.suppress(ValueError):
            process.kill()


def _wake_main_thread() -> None:
    """While it waits for a thread or a child, it would sleep through a Ctrl-C that reached another thread."""
    main = threading.main_thread().ident or 0
    top = sys._current_frames().get(main)
    if top is not None and top.f_globals.get("__name__", "").startswith(("threading", "multiprocessing")):
        signal.pthread_kill(main, _INTERRUPT)


def _children() -> list[BaseProcess]:
    """Only multiprocessing's. Python waits for no other, and a program may be meant to outlive the server."""
    module = sys.modules.get("multiprocessing.process")
    try:
        return module.active_children() if module else []
    except AttributeError:  # another thread is importing it, or has just closed a process
        return []


def _threads() -> list[threading.Thread]:
    main = threading.main_thread()
    return [thread for thread in threading.enumerate() if not thread.daemon and thread is not main]


def _names(processes: list[BaseProcess], threads: list[threading.Thread]) -> list[str]:
    names = []
    for process in processes:
        with contextlib.suppress(ValueError):
            names.append(f"the process {process.name!r} (pid {process.pid})")
    tops = sys._current_frames()
    for thread in threads:
        if (top := tops.get(thread.ident or 0)) is None or _is_executors_own(top):
            continue
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(top))
        owner = next((name for name in modules if name.split(".")[0] not in sys.stdlib_module_names), None)
        names.append(f"the thread {thread.name!r}" + (f" (in {owner})" if owner else ""))
    return names


def _is_executors_own(top: FrameType) -> bool:
    """An idle worker or a process pool's manager, which only waits its turn behind the real cause."""
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(top)]
    idle = modules[0] == "concurrent.futures.thread" and top.f_code.co_name == "_worker"
    return idle or "concurrent.futures.process" in modules
