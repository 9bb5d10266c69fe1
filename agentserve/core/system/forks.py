"""Keeps the server's descriptors out of forked children, such as a process pool's workers.

A child's copy would hold a port, a connection or a lock after the server had closed it, or had died.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

from agentserve.core.system import open_files

# Asked in the child, so that the server keeps no account of its connections. It must take no lock.
Finder = Callable[[], Iterable[int]]

_finders: dict[object, Finder] = {}


def withhold(find: Finder) -> None:
    """From now on, no forked child keeps the descriptors that `find` returns."""
    _finders[find] = find


@contextlib.contextmanager
def withheld(find: Finder) -> Iterator[None]:
    """As `withhold`, while the block runs."""
    _finders[key := object()] = find
    try:
        yield
    finally:
        del _finders[key]


@functools.cache
def descriptors() -> list[tuple[int, os.stat_result]]:
    """For finders: those that are open, beyond the standard three. They are listed once for each fork."""
    numbers: Iterable[int]
    try:
        numbers = map(int, os.listdir("/dev/fd"))
    except OSError:  # none is free to list them with
        numbers = range(min(open_files.limit(), 2**20))
    found = []
    for number in numbers:
        if number > 2:
            with contextlib.suppress(OSError):
                found.append((number, os.fstat(number)))
    return found


def copies_of(*files: os.stat_result) -> Finder:
    """Finds every descriptor for these files, pipes or sockets, and none that has only taken over a number."""
    wanted = {(file.st_dev, file.st_ino) for file in files}
    return lambda: [number for number, file in descriptors() if (file.st_dev, file.st_ino) in wanted]


def will_exec(forking: FrameType | None) -> bool:
    """Whether the frame that forked starts another program, which closes our descriptors by itself."""
    return forking is not None and forking.f_globals.get("__name__") in ("subprocess", "asyncio.subprocess")


def _release_in_child() -> None:
    if not _finders or will_exec(sys._getframe().f_back):
        return
    descriptors.cache_clear()
    found: set[int] = set()
    for find in _finders.values():
        with contextlib.suppress(Exception):  # another thread was halfway through closing what it looks at
            found.update(find())
    # Each number stays taken, or an inherited object that is freed would close a file of the child's own.
    nothing = None
    for number in found - {-1}:
        with contextlib.suppress(OSError):
            if nothing is None:
                os.close(number)  # first, in case none is free
                nothing = os.open(os.devnull, os.O_RDWR)
            if nothing != number:
                os.dup2(nothing, number, inheritable=False)
    if nothing is not None and nothing not in found:
        os.close(nothing)


os.register_at_fork(after_in_child=_release_in_child)
