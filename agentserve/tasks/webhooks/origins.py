"""Which URLs the operator lets callers name."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import urlsplit

from agentserve.core.problems import Problem, SetupError, quoted
from agentserve.security.hosts import authority

_PORTS = {"https": 443, "http": 80}
_LONGEST_URL = 2048
# Only what every URL parser reads alike: no login, backslash, space or non-ASCII text.
_URL = re.compile(
    r"(?i:https?)://(?P<wild>\*\.)?(?:[\w-]+(?:\.[\w-]+)*|\[[0-9A-Fa-f:.]+\])(?::\d{1,5})?(?P<rest>[/?][!-\[\]-~]*)?",
    re.ASCII,
)


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.scheme}://{authority(self.host, self.port)}".removesuffix(f":{_PORTS[self.scheme]}")

    def covers(self, other: Origin) -> bool:
        same_host = other.host.endswith(self.host[1:]) if self.host[0] == "*" else other.host == self.host
        return same_host and (self.scheme, self.port) == (other.scheme, other.port)


def _origin(url: str) -> Origin | None:
    try:
        parts = urlsplit(url)
        if len(url) > _LONGEST_URL or not _URL.fullmatch(url) or parts.port == 0:
            return None
        return Origin(parts.scheme, parts.hostname or "", parts.port or _PORTS[parts.scheme])
    except ValueError:
        return None


class AllowedOrigins:
    """Entries are origins, `https://*.example.com` for its subdomains, or `*` for any."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._any = False
        self._origins: list[Origin] = []
        for entry in entries:
            if entry == "*":
                self._any = True
            elif (origin := _origin(entry)) and not any(c in entry.removesuffix("/")[8:] for c in "/?"):
                self._origins.append(origin)
            else:
                raise SetupError(
                    "--webhook-origins takes origins such as https://hooks.example.com, with no path or login."
                )

    def __bool__(self) -> bool:
        return self._any or bool(self._origins)

    def check(self, url: str) -> Origin:
        """Raises the Problem for the caller. A URL's path may be a secret, so only its origin is repeated."""
        if not self:
            raise Problem.of(
                "forbidden",
                "Webhooks are off here. The operator turns them on by listing origins in --webhook-origins.",
            )
        origin = _origin(url)
        if origin is None or origin.host.startswith("*"):
            raise Problem.of(
                "malformed",
                f"`webhook` is one URL such as https://hooks.example.com/done, of up to {_LONGEST_URL} ASCII "
                "characters, with no login or spaces.",
            )
        if not (self._any or any(allowed.covers(origin) for allowed in self._origins)):
            raise Problem.of(
                "forbidden", f"{quoted(str(origin))} is not among the origins in --webhook-origins."
            )
        return origin
