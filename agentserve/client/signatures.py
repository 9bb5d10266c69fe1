"""Applies the client's policy on signed descriptors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from agentserve.client.caching import Document
from agentserve.client.errors import UntrustedDescriptor
from agentserve.client.fetching import Fetcher, Trail, content_of
from agentserve.core.problems import SetupError
from agentserve.security.signing.errors import SignatureError

if TYPE_CHECKING:
    from agentserve.security.signing.pins import Pin, Pins


class SignaturePolicy:
    """A signature that is there must hold. Pinning keys also requires one."""

    def __init__(self, fetcher: Fetcher, required: bool, trusted_keys: Pin | Iterable[Pin] | None) -> None:
        self._fetcher = fetcher
        self._pins: Pins | tuple[()] = ()
        if trusted_keys:
            from agentserve.security.signing.pins import Pins

            try:
                self._pins = Pins.of(trusted_keys)
            except ValueError as error:
                raise SetupError(f"trusted_keys (--trusted-keys) cannot be used. {error}") from None
        self.required = required or bool(self._pins)

    async def verify(self, document: Document, did_document: Mapping[str, Any] | None, trail: Trail) -> bool:
        """Whether the descriptor is signed. Raises UntrustedDescriptor."""
        if not self.required and {"signature", "signature-input"}.isdisjoint(document.headers):
            return False
        from agentserve.security.signing.verifier import verify_descriptor

        async def fetch(url: str, fresh: bool) -> Any:
            anonymous = Trail(trail.origin, steps=trail.steps)
            return content_of(await self._fetcher.get(url, anonymous, "keys", fresh=fresh), "The document")

        try:
            verified = await verify_descriptor(
                document.status,
                document.headers,
                document.body,
                fetch=fetch,
                did_document=did_document,
                pinned_keys=self._pins,
                require_signed=self.required,
            )
        except SignatureError as error:
            document.fresh_until = 0.0  # the server may mend it, and no one can use this copy
            trail.note("signature", document.url, str(error))
            raise UntrustedDescriptor(
                f"{document.url}: {error}", url=document.url, reason=error.reason
            ) from None
        assert verified is not None
        source = ", ".join(filter(None, [verified.source, verified.key_url]))
        trail.note("signature", document.url, f"valid, by key {verified.thumbprint} ({source})")
        return True
