"""Checks an AX document's issuer and signature. It does no I/O but through the `fetch` that it is given."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from joserfc.util import urlsafe_b64decode

from agentserve.core.problems import Problem, quoted
from agentserve.core.values import jsontext
from agentserve.descriptors.reading.profiles import member
from agentserve.security.signing.errors import SignatureError
from agentserve.security.signing.key_search import Fetch, KeySearch
from agentserve.security.signing.pins import Pins
from agentserve.security.signing.verifier import Verification, verify_detached

_COMPACT_JWS = re.compile(r"[\w-]+\.[\w-]*\.[\w-]*", re.ASCII)


class AxIssuerError(SignatureError):
    """The document names an issuer, or keys, that the place it came from cannot speak for."""

    def __init__(self, name: str, detail: str) -> None:
        super().__init__("untrusted-key", detail)
        self.pointer = f"/security/{name}"


async def verify_exchange(
    document: Mapping[str, Any], source: str, fetch: Fetch, pins: Pins | None = None, required: bool = False
) -> Verification | None:
    """None means that it has no signature that can be checked, and needed none. Raises SignatureError.

    A pinned key stands in for the issuer, so a pinned document may come from a mirror.
    """
    security = member(document, "security", dict)
    keys_url = _keys_url(security, source, check=not pins)
    signature = member(security, "signature", str)
    if not _COMPACT_JWS.fullmatch(signature):
        if required or pins:
            raise SignatureError("unsigned", "The AX document is not signed, and a signature is required.")
        return None
    try:
        key_id = str(jsontext.loads(urlsafe_b64decode(signature.partition(".")[0].encode()))["kid"])
    except (ValueError, KeyError, TypeError, Problem):
        raise SignatureError("malformed", "The AX document's signature names no key (kid).") from None
    # Only the issuer's key set counts, whatever else in the document looks like a descriptor's keys.
    found = await KeySearch({"authentication": {"jwksUri": keys_url}}, fetch, None, pins or Pins()).find(
        key_id
    )
    signed = {
        **document,
        "security": {name: value for name, value in security.items() if name != "signature"},
    }
    only = found.key.as_dict(private=False) | {"kid": key_id}
    checked = await verify_detached(jsontext.dumps(signed), signature, fetch=fetch, pinned_keys=only)
    return Verification(key_id, checked.thumbprint, found.source, found.url)


def _keys_url(security: Mapping[str, Any], source: str, check: bool) -> str:
    issuer = member(security, "issuer", str).rstrip("/") or "/".join(source.split("/")[:3])
    issuer = issuer if "://" in issuer else f"https://{issuer}"
    url: str = member(security, "jwks_uri", str) or f"{issuer}/.well-known/jwks.json"
    if check and not _speaks_for(issuer, source):
        raise AxIssuerError(
            "issuer",
            f"The issuer {quoted(issuer)} is neither the origin that the document came from nor a domain "
            "above it. To accept a copy from elsewhere, pin the issuer's key in trusted_keys (--trusted-keys).",
        )
    if check and _origin(url) != _origin(issuer):
        raise AxIssuerError("jwks_uri", f"The key set {quoted(url)} is not at the issuer, {quoted(issuer)}.")
    return url


def _speaks_for(issuer: str, source: str) -> bool:
    named, actual = _origin(issuer), _origin(source)
    if named is None or actual is None:
        return False
    scheme, host, port = named
    is_domain = "." in host and not host[-1].isdigit()
    return named == actual or (
        (scheme, port) == ("https", 443) and is_domain and actual[1].endswith(f".{host}")
    )


def _origin(url: str) -> tuple[str, str, int] | None:
    try:
        parts = urlsplit(url)
        return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return None
