"""The sessions of revisions before 2026-07-28.

An id spells out what `initialize` agreed, so an idle session costs nothing and any worker can serve it.
It needs no signature: every request is authenticated by itself, so a forged id gains nothing.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from time import monotonic
from typing import Any

from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS

from agentserve.bridges.mcp.request import offers
from agentserve.core.problems import Problem

_ID = re.compile(r"([0-9-]{10})\.([ers]{0,3})\.([0-9a-f]{32})\.([0-9a-f]{16})")
_CAPABILITIES = ("elicitation", "roots", "sampling")
_ENDED = "ended"
_MOST_NOTES = 10_000
_NOTE_SECONDS = 24 * 3600


class Sessions:
    def __init__(self) -> None:
        self._notes: dict[str, tuple[str, float]] = {}  # a log level, or that it ended; oldest first

    def begin(self, version: str, capabilities: object, caller: str) -> str:
        offered = "".join(name[0] for name in _CAPABILITIES if offers(capabilities, name))
        nonce = os.urandom(16).hex()
        return f"{version}.{offered}.{nonce}.{_seal(nonce, caller)}"

    def read(self, session: str, caller: str) -> tuple[str, Mapping[str, Any]]:
        """Its revision and the client's capabilities. One begun anonymously goes on after a sign-in."""
        match = _ID.fullmatch(session)
        if (
            match is None
            or match[1] not in HANDSHAKE_PROTOCOL_VERSIONS
            or match[4] not in (_seal(match[3], caller), _seal(match[3], ""))
            or self.note(session) == _ENDED
        ):
            raise Problem.of("not-found", "There is no such session. Begin another with `initialize`.")
        return match[1], {name: {} for name in _CAPABILITIES if name[0] in match[2]}

    def end(self, session: str) -> None:
        self.remember(session, _ENDED)

    def note(self, session: str) -> str | None:
        note, expires = self._notes.get(session, (None, 0.0))
        return note if expires > monotonic() else None

    def remember(self, session: str, note: str) -> None:
        notes, now = self._notes, monotonic()
        notes.pop(session, None)
        while notes and (len(notes) >= _MOST_NOTES or next(iter(notes.values()))[1] <= now):
            del notes[next(iter(notes))]
        notes[session] = (note, now + _NOTE_SECONDS)


def _seal(nonce: str, caller: str) -> str:
    return hashlib.sha256(f"{nonce}{caller}".encode()).hexdigest()[:16]
