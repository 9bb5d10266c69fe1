"""Where a Redis store is. Only `str(location)` may be shown, as the URL can hold a password."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlencode, urlsplit

from redis.asyncio import ConnectionPool

from agentserve.core.problems import SetupError

_NOT_A_URL = (
    "--store should look like redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS. "
    "Percent-encode any of / ? # @ [ ] in the password."
)


@dataclass(frozen=True)
class Location:
    shown: str
    check_durability: bool
    _base: str = field(repr=False)
    _options: dict[str, str] = field(repr=False)

    def __str__(self) -> str:
        return self.shown

    def url(self, **defaults: object) -> str:
        """For redis-py. Options that the operator wrote win over `defaults`."""
        return f"{self._base}?{urlencode(defaults | self._options)}"

    @classmethod
    def parse(cls, url: str) -> Location:
        # A password with a stray delimiter spills into the other parts, so no message repeats any part.
        try:
            parts = urlsplit(url.strip())
            usable = parts.hostname and parts.port != 0 and re.fullmatch(r"/?\d*", parts.path)
        except ValueError:
            raise SetupError(_NOT_A_URL) from None
        options = dict(parse_qsl(parts.query, keep_blank_values=True))
        if not usable or parts.fragment or any("@" in name for name in options):
            raise SetupError(_NOT_A_URL)
        options.pop("decode_responses", None)  # a URL shared with another program may have it; we read bytes
        durability = options.pop("durability", None)
        if durability not in (None, "unchecked"):
            raise SetupError("In --store, the only value of the option `durability` is `unchecked`.")
        location = cls(
            f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}",
            durability is None,
            f"{parts.scheme}://{parts.netloc}{parts.path}",
            options,
        )
        try:
            ConnectionPool.from_url(location.url()).make_connection()  # type: ignore[no-untyped-call]
        except Exception:
            raise SetupError("--store has an option after its `?` that redis-py does not accept.") from None
        return location
