"""The room events of the binding. Frames travel as text, since an event cannot hold every JSON number."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple

from agentserve.core.frames.encoding import batched
from agentserve.core.problems import Problem

REQUEST = "agentserve.request"  # {"to", "session", "frames"}
REPLY = "agentserve.reply"  # the same, and "instance"
CLAIM = "agentserve.claim"  # {"instance", "leaving"}
MESSAGE = "m.room.message"  # what people send; ours also have "instance"

# An event may have 65,536 bytes, of which the homeserver's own members and signatures take some.
MOST_FRAME_BYTES = 60_000
_LONGEST_SESSION = 128
_LONGEST_EVENT_ID = 255
_LONGEST_BODY = MOST_FRAME_BYTES // 6  # characters, each of which JSON may write as six bytes
_FILES = ("m.image", "m.audio", "m.video", "m.file")
# Older clients begin a reply by quoting the message that it is to.
_QUOTE = re.compile(r"\A> [<*].*\n(?:>.*\n)*\n")


class ChatMessage(NamedTuple):
    """What a person has said in a room."""

    id: str
    sender: str
    text: str | None  # None for a file
    thread: str | None  # the id of its thread's first event
    sent: float  # on the `time.monotonic` clock

    @property
    def age(self) -> float:
        return monotonic() - self.sent

    def reply(self, content: Mapping[str, Any]) -> dict[str, Any]:
        """In the same thread. An empty `m.mentions` keeps an agent's "@room" from notifying anyone."""
        relation: dict[str, Any] = {"m.in_reply_to": {"event_id": self.id}}
        if self.thread is not None:
            relation |= {"rel_type": "m.thread", "event_id": self.thread, "is_falling_back": False}
        return {**content, "m.relates_to": relation, "m.mentions": {}}


class RoomEvent(NamedTuple):
    room: str
    type: str
    sender: str
    content: Mapping[str, Any]
    age: float  # seconds since it was sent
    id: str

    def message_for(self, user: str) -> ChatMessage | None:
        """None for an edit, for a notice, which bots send, and for a message that mentions only others."""
        kind, body = self.content.get("msgtype"), self.content.get("body")
        relation = _object(self.content.get("m.relates_to"))
        mentioned = _object(self.content.get("m.mentions")).get("user_ids")
        if (
            kind not in ("m.text", *_FILES)
            or type(body) is not str
            or relation.get("rel_type") == "m.replace"
        ):
            return None
        if isinstance(mentioned, list) and mentioned and user not in mentioned:
            return None
        thread = relation.get("event_id") if relation.get("rel_type") == "m.thread" else None
        if thread is not None and (type(thread) is not str or len(thread) > _LONGEST_EVENT_ID):
            return None
        text = _QUOTE.sub("", body) if "m.in_reply_to" in relation else body
        return ChatMessage(
            self.id, self.sender, None if kind in _FILES else text, thread, monotonic() - self.age
        )

    def frames_for(self, user: str) -> tuple[str, bytes] | None:
        """The session and the lines of a request or a reply that is addressed to the user."""
        session, frames = self.content.get("session", ""), self.content.get("frames")
        if self.content.get("to") != user or type(frames) is not str:
            return None
        if type(session) is not str or len(session) > _LONGEST_SESSION:
            return None
        return session, frames.encode(errors="surrogatepass") + b"\n"


def notices(text: str) -> list[dict[str, Any]]:
    """The text as the contents of as many messages as it takes."""
    starts = range(0, len(text), _LONGEST_BODY)
    return [{"msgtype": "m.notice", "body": text[start : start + _LONGEST_BODY]} for start in starts]


def attachment(url: str, media_type: str, name: str, size: int) -> dict[str, Any]:
    kind = f"m.{media_type.partition('/')[0].lower()}"
    info = {"mimetype": media_type, "size": size}
    return {"msgtype": kind if kind in _FILES else "m.file", "body": name, "url": url, "info": info}


def _object(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def size_in_event(line: bytes) -> int:
    """Of a line of compact JSON with its newline, once it is escaped within a string."""
    return len(line) + line.count(b'"') + line.count(b"\\") + 1


def too_large_for_an_event(what: str) -> Problem:
    detail = f"{what} is larger than the {MOST_FRAME_BYTES} bytes that fit a Matrix event."
    return Problem.of("too-large", detail + " Use another transport, or a stream of smaller items.")


def packed(lines: Sequence[bytes]) -> list[str]:
    """The lines, in order, as the `frames` of as few events as will hold them."""
    return [batch.decode() for batch in batched(lines, MOST_FRAME_BYTES, size_in_event)]
