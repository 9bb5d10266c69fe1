"""Finds the key that a signature names (draft-narvaneni-agent-uri-03, section 10.3)."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from agentserve.core.problems import quoted
from agentserve.security.auth.issuers import metadata_urls
from agentserve.security.signing.errors import SignatureError
from agentserve.security.signing.public_keys import Pins, PublicKey, in_did_document, in_key_set

# `await fetch(url, fresh)` gives the JSON at a URL, or raises. The URLs are a stranger's, so the function
# must guard where it connects. `fresh` asks it to pass by its cache.
Fetch: TypeAlias = Callable[[str, bool], Awaitable[Any]]
Source: TypeAlias = Literal["pinned", "authorization-server", "descriptor", "did"]


class FoundKey(NamedTuple):
    key: PublicKey
    source: Source
    url: str | None = None


class KeySearch:
    """Serves one verification, and fetches no URL more than twice for it."""

    def __init__(
        self, descriptor: Any, fetch: Fetch, did_document: Mapping[str, Any] | None, pins: Pins
    ) -> None:
        stated = descriptor.get("authentication") if isinstance(descriptor, Mapping) else None
        self._stated: Mapping[str, Any] = stated if isinstance(stated, Mapping) else {}
        self._fetch = fetch
        self._did_document = did_document
        self._pins = pins
        self._fetched: dict[tuple[str, bool], Any] = {}
        self._failures: dict[str, str] = {}

    async def find(self, key_id: str) -> FoundKey:
        for key in self._pins.keys:
            if key_id in (key.kid, key.thumbprint()):
                return FoundKey(key, "pinned")
        # A cached key set may be older than a rotation.
        found = await self._published(key_id, fresh=False) or await self._published(key_id, fresh=True)
        if found is None:
            failures = "".join(f" {quoted(url)}: {why}" for url, why in self._failures.items())
            raise SignatureError(
                "unknown-key",
                f"The signature names the key {quoted(key_id)}, which none of the authorization server, "
                f"the descriptor's key set and a DID document offers.{failures}",
            )
        if not self._pins:
            return found
        if found.key.thumbprint() not in self._pins.thumbprints:
            raise SignatureError(
                "untrusted-key", f"The signing key {found.key.thumbprint()} is not one of the pinned keys."
            )
        return found._replace(source="pinned")

    async def _published(self, key_id: str, fresh: bool) -> FoundKey | None:
        url = await self._issuer_keys_url()
        if key := in_key_set(await self._json(url, fresh), key_id):
            return FoundKey(key, "authorization-server", url)
        url = self._stated.get("jwksUri")
        if key := in_key_set(await self._json(url, fresh), key_id):
            return FoundKey(key, "descriptor", url)
        if key := in_key_set(self._stated.get("jwks"), key_id):
            return FoundKey(key, "descriptor")
        if self._did_document and (key := in_did_document(self._did_document, key_id)):
            return FoundKey(key, "did")
        return None

    async def _issuer_keys_url(self) -> Any:
        issuer = self._stated.get("authorizationServer")
        if not isinstance(issuer, str):
            return None
        issuer = issuer.rstrip("/")
        try:
            places = metadata_urls(issuer)
        except ValueError:
            return None
        for url in places:
            metadata = await self._json(url, fresh=False)
            # RFC 8414, section 3.3: metadata about another issuer must not be used.
            if isinstance(metadata, Mapping) and str(metadata.get("issuer")).rstrip("/") == issuer:
                return metadata.get("jwks_uri")
        return None

    async def _json(self, url: Any, fresh: bool) -> Any:
        if not isinstance(url, str):
            return None
        if (url, fresh) not in self._fetched:
            try:
                self._fetched[url, fresh] = await self._fetch(url, fresh)
            except Exception as error:  # a later source may still have the key
                self._fetched[url, fresh] = None
                self._failures[url] = str(error)[:300] or type(error).__name__
        return self._fetched[url, fresh]
