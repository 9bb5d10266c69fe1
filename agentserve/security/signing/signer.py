"""Signs any document, as an HTTP response (RFC 9421) or out of band (a detached JWS)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from http_message_signatures import HTTPMessageSigner, MappingKeyResolver, algorithms
from joserfc import jws

from agentserve.core.values import jsontext
from agentserve.security.signing.canonical import INTEGERS_HEADER, canonical
from agentserve.security.signing.keys import KeyRing, ensure_key

# Not ETag or Last-Modified, which caches and compressing proxies rewrite.
_REPRESENTATION = ("content-type", "content-language", "content-encoding")


class Signer:
    def __init__(self, ring: KeyRing) -> None:
        self.ring = ring
        self.key_id = ring.key_id
        private: Any = ring.keys[0].private_key
        self._messages = HTTPMessageSigner(
            signature_algorithm=algorithms.ECDSA_P256_SHA256,
            key_resolver=MappingKeyResolver(public_keys={}, private_keys={self.key_id: private}),
        )

    @classmethod
    def read(cls, files: Sequence[Path], create: bool) -> Signer:
        """`create` makes the first file if it is missing. Raises SetupError."""
        if create:
            ensure_key(files[0])
        return cls(KeyRing.read(files))

    def response_fields(
        self, body: bytes, headers: Mapping[str, str], created: int, expires: int | None = None
    ) -> dict[str, str]:
        """Content-Digest, Signature-Input and Signature for a 200 with these lower-case headers."""
        covered = {name: headers[name] for name in _REPRESENTATION if name in headers}
        response = SimpleNamespace(status_code=200, headers=dict(covered), request=None)
        self._messages.sign(
            response,
            key_id=self.key_id,
            label="sig1",
            created=datetime.fromtimestamp(created, UTC),
            expires=None if expires is None else datetime.fromtimestamp(expires, UTC),
            covered_component_ids=("@status", *covered),
            body=body,
        )
        return {name.lower(): value for name, value in response.headers.items() if name not in covered}

    def detached(self, body: bytes) -> dict[str, str]:
        """A flattened JWS without its payload, the JSON's RFC 8785 form. Raises ValueError if it has none."""
        form = canonical(jsontext.loads(body))
        header: dict[str, Any] = {"alg": "ES256", "kid": self.key_id}
        if form.integers is not None:
            header[INTEGERS_HEADER] = form.integers
        registry = jws.JWSRegistry(algorithms=["ES256"], strict_check_header=False)
        compact = jws.serialize_compact(header, form.payload, self.ring.keys[0], registry=registry)
        protected, _, signature = compact.split(".")
        return {"protected": protected, "signature": signature}
