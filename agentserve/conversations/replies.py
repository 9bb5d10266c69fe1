"""Assembles a chat skill's chunks into its reply. The server and the bridges do it alike, so their ids agree."""

from __future__ import annotations

import hashlib
from collections import Counter
from typing import Any

from pydantic_core import from_json

from agentserve.core.messages import Message, Part
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.core.values.blob_links import is_stored, without_urls
from agentserve.core.values.decoder import reader_for
from agentserve.core.values.encoder import to_plain

# A part as JSON has it, with its `type` and `id`. For text and reasoning, `text` is only what is new.
Piece = dict[str, Any]

_GROWING = ("text", "reasoning")


def reply_id(turn: str) -> str:
    """`turn` is the id of its task, or of its request if it has none."""
    return "msg_" + hashlib.blake2b(turn.encode(), digest_size=12).hexdigest()


class Reply:
    def __init__(self, message_id: str) -> None:
        self.id = message_id
        self._parts: dict[tuple[str, str], Piece] = {}  # by type and id, in order
        self._texts: dict[tuple[str, str], list[str]] = {}
        self.last: tuple[str, str] = ("", "")  # the type and id of the latest piece
        self._named: Counter[str] = Counter()
        self._metadata: dict[str, Any] = {}

    def add(self, chunk: bytes) -> Piece:
        """Raises ValueError for a chunk that is neither text nor a part."""
        if text := self.add_text(chunk):
            return {"type": "text", "id": self.last[1], "text": text}
        return self._add(_piece_of(from_json(chunk)))

    def add_text(self, chunk: bytes) -> str:
        """Adds and gives a string that goes on with the last part, as most chunks do. Any other gives nothing."""
        if self.last[0] != "text" or not chunk.startswith(b'"'):
            return ""
        text: str = from_json(chunk)
        self._texts[self.last].append(text)
        return text

    def finish(self, result: bytes) -> list[Piece]:
        """What the skill's result adds. Its text does not count if text was streamed, since it repeats that."""
        value = from_json(result)
        if value is None:
            return []
        is_message = isinstance(value, dict) and value.keys() >= {"id", "role", "parts"}
        given = value["parts"] if is_message else value if isinstance(value, list) else [value]
        try:
            pieces = [*map(_piece_of, given)]
            self._metadata = value.get("metadata", {}) if is_message else {}
        except (ValueError, TypeError):
            pieces = [_piece_of(result.decode())]
        streamed = {kind for (kind, _), texts in self._texts.items() if any(texts)}
        return [
            self._add(piece)
            for piece in pieces
            if piece["type"] not in streamed and (piece["type"], piece["id"]) not in self._parts
        ]

    def parts(self) -> list[Piece]:
        """The reply so far, with each part whole."""
        return [
            part | {"text": "".join(self._texts[key])} if key in self._texts else part
            for key, part in self._parts.items()
        ]

    def message(self) -> Message:
        """The reply so far."""
        members = {"id": self.id, "role": "assistant", "parts": self.parts(), "metadata": self._metadata}
        message: Message = reader_for(Message).read(jsontext.dumps(members), "The reply")
        return message

    def _add(self, piece: Piece) -> Piece:
        kind = piece["type"]
        piece["id"] = piece["id"] or self._name(piece)
        key = self.last = kind, piece["id"]
        if kind not in _GROWING:
            self._parts[key] = piece
            return piece
        part = self._parts.setdefault(key, {"type": kind, "id": piece["id"]})
        self._texts.setdefault(key, []).append(piece["text"])
        if "metadata" in piece:
            part["metadata"] = part.get("metadata", {}) | piece["metadata"]
        return piece

    def _name(self, piece: Piece) -> str:
        """A whole part is named by its content, since concurrent steps are replayed in another order."""
        stem = piece["type"]
        if stem not in _GROWING:
            stem = hashlib.blake2b(jsontext.dumps(without_urls(piece)), digest_size=4).hexdigest()
        elif self.last[0] == stem:
            return self.last[1]
        self._named[stem] += 1
        return f"{self.id}-{stem}{self._named[stem]}"


def chunk_of(piece: Piece) -> bytes:
    """As callers get it: text is a bare string."""
    return jsontext.dumps(piece["text"] if piece["type"] == "text" else piece)


def _piece_of(value: Any) -> Piece:
    if isinstance(value, str):
        return {"type": "text", "id": "", "text": value}
    if is_stored(value):
        value = {"type": "file", "file": value}
    try:
        piece: Piece = to_plain(reader_for(Part).read(jsontext.dumps(value), "It"))
    except Problem as problem:
        raise ValueError(problem.detail) from None
    return piece
