"""Matrix users and rooms, and the URL that a descriptor gives for them."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlencode, urlsplit

from agentserve.core.problems import quoted
from agentserve.security.auth.matrix_senders import user_id

_ROOM = re.compile(r"![!-~]{1,254}|#[^:\s]{1,200}:[A-Za-z0-9.:\[\]-]{1,200}")


def room_name(text: str) -> str:
    if not _ROOM.fullmatch(text):
        raise ValueError(f"a Matrix room looks like !id or #alias:example.org, not {quoted(text)}")
    return text


class MatrixAddress(NamedTuple):
    """The user that answers, and the rooms in which it does, where they are known."""

    user: str
    rooms: tuple[str, ...] = ()

    @classmethod
    def parse(cls, url: str) -> MatrixAddress:
        """Raises ValueError."""
        parts = urlsplit(url)
        if parts.scheme != "matrix":
            raise ValueError(f"a Matrix endpoint looks like matrix://example.org/name, not {quoted(url)}")
        rooms = parse_qs(parts.query, max_num_fields=256).get("room", ())
        return cls(user_id(f"@{unquote(parts.path[1:])}:{parts.netloc}"), tuple(map(room_name, rooms)))

    @property
    def url(self) -> str:
        name, _, server = self.user[1:].partition(":")
        query = urlencode([("room", room) for room in self.rooms])
        return f"matrix://{server}/{quote(name, safe='')}{query and '?' + query}"
