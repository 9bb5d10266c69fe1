"""Applies the client's policy on signed descriptors and AX documents."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import urlsplit

from joserfc.util import urlsafe_b64decode

from agentserve.client.errors import UntrustedDescriptor
from agentserve.client.net.caching import CachedDocument
from agentserve.client.net.fetching import Fetcher, Trail, content_of, joined
from agentserve.core.problems import Problem, SetupError, quoted
from agentserve.core.values import jsontext
from agentserve.descriptors.reading.profiles import member
from agentserve.descriptors.reading.recognition import recognise, unwrapped
from agentserve.security.signing.errors import SignatureError
from agentserve.security.signing.public_keys import Pin, Pins
from agentserve.security.signing.verifier import (
    Fetch,
    KeySearch,
    Verification,
    verify_descriptor,
    verify_detached,
)

_COMPACT_JWS = re.compile(r"[\w-]+\.[\w-]*\.[\w-]*", re.ASCII)


class SignaturePolicy:
    """A signature that is there must hold. Pinning keys also requires one."""

    def __init__(self, fetcher: Fetcher, required: bool, trusted_keys: Pin | Iterable[Pin] | None) -> None:
        self._fetcher = fetcher
        try:
            self._pins = Pins.of(trusted_keys) if trusted_keys else None
        except ValueError as error:
            raise SetupError(f"trusted_keys (--trusted-keys) cannot be used. {error}") from None
        self.required = required or bool(self._pins)

    async def verify(
        self, document: CachedDocument, did_document: Mapping[str, Any] | None, trail: Trail
    ) -> bool:
        """Whether the document is signed. Raises UntrustedDescriptor."""

        async def fetch(url: str, fresh: bool) -> Any:
            anonymous = Trail(trail.origin, steps=trail.steps)
            return content_of(await self._fetcher.get(url, anonymous, "keys", fresh=fresh), "The document")

        try:
            if recognise(document.json) == "ax":
                content = unwrapped(document.json)
                verified = await verify_exchange(
                    content, document.url, fetch, self._pins or None, self.required
                )
            else:
                verified = await self._descriptor(document, did_document, fetch, trail)
        except SignatureError as error:
            for fetched in (document, *trail.documents[-1:]):
                fetched.fresh_until = 0.0  # the server may mend it, and no one can use this copy
            trail.note("signature", document.url, str(error))
            place = {"pointer": error.pointer} if isinstance(error, AxIssuerError) else {}
            raise UntrustedDescriptor(
                f"{document.url}: {error}", url=document.url, reason=error.reason, **place
            ) from None
        if verified is not None:
            source = ", ".join(filter(None, [verified.source, verified.key_url]))
            trail.note("signature", document.url, f"valid, by key {verified.thumbprint} ({source})")
        return verified is not None

    async def _descriptor(
        self, document: CachedDocument, did_document: Mapping[str, Any] | None, fetch: Fetch, trail: Trail
    ) -> Verification | None:
        in_headers = not {"signature", "signature-input"}.isdisjoint(document.headers)
        if not self.required and not in_headers:
            return None
        keys: dict[str, Any] = {"fetch": fetch, "did_document": did_document, "pinned_keys": self._pins or ()}
        if not in_headers and urlsplit(document.url).path.endswith("/agent.json"):
            # A static host sends no signature fields, so an exported descriptor has a file beside it.
            beside = await self._fetcher.get(joined(document.url, "-/agent.jws"), trail, "signature")
            if beside.status == 200:
                return await verify_detached(jsontext.dumps(document.json), beside.json, **keys)
        return await verify_descriptor(
            document.status, document.headers, document.body, require_signed=self.required, **keys
        )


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
