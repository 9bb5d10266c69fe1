"""Applies the client's policy on signed descriptors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import urlsplit

from agentserve.client.errors import UntrustedDescriptor
from agentserve.client.net.caching import CachedDocument
from agentserve.client.net.fetching import Fetcher, Trail, content_of, joined
from agentserve.core.problems import SetupError
from agentserve.core.values import jsontext
from agentserve.descriptors.reading.exchange_trust import AxIssuerError, verify_exchange
from agentserve.descriptors.reading.recognition import recognise, unwrapped
from agentserve.security.signing.errors import SignatureError
from agentserve.security.signing.key_search import Fetch
from agentserve.security.signing.pins import Pin, Pins
from agentserve.security.signing.verifier import Verification, verify_descriptor, verify_detached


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
