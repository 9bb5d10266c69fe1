"""Orders the endpoints that a document offers, the safest first."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import urljoin, urlsplit

_WITH_TLS = ("https", "wss", "grpcs", "mqtts", "matrix")
_ON_THIS_MACHINE = ("unix", "local", "stdio", "file")
_PROTOCOLS = {
    "rest": "https",
    "http": "https",
    "websocket": "wss",
    "ws": "wss",
    "grpcs": "grpc",
    "mqtts": "mqtt",
}
_BY_SCHEME = {"https": "https", "http": "https", "wss": "wss", "grpc": "grpc", "mqtt": "mqtt"} | _PROTOCOLS
_PREFERENCE = ("https", "wss", "grpc", "mqtt")
# A proof of holding a key, then a token that expires, then a secret that does not. Others count as 1.
_STRENGTH = {"none": 0, "apikey": 1, "basic": 1, "mtls": 3, "mutualtls": 3} | dict.fromkeys(
    ("oauth2", "oauth", "oidc", "openidconnect", "jwt", "bearer", "awsiam"), 2
)


class Offer(NamedTuple):
    protocol: str  # https, wss, grpc or mqtt, as in a descriptor's `transport`; or another, such as mcp
    url: str
    auth: tuple[str, ...] = ()  # as the document names them

    @property
    def encrypted(self) -> bool:
        return self.url.partition(":")[0].lower() in _WITH_TLS

    @property
    def strength(self) -> int:
        return max(
            (_STRENGTH.get(re.sub(r"[^a-z0-9]", "", name.lower()), 1) for name in self.auth), default=0
        )


def ranked(offers: Iterable[Offer], source: str) -> tuple[tuple[Offer, ...], tuple[Offer, ...]]:
    """The usable offers in order, and those refused because the document itself came with TLS."""
    found = sorted(
        dict.fromkeys(filter(None, (_normalised(offer, source) for offer in offers))),
        key=lambda offer: (
            not offer.encrypted,
            -offer.strength,
            (*_PREFERENCE, offer.protocol).index(offer.protocol),
        ),
    )
    strict = source.lower().startswith("https:")
    kept = tuple(offer for offer in found if offer.encrypted or not strict)
    return kept, tuple(found[len(kept) :])


def _normalised(offer: Offer, source: str) -> Offer | None:
    url = re.sub(r"^agent://", "https://", offer.url.strip()).removeprefix("agent+")
    try:
        parts = urlsplit(url := urljoin(source, url) if "://" in source and url else url)
    except ValueError:
        return None
    protocol = offer.protocol.strip().lower()
    if not parts.scheme or not protocol or parts.scheme in _ON_THIS_MACHINE or protocol in _ON_THIS_MACHINE:
        return None
    protocol = _BY_SCHEME.get(parts.scheme, parts.scheme) if protocol == "endpoint" else protocol
    return Offer(_PROTOCOLS.get(protocol, protocol), url, offer.auth)
