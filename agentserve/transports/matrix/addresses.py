"""Matrix accounts, users and rooms, and the URL that a descriptor gives for them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlencode, urlsplit

from agentserve.core.problems import quoted
from agentserve.security.auth.matrix_senders import user_id
from agentserve.security.hosts import is_loopback

_ROOM = re.compile(r"![!-~]{1,254}|#[^:\s\ud800-\udfff]{1,200}:[A-Za-z0-9.:\[\]-]{1,200}")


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
        name = unquote(parts.path[1:])
        if parts.scheme != "matrix" or ":" in name:
            raise ValueError(f"a Matrix endpoint looks like matrix://example.org/name, not {quoted(url)}")
        rooms = parse_qs(parts.query, max_num_fields=256).get("room", ())
        return cls(user_id(f"@{name}:{parts.netloc}"), tuple(map(room_name, rooms)))

    @property
    def url(self) -> str:
        name, _, server = self.user[1:].partition(":")
        query = urlencode([("room", room) for room in self.rooms])
        return f"matrix://{server}/{quote(name, safe='')}{query and '?' + query}"


@dataclass(frozen=True, slots=True)
class MatrixAccount:
    """The account by which a client calls `agent+matrix://`. Raises ValueError for a value that is not valid."""

    homeserver: str
    """The URL of the account's homeserver."""
    token: str = field(repr=False)
    """The account's access token."""
    room: str | None = None
    """Where to call. By default it is any room that the account shares with the agent."""
    share_credentials: bool = False
    """Whether a call carries the caller's token or API key, which then stays in the room's history."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "homeserver", homeserver_url(self.homeserver))
        object.__setattr__(self, "token", access_token(self.token))
        if self.room is not None:
            room_name(self.room)


def homeserver_url(text: str) -> str:
    parts = urlsplit(text.strip())
    if parts.scheme not in ("https", "http") or not parts.hostname or parts.port == 0 or parts.query:
        raise ValueError("a homeserver's URL looks like https://matrix.example.org")
    if "@" in parts.netloc:
        raise ValueError("a homeserver's URL holds no credentials; give an access token")
    if parts.scheme == "http" and not is_loopback(parts.hostname):
        raise ValueError("a homeserver beyond this machine needs https, or the token could be read")
    return parts.geturl().rstrip("/")


def access_token(text: str) -> str:
    token = text.removeprefix("\ufeff").strip()  # as read from a file
    if not (token and token.isascii() and token.isprintable()):
        raise ValueError("an access token is one line of ASCII")
    return token
