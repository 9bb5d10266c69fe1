"""The payload of a detached JWS: a document in the canonical form of RFC 8785."""

from __future__ import annotations

import hashlib
from typing import Any, NamedTuple

import rfc8785

# The protected header's member that holds `Canonical.integers`.
INTEGERS_HEADER = "x-agentserve-integers"


class Canonical(NamedTuple):
    """RFC 8785 reads every number as a double, so that large integers which differ can share a `payload`.

    `integers` is a digest of their exact digits, or None where there are none.
    """

    payload: bytes
    integers: str | None
    rounded: bool


def canonical(document: Any) -> Canonical:
    """Raises ValueError for a value that RFC 8785 cannot write, such as a number beyond any double."""
    large: list[int] = []

    def as_doubles(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: as_doubles(value[name]) for name in sorted(value)}
        if isinstance(value, list):
            return [as_doubles(member) for member in value]
        if isinstance(value, int) and abs(value) >= 2**53:
            large.append(value)
            return float(value)
        return value

    try:
        payload = rfc8785.dumps(as_doubles(document))
    except OverflowError:
        raise ValueError("it holds an integer beyond the range of a double") from None
    digest = hashlib.sha256(",".join(map(str, large)).encode()).hexdigest() if large else None
    return Canonical(payload, digest, any(float(number) != number for number in large))
