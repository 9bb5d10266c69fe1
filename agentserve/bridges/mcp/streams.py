"""Takes the process's standard input and output out of everyone else's reach."""

from __future__ import annotations

import asyncio
import concurrent.futures
import fcntl
import os
import select
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_READ_SIZE = 256 * 1024


class Streams:
    """From now on, descriptor 1 leads to standard error and descriptor 0 to nothing.

    That holds for `print`, for C libraries and for child processes alike. Make it before importing
    users' code.
    """

    def __init__(self) -> None:
        self._input, self._output = (fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, 3) for number in (0, 1))
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr  # which is not buffered in blocks

    async def read(self) -> bytes:
        """Empty at the end of the input."""
        try:
            return await _on_thread(self._read)
        except OSError:
            return b""

    async def write(self, data: bytes) -> None:
        await _on_thread(lambda: self._write(memoryview(data)))

    def _read(self) -> bytes:
        select.select([self._input], [], [])  # the parent may have made the descriptor non-blocking
        return os.read(self._input, _READ_SIZE)

    def _write(self, rest: memoryview) -> None:
        while rest:
            select.select([], [self._output], [])
            rest = rest[os.write(self._output, rest) :]


async def _on_thread(function: Callable[[], T]) -> T:
    """A daemon thread, since the descriptors may be files, and a blocked one must not delay the exit."""
    outcome = concurrent.futures.Future[T]()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function())
        except OSError as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)
