"""The process's limit on file descriptors: telling that it was reached, and keeping a few in reserve.

The limit is left as it is. Raised, it would pass to a skill's subprocesses, and `select` fails past 1,023.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import math
import os
import resource
import threading
from collections.abc import Iterator
from time import monotonic
from typing import Any

from agentserve.core.problems import Problem, unavailable

log = logging.getLogger("agentserve")

_NUMBERS = (errno.EMFILE, errno.ENFILE)
_QUIET_SECONDS = 60.0  # without a refusal, after which a shortage counts as a new one
_BRIEF = 2  # enough for an import, or the reading of a file
_last_reported = -math.inf


def limit() -> int:
    """As it is now, since `prlimit` can change it."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 2**31 - 1 if soft == resource.RLIM_INFINITY else soft


def connection_limit() -> int:
    """Descriptors from this number up are not for callers' connections, but for skills, the store and logs."""
    most = limit()
    return most - min(most // 8, 64)


def room_for_connections() -> int:
    """How many more connections there could be, if nothing else were opened or closed."""
    try:
        return max(1, connection_limit() - len(os.listdir("/dev/fd")))
    except OSError:
        return connection_limit()


def ran_out(error: BaseException) -> bool:
    """Whether the error, or one that led to it, is for want of a descriptor."""
    pending, seen = [error], set()
    while pending:
        if id(one := pending.pop()) in seen:
            continue
        seen.add(id(one))
        if isinstance(one, OSError) and one.errno in _NUMBERS:
            return True
        if _hides_its_cause(one) and _none_left():
            return True
        pending += filter(None, [one.__cause__ or one.__context__])
        pending += one.exceptions if isinstance(one, BaseExceptionGroup) else ()
    return False


def report(where: str) -> None:
    """Log a shortage, once for as long as it lasts. `where` is what could not be done."""
    global _last_reported
    previous, _last_reported = _last_reported, monotonic()
    if _last_reported - previous > _QUIET_SECONDS:
        log.error(
            "The process is out of file descriptors (%s), so callers get 503 until some are free. Raise its "
            "limit of %d with `ulimit -n` or systemd's LimitNOFILE, or find what leaves files open.",
            where,
            limit(),
        )


def shortage(where: str, **members: Any) -> Problem:
    """The 503 for it, which is also reported."""
    report(where)
    return unavailable("The server is out of file descriptors (ulimit -n).", **members)


class Reserve:
    """Descriptors that are held only so that they can be closed when one is needed and none is left."""

    def __init__(self) -> None:
        self._held: list[int] = []
        self._wanted = 0  # what is kept, less what is lent
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def kept(self, count: int) -> Iterator[None]:
        """Hold that many more while the block runs, beside those that anyone may borrow."""
        self._grow(count + _BRIEF)
        try:
            yield
        finally:
            self._shrink(count + _BRIEF)

    @contextlib.contextmanager
    def lent(self, count: int = _BRIEF) -> Iterator[None]:
        """For work that closes what it opens, such as an import or the reading of a file."""
        self._shrink(count)
        try:
            yield
        finally:
            self._grow(count)

    def _shrink(self, count: int) -> None:
        with self._lock:
            self._wanted -= count
            for _ in range(min(count, len(self._held))):
                os.close(self._held.pop())

    def _grow(self, count: int) -> None:
        # If another thread was quicker to open one, the next call makes up for it.
        with self._lock, contextlib.suppress(OSError):
            self._wanted += count
            while len(self._held) < self._wanted:
                self._held.append(os.open(os.devnull, os.O_RDONLY))


reserve = Reserve()


def _hides_its_cause(error: BaseException) -> bool:
    """Looking up a name, loading an extension and opening a database all fail without the errno."""
    return (
        type(error).__name__ == "gaierror"  # the core imports no network library
        or type(error) is ImportError
        or getattr(error, "sqlite_errorname", None) == "SQLITE_CANTOPEN"
    )


def _none_left() -> bool:
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno in _NUMBERS
    return False
