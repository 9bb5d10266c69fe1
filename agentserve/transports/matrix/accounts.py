"""A Matrix account, as a server or a caller logs in with it."""

from __future__ import annotations

from dataclasses import dataclass, field
from urllib.parse import urlsplit

from agentserve.security.hosts import is_loopback
from agentserve.transports.matrix.addresses import room_name


@dataclass(frozen=True, slots=True)
class MatrixAccount:
    """`room` is where to call; by default it is any that the account shares with the agent.

    Whatever a call carries stays in the room's history, so a caller's token or API key is sent only with
    `share_credentials`. Raises ValueError.
    """

    homeserver: str
    token: str = field(repr=False)
    room: str | None = None
    share_credentials: bool = False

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
