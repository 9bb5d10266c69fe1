"""Frames as lines of JSON."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import orjson
from pydantic_core import to_json

from agentserve.core.calls import Call, Event
from agentserve.core.meta import CONVERSATION
from agentserve.core.problems import Problem, too_large
from agentserve.core.values import jsontext

CallId: TypeAlias = str | int | None
# A parsed frame. Its `params` or `data` may be bytes, meaning JSON text that is not parsed yet.
Frame: TypeAlias = dict[str, Any]

# What a frame may add around a value of the largest allowed size, which clients must allow for.
FRAME_OVERHEAD = 64 * 1024

_OPENINGS = {kind: b'"event":"%s"' % kind.encode() for kind in ("result", "chunk")}


class EventWithMeta(Event):
    """A last event whose frame has a `meta`. A class of its own, so that no other event pays for the member."""

    __slots__ = ("meta",)

    def __init__(self, event: Event, meta: Mapping[str, str]) -> None:
        super().__init__(event.kind, event.data, event.problem, event.seq)
        self.meta = meta


def with_reply_meta(event: Event, call: Call) -> Event:
    """Adds what a frame carries of the call's `reply_meta`: its conversation's id, if it has one."""
    named = call.reply_meta.get(CONVERSATION)
    if named is None or (event.problem is not None and "meta" in event.problem.extensions):
        return event
    return EventWithMeta(event, {CONVERSATION: named})


def decode_frame(line: bytes) -> Frame:
    frame = jsontext.loads(line, "The frame")
    if type(frame) is not dict:
        raise Problem.of("malformed", "A frame is a JSON object.")
    return frame


def encode_event(call_id: CallId, event: Event) -> bytes:
    """One line, with its newline."""
    # Every event of every call passes here, and a template takes half as long as orjson with two fragments.
    name = b"%d" % call_id if type(call_id) is int else jsontext.one_line(to_json(call_id))
    if (opening := _OPENINGS.get(event.kind)) is None or type(event) is EventWithMeta:
        return b'{"id":%b,%b\n' % (name, encode_anonymous(event)[1:])
    if event.seq is None:
        return b'{"id":%b,%b,"data":%b}\n' % (name, opening, event.data)
    return b'{"id":%b,%b,"seq":%d,"data":%b}\n' % (name, opening, event.seq, event.data)


def encode_anonymous(event: Event) -> bytes:
    """A frame with no `id` and no newline, for a channel that carries a single call."""
    if event.kind == "chunk":  # as in `encode_event`
        if event.seq is None:
            return b'{"event":"chunk","data":%b}' % event.data
        return b'{"event":"chunk","seq":%d,"data":%b}' % (event.seq, event.data)
    frame: Frame = {"event": event.kind} if event.seq is None else {"event": event.kind, "seq": event.seq}
    if type(event) is EventWithMeta:
        frame["meta"] = event.meta
    if event.kind in ("error", "rejected"):  # the problem's members are the frame's, which no fragment can be
        return b"%b,%b" % (orjson.dumps(frame)[:-1], event.data[1:])
    frame["data"] = orjson.Fragment(event.data)
    return orjson.dumps(frame)


def batched(frames: Sequence[bytes], limit: int, size: Callable[[bytes], int] = len) -> list[bytes]:
    """The frames in order, joined into as few messages as keep within `limit`. A larger one goes alone."""
    if frames and sum(map(size, frames)) <= limit:
        return [b"".join(frames)]
    groups: list[list[bytes]] = []
    room = 0
    for frame in frames:
        if size(frame) > room or not groups:
            groups.append([])
            room = limit
        groups[-1].append(frame)
        room -= size(frame)
    return [b"".join(group) for group in groups]


class LineSplitter:
    """Cuts a byte stream into lines, never holding more than `limit` bytes of one.

    A line that is too long comes out as a Problem as soon as that is known; the rest of it is skipped.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial = bytearray()
        self._skipping = False

    @property
    def pending(self) -> int:
        """The size so far of the line that has not ended."""
        return len(self._partial)

    def feed(self, data: bytes) -> Iterator[bytes | Problem]:
        *lines, rest = data.split(b"\n")
        for line in lines:
            if self._skipping:
                self._skipping = False
                continue
            if self._partial:
                line = b"".join((self._partial, line))
                self._partial = bytearray()
            if len(line) - line.endswith(b"\r") > self._limit:
                yield too_large("The frame", self._limit)
            elif line[:1] == b"{" or line.removeprefix(codecs.BOM_UTF8).strip():
                yield line
        if rest and not self._skipping:
            self._partial += rest
            if len(self._partial) - rest.endswith(b"\r") > self._limit:
                self._partial = bytearray()
                self._skipping = True
                yield too_large("The frame", self._limit)

    def finish(self) -> Iterator[bytes | Problem]:
        """The last line, whose newline is optional."""
        return self.feed(b"\n")
