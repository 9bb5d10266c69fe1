"""A broker's URL."""

from __future__ import annotations

from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from agentserve.security.hosts import authority

_PORTS = {"mqtt": 1883, "mqtts": 8883}


@dataclass(frozen=True, slots=True)
class Broker:
    host: str
    port: int
    tls: bool = False
    username: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str) -> Broker:
        """A path is ignored. Raises ValueError, which repeats no part of the URL: it may hold a password."""
        try:
            parts = urlsplit(url)
            port = parts.port
            (parts.hostname or "").encode("idna")
        except ValueError:
            raise ValueError(
                "its host or port cannot be read; percent-encode a password's / ? # [ ]"
            ) from None
        if parts.scheme not in _PORTS or not parts.hostname or port == 0:
            raise ValueError("a broker's URL looks like mqtt://host:1883 or mqtts://user:password@host:8883")
        if "@" in parts.path or parts.query or parts.fragment:
            raise ValueError("it takes no query or fragment; percent-encode a password's / ? # [ ]")
        return cls(
            parts.hostname,
            port or _PORTS[parts.scheme],
            parts.scheme == "mqtts",
            parts.username and unquote(parts.username),
            parts.password and unquote(parts.password),
        )

    @property
    def url(self) -> str:
        """Without credentials, so it may be published and logged."""
        return f"{'mqtts' if self.tls else 'mqtt'}://{authority(self.host, self.port)}"
