"""Takes oversized messages out of a WebSocket's incoming bytes, reading only the frame headers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

_FINAL, _CONTROL, _OPCODE = 0x80, 0x08, 0x0F
_LENGTH_BYTES = {126: 2, 127: 8}


class Skipped(NamedTuple):
    partly_passed: bool  # its first fragments were let through, so the parser still expects the rest


class MessageLimit:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._header = b""  # the start of a header that was cut by the end of a read
        self._remaining = 0  # of the current frame
        self._dropping_frame = False
        self._dropping_message = False
        self._size = 0  # of the current message
        self._announced = 0  # the same, but kept until its last frame has ended

    @property
    def pending(self) -> int:
        """How much has passed of a message that has not ended."""
        return max(self._announced - self._remaining, 0) if self._size or self._remaining else 0

    @property
    def length(self) -> int | None:
        """That message's whole size, once its last frame has begun."""
        return None if self._size else self._announced

    @property
    def between_frames(self) -> bool:
        return not self._remaining or self._dropping_frame

    def filter(self, data: bytes) -> Iterator[bytes | Skipped]:
        data, self._header = self._header + data, b""
        position = passed = 0
        while position < len(data):
            if self._remaining:
                step = min(self._remaining, len(data) - position)
                self._remaining -= step
                position += step
                if self._dropping_frame:
                    passed = position
                continue
            header = _read_header(data, position)
            if header is None:
                self._header = data[position:]
                break
            first, length, self._remaining = header
            if not self._size:
                self._announced = 0
            was_dropping = self._dropping_message
            self._dropping_frame = not first & _CONTROL and self._count(first, length)
            if self._dropping_frame:
                if passed < position:
                    yield data[passed:position]
                if not was_dropping:
                    yield Skipped(partly_passed=not first & _OPCODE)
        if passed < position:
            yield data[passed:position]

    def _count(self, first: int, length: int) -> bool:
        """Whether this data frame is dropped."""
        self._size += max(length, 1)  # empty fragments take room too
        drop = self._size > self._limit
        self._announced = 0 if drop else self._size
        self._dropping_message = drop and not first & _FINAL
        if first & _FINAL:
            self._size = 0
        return drop


def _read_header(data: bytes, start: int) -> tuple[int, int, int] | None:
    """The frame's first byte, its payload's length and its whole length; None until all are known."""
    if len(data) - start < 2:
        return None
    length = data[start + 1] & 0x7F
    extra = _LENGTH_BYTES.get(length, 0)
    if len(data) - start < 2 + extra:
        return None
    if extra:
        length = int.from_bytes(data[start + 2 : start + 2 + extra])
    return data[start], length, 2 + extra + (4 if data[start + 1] & 0x80 else 0) + length
