"""Frames as lines of JSON, from the caller's side."""

from __future__ import annotations

import orjson

from agentserve.client.connectors.multiplexer import Multiplexer
from agentserve.client.connectors.sessions import FrameChannel
from agentserve.client.messages import Update, bad_reply
from agentserve.core.frames.encoding import Frame, LineSplitter, decode_frame
from agentserve.core.problems import Problem, too_large
from agentserve.core.values import jsontext


def encode_frame(frame: Frame) -> bytes:
    """`params` and `data` may already be JSON text."""
    name = "params" if "params" in frame else "data"
    text = frame.get(name)
    if type(text) is not bytes:
        return jsontext.dumps(frame)
    members = {**frame, name: orjson.Fragment(text)}
    if "meta" in frame:  # the only other member with free text, so `one_line` need not search the whole frame
        members["meta"] = jsontext.fragment(frame["meta"])
    return orjson.dumps(members)


def read_frame(line: bytes | Problem, limit: int) -> Frame:
    """Takes what a LineSplitter gives."""
    if isinstance(line, Problem):
        raise too_large("The reply", limit)
    try:
        return decode_frame(line)
    except Problem as problem:
        raise bad_reply(f"The agent's reply cannot be read. {problem.detail}") from None


class LineLink(FrameChannel[bytes]):
    def __init__(self, max_frame: int) -> None:
        self._max_frame = max_frame
        self._splitter = LineSplitter(max_frame)

    def encode(self, frame: Frame) -> tuple[bytes, int]:
        line = encode_frame(frame)
        return line + b"\n", len(line)

    async def _deliver(self, data: bytes, calls: Multiplexer) -> None:
        for line in self._splitter.feed(data):
            frame = read_frame(line, self._max_frame)
            await calls.receive(frame.get("id"), Update.from_frame(frame))
