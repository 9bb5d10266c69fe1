"""The room events of the binding. Frames travel as text, since an event cannot hold every JSON number."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agentserve.core.frames.encoding import batched
from agentserve.core.problems import Problem

REQUEST = "agentserve.request"  # {"to", "session", "frames"}
REPLY = "agentserve.reply"  # the same, and "instance"
CLAIM = "agentserve.claim"  # {"instance", "leaving"}

# An event may have 65,536 bytes, of which the homeserver's own members and signatures take some.
MOST_FRAME_BYTES = 60_000
_LONGEST_SESSION = 128


class RoomEvent(NamedTuple):
    room: str
    type: str
    sender: str
    content: Mapping[str, Any]
    age: float  # seconds since it was sent

    def frames_for(self, user: str) -> tuple[str, bytes] | None:
        """The session and the lines of a request or a reply that is addressed to the user."""
        session, frames = self.content.get("session", ""), self.content.get("frames")
        if self.content.get("to") != user or type(frames) is not str:
            return None
        if type(session) is not str or len(session) > _LONGEST_SESSION:
            return None
        return session, frames.encode(errors="surrogatepass") + b"\n"


def size_in_event(line: bytes) -> int:
    """Of a line of compact JSON with its newline, once it is escaped within a string."""
    return len(line) + line.count(b'"') + line.count(b"\\") + 1


def too_large_for_an_event(what: str) -> Problem:
    detail = f"{what} is larger than the {MOST_FRAME_BYTES} bytes that fit a Matrix event."
    return Problem.of("too-large", detail + " Use another transport, or a stream of smaller items.")


def packed(lines: Sequence[bytes]) -> list[str]:
    """The lines, in order, as the `frames` of as few events as will hold them."""
    return [batch.decode() for batch in batched(lines, MOST_FRAME_BYTES, size_in_event)]
