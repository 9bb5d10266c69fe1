"""A `sys.stderr` that a reader who has stopped cannot block.

The descriptor is shared with other processes, so it cannot be made non-blocking. A thread writes to it.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import io
import os
import select
import stat
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

BACKLOG_BYTES = 4 * 1024 * 1024
_LINE_OVERHEAD = 48  # what Python spends on holding one
# A caller waits for its line, so that a crash does not lose it. Once stderr is behind, that is rationed.
_WAIT_SECONDS = 0.2
_WAIT_EVERY_SECONDS = 10.0
# An exit waits for a slow reader, but not for one who has stopped.
_STALLED_SECONDS = 2.0
_DRAIN_SECONDS = 10.0


class QueuedWriter(io.BufferedIOBase):
    """Writes in order. What finds the backlog full, or cannot be written, is dropped whole and counted."""

    name, mode = "<stderr>", "wb"

    def __init__(self, descriptor: int) -> None:
        self.dropped = memoryview(bytearray(8)).cast("d")  # one number, which the metrics may keep instead
        self.notice: Callable[[str], str] = str  # makes a log line of a sentence
        self._descriptor = descriptor
        mode = os.fstat(descriptor).st_mode
        self._is_file = stat.S_ISREG(mode)  # which waits for no reader
        self._is_pipe = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
        self._no_wait = getattr(os, "RWF_NOWAIT", 0) if self._is_pipe else 0
        self._begin(forked=False)
        os.register_at_fork(after_in_child=lambda: self._begin(forked=True))

    def _begin(self, forked: bool) -> None:
        """A child has no thread, and its parent writes the lines that were waiting."""
        self._forked = forked
        self._changed = threading.Condition()  # reentrant, since a signal handler or a finaliser may log
        self._backlog: deque[bytes] = deque()  # with those that are being written
        self._size = self._unreported = 0
        self._running = self._full = self._behind = self._mid_line = False
        self._progressed = monotonic()
        self._wait_until = self._progressed - _WAIT_EVERY_SECONDS

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, buffer: Any) -> int:
        data = bytes(memoryview(buffer))
        if not data:
            return 0
        if sys.is_finalizing():  # no other thread runs again, and one may hold the lock
            if not self._backlog and self._has_room(0):
                self._send(data)
            return len(data)
        with self._changed:
            if self._is_file:
                self._send(data)
            elif self._full or self._size >= BACKLOG_BYTES:
                self._full = True
                self._drop(data)
            elif rest := data[self._write_at_once(data) :]:
                self._behind = self._behind or not self._has_room(0)
                self._queue(rest)
                self._wait()
        return len(data)

    def drain(self, seconds: float = _DRAIN_SECONDS) -> None:
        """Wait for the backlog to be written, while stderr takes any of it."""
        end = monotonic() + seconds
        with self._changed:
            while self._backlog and (left := min(end, self._progressed + _STALLED_SECONDS) - monotonic()) > 0:
                self._changed.wait(left)

    def _write_at_once(self, data: bytes) -> int:
        """Linux can be told not to wait in one write to a socket or an unnamed pipe, which spares the thread."""
        if not self._no_wait or self._backlog or self._unreported or len(data) > select.PIPE_BUF:
            return 0
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                return os.pwritev(self._descriptor, [data], -1, self._no_wait)
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
        except BlockingIOError:
            return 0
        except OSError:
            self._no_wait = 0
            return 0

    def _queue(self, data: bytes) -> None:
        if not self._backlog:
            self._progressed = monotonic()
        self._backlog.append(data)
        self._size += len(data) + _LINE_OVERHEAD
        self._changed.notify_all()
        if not self._running:
            self._running = True
            try:
                threading.Thread(target=self._work, name="agentserve-stderr", daemon=True).start()
            except RuntimeError:  # the next line tries again
                self._running = False

    def _wait(self) -> None:
        if self._forked:  # it has no loop to keep going, and ends without `atexit`
            return self.drain()
        now = monotonic()
        if self._behind and self._wait_until + _WAIT_EVERY_SECONDS <= now < self._progressed + _WAIT_SECONDS:
            self._wait_until = now + _WAIT_SECONDS
        seconds = self._wait_until - now if self._behind else _WAIT_SECONDS
        if seconds > 0 and not self._changed.wait_for(lambda: not self._backlog, seconds):
            self._behind = True

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                # One write for many lines, since each has to win the GIL back. A pipe takes this much whole.
                count, size = 1, len(self._backlog[0])
                while (
                    count < len(self._backlog)
                    and (size := size + len(self._backlog[count])) <= select.PIPE_BUF
                ):
                    count += 1
                data = b"".join([self._backlog[index] for index in range(count)])
            with self._excluding_workers():
                self._send(data)
            with self._changed:
                for _ in range(count):
                    self._size -= len(self._backlog.popleft()) + _LINE_OVERHEAD
                if self._full and self._size <= BACKLOG_BYTES // 2:
                    self._full = False
                    ended = not self._backlog or self._backlog[-1].endswith(b"\n")
                    self._queue(self._report(ended))
                if not self._backlog:
                    self._behind = False
                    self._changed.notify_all()

    @contextlib.contextmanager
    def _excluding_workers(self) -> Iterator[None]:
        """A pipe that is nearly full takes a long line in pieces, and another worker's could come between."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # not every system locks pipes
                if self._is_pipe:
                    fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
                    stack.enter_context(contextlib.suppress(OSError))
                    stack.callback(fcntl.lockf, self._descriptor, fcntl.LOCK_UN)
            yield

    def _send(self, data: bytes) -> None:
        if (owed := self._unreported) and not self._full:  # after an error, such as a full disk
            with self._changed:
                report = self._report(not self._mid_line)
            if self._write_all(report):
                self._unreported += owed
                return self._drop(data)
        if rest := self._write_all(data):
            self._drop(rest)

    def _write_all(self, data: bytes) -> bytes:
        """Returns what an error left unwritten."""
        rest = memoryview(data)
        with contextlib.suppress(OSError):
            while rest:
                try:
                    count = os.write(self._descriptor, rest if self._is_file else rest[:65536])
                except BlockingIOError:  # another process has made it non-blocking
                    self._has_room(None)
                    continue
                self._mid_line, rest = rest[count - 1] != ord("\n"), rest[count:]
                self._progressed = monotonic()
        return bytes(rest)

    def _has_room(self, seconds: float | None) -> bool:
        try:
            return bool(select.select([], [self._descriptor], [], seconds)[1])
        except OSError:
            return True  # the write will fail at once

    def _drop(self, data: bytes) -> None:
        lines = data.count(b"\n")
        with self._changed:
            self._unreported += lines
            self.dropped[0] += lines

    def _report(self, line_ended: bool) -> bytes:
        count, self._unreported = self._unreported, 0
        text = self.notice(f"{count} log lines were dropped, because stderr did not take them.")
        return f"{text}\n".encode() if line_ended else f"\n{text}\n".encode()


_installed: tuple[QueuedWriter, io.TextIOWrapper[Any]] | None = (
    None  # a stream that is freed closes its writer
)


def install() -> None:
    """Call it before importing users' code, whose handlers keep the `sys.stderr` that they find."""
    global _installed
    own = sys.stderr
    if _installed or own is not sys.__stderr__ or not isinstance(own, io.TextIOWrapper):
        return
    writer = QueuedWriter(own.fileno())
    stream = io.TextIOWrapper(writer, own.encoding, own.errors, line_buffering=True)
    stream.mode = "w"  # type: ignore[misc]
    _installed, sys.stderr = (writer, stream), stream
    atexit.register(drain)


def writer() -> QueuedWriter | None:
    """None in a program that embeds the server, whose stderr is its own."""
    return _installed[0] if _installed else None


def drain(seconds: float = _DRAIN_SECONDS) -> None:
    """Call it before `os._exit`."""
    if _installed:
        with contextlib.suppress(ValueError):  # users' code has closed or detached it
            _installed[1].flush()
        _installed[0].drain(seconds)
