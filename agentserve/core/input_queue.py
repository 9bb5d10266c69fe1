"""The items that a caller has sent and its skill has not read yet."""

from __future__ import annotations

import os
import struct
import tempfile
from collections import deque
from typing import IO

from agentserve.core.problems import Problem

_LENGTH = struct.Struct("Q")
# For all the calls of one worker together.
_MOST_ON_DISK = 1024**3


class DiskAllowance:
    def __init__(self) -> None:
        self.left = _MOST_ON_DISK


class InputQueue:
    """First in, first out. What is put while memory is `full` goes to a temporary file that has no name."""

    def __init__(self, most_items: int, most_bytes: int, disk: DiskAllowance) -> None:
        self._most_items = most_items
        self._most_bytes = most_bytes
        self._disk = disk
        self._items: deque[bytes] = deque()
        self._bytes = 0
        self._file: IO[bytes] | None = None
        self._read_to = self._written_to = 0

    def __bool__(self) -> bool:
        return bool(self._items) or self._file is not None

    @property
    def full(self) -> bool:
        return (
            self._file is not None or len(self._items) >= self._most_items or self._bytes >= self._most_bytes
        )

    def put(self, item: bytes) -> None:
        """Raises `too-large` if the item can be kept nowhere."""
        if self.full:
            self._write(item)
        else:
            self._items.append(item)
            self._bytes += len(item)

    def take(self) -> bytes:
        if self._items:
            self._bytes -= len(self._items[0])
            return self._items.popleft()
        assert self._file is not None
        self._file.seek(self._read_to)
        item = self._file.read(_LENGTH.unpack(self._file.read(_LENGTH.size))[0])
        self._read_to = self._file.tell()
        if self._read_to == self._written_to:
            self._close_file()
        return item

    def clear(self) -> None:
        self._items.clear()
        self._bytes = 0
        self._close_file()

    def _write(self, item: bytes) -> None:
        record = _LENGTH.pack(len(item)) + item
        try:
            if len(record) <= self._disk.left:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 - `clear` closes it
                if os.pwrite(self._file.fileno(), record, self._written_to) == len(record):
                    self._written_to += len(record)
                    self._disk.left -= len(record)
                    return
            reason = "its allowance on disk is used up"
        except OSError as error:
            reason = f"its temporary folder failed: {error.strerror}"
        self.clear()  # nothing after a gap may be read
        raise Problem.of(
            "too-large", f"The server cannot hold more unread input ({reason}). Use a smaller meta.window."
        )

    def _close_file(self) -> None:
        if self._file is not None:
            self._file.close()
        self._disk.left += self._written_to
        self._file, self._read_to, self._written_to = None, 0, 0
