"""Checks a descriptor's signature. It does no I/O but through the `fetch` that it is given."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, TypeAlias

import http_sf
from http_message_signatures import (
    HTTPMessageSignaturesException,
    HTTPMessageVerifier,
    HTTPSignatureAlgorithm,
    MappingKeyResolver,
    algorithms,
)
from joserfc import jws
from joserfc.errors import JoseError
from joserfc.util import urlsafe_b64decode, urlsafe_b64encode

from agentserve.core.problems import Problem, quoted
from agentserve.core.values import jsontext
from agentserve.security.auth.issuers import metadata_urls
from agentserve.security.signing.canonical import INTEGERS_HEADER, canonical
from agentserve.security.signing.errors import SignatureError
from agentserve.security.signing.public_keys import Pin, Pins, PublicKey, in_did_document, in_key_set

_REQUIRED = ("@status", "content-type", "content-digest")
_MAX_SIGNATURES = 8
_CLOCK_SKEW = timedelta(minutes=5)
_BY_CURVE: dict[str, type[HTTPSignatureAlgorithm]] = {
    "P-256": algorithms.ECDSA_P256_SHA256,
    "P-384": algorithms.ECDSA_P384_SHA384,
    "Ed25519": algorithms.ED25519,
}
_JWS_ALGORITHMS = ["ES256", "ES384", "Ed25519", "EdDSA", "PS256", "PS512", "RS256"]

# `await fetch(url, fresh)` gives the JSON at a URL, or raises. The URLs are a stranger's, so the function
# must guard where it connects. `fresh` asks it to pass by its cache.
Fetch: TypeAlias = Callable[[str, bool], Awaitable[Any]]
Source: TypeAlias = Literal["pinned", "authorization-server", "descriptor", "did"]


@dataclass(frozen=True, slots=True)
class Verification:
    """A signature that held. Unless `source` is `pinned` or `did`, the descriptor chose the key itself."""

    key_id: str
    thumbprint: str  # RFC 7638, which is what to pin
    source: Source
    key_url: str | None = None


async def verify_descriptor(
    status: int,
    headers: Mapping[str, str],
    body: bytes,
    *,
    fetch: Fetch,
    did_document: Mapping[str, Any] | None = None,
    pinned_keys: Pins | Pin | Iterable[Pin] = (),
    require_signed: bool = False,
) -> Verification | None:
    """Check a response's RFC 9421 signature; None means that it has none, and needed none.

    After a 304, pass the stored response with its headers updated. Pinning keys requires a signature.
    Of several signatures one must hold, since an intermediary may add its own. Raises SignatureError.
    """
    pins = Pins.of(pinned_keys)
    fields = {name.lower(): value for name, value in headers.items()}
    if "signature" not in fields and "signature-input" not in fields:
        if require_signed or pins:
            setting = "require_signed is set" if require_signed else "keys are pinned"
            raise SignatureError("unsigned", f"The descriptor is not signed, and {setting}.")
        return None
    search = KeySearch(_parsed(body), fetch, did_document, pins)
    refusals: list[SignatureError] = []
    for parameters, alone in _signatures(fields):
        try:
            key_id = parameters.get("keyid")
            if not isinstance(key_id, str):
                raise SignatureError("malformed", "The signature names no key (keyid).")
            found = await search.find(key_id)
            response = SimpleNamespace(status_code=status, headers=fields | alone, request=None)
            _check(response, body, key_id, found.key, parameters.get("alg"))
            return _verification(key_id, found)
        except SignatureError as refusal:
            refusals.append(refusal)
    raise next((refusal for refusal in refusals if refusal.reason == "invalid"), refusals[0])


async def verify_detached(
    body: bytes,
    signature: str | Mapping[str, Any],
    *,
    fetch: Fetch,
    did_document: Mapping[str, Any] | None = None,
    pinned_keys: Pins | Pin | Iterable[Pin] = (),
) -> Verification:
    """Check a detached JWS, compact or flattened, over a document's RFC 8785 form. Raises SignatureError."""
    document = _parsed(body)
    try:
        if isinstance(signature, str):
            protected, _, proof = signature.strip().split(".")
        else:
            protected, proof = signature["protected"], signature["signature"]
        header = jsontext.loads(urlsafe_b64decode(protected.encode()))
        key_id, form = str(header["kid"]), canonical(document)
    except (ValueError, KeyError, TypeError, AttributeError, Problem) as error:
        raise SignatureError("malformed", f"The detached JWS cannot be checked: {error!r}.") from None
    found = await KeySearch(document, fetch, did_document, Pins.of(pinned_keys)).find(key_id)
    compact = f"{protected}.{urlsafe_b64encode(form.payload).decode()}.{proof}"
    registry = jws.JWSRegistry(algorithms=_JWS_ALGORITHMS, strict_check_header=False)
    # joserfc's own bounds suit tokens. A header that names a long key id, or holds a key, is past them.
    registry.max_header_length = registry.max_payload_length = len(compact)
    try:
        jws.deserialize_compact(compact, found.key, registry=registry)
    except (JoseError, ValueError) as error:
        raise SignatureError("invalid", f"The detached JWS does not fit the document ({error}).") from None
    if header[INTEGERS_HEADER] != form.integers if INTEGERS_HEADER in header else form.rounded:
        raise SignatureError("invalid", "The detached JWS does not vouch for the document's large integers.")
    return _verification(key_id, found)


def _verification(key_id: str, found: FoundKey) -> Verification:
    return Verification(key_id, found.key.thumbprint(), found.source, found.url)


def _parsed(body: bytes) -> Any:
    try:
        return jsontext.loads(body, "The signed document", exact=True)
    except Problem as problem:
        raise SignatureError("malformed", problem.detail) from None


def _signatures(fields: Mapping[str, str]) -> list[tuple[Mapping[str, Any], dict[str, str]]]:
    """Each signature's parameters, and the two fields as they would be with that signature alone."""
    try:
        inputs: Any = http_sf.parse(fields["signature-input"].encode(), tltype="dictionary")
        proofs: Any = http_sf.parse(fields["signature"].encode(), tltype="dictionary")
        found = [
            (
                member[1],
                {
                    "signature-input": http_sf.ser({label: member}),
                    "signature": http_sf.ser({label: proofs[label]}),
                },
            )
            for label, member in list(inputs.items())[:_MAX_SIGNATURES]
        ]
    except (KeyError, ValueError, http_sf.StructuredFieldError):
        found = []
    if not found:
        raise SignatureError("malformed", "The Signature and Signature-Input fields are not a readable pair.")
    return found


def _check(response: SimpleNamespace, body: bytes, key_id: str, key: PublicKey, named: Any) -> None:
    # The key decides the algorithm; the library refuses a signature that names another.
    named = named or key.get("alg")
    rsa = algorithms.RSA_V1_5_SHA256 if named in ("rsa-v1_5-sha256", "RS256") else algorithms.RSA_PSS_SHA512
    public: Any = key.public_key
    verifier = HTTPMessageVerifier(
        signature_algorithm=_BY_CURVE.get(str(key.get("crv")), rsa),
        key_resolver=MappingKeyResolver(public_keys={key_id: public}, private_keys={}),
    )
    verifier.max_clock_skew, verifier.require_created = _CLOCK_SKEW, False
    try:
        # How long a signature lasts is the signer's to say, with `expires`: a static file's is old.
        verifier.verify(response, max_age=None, require_components=_REQUIRED, body=body)
    except HTTPMessageSignaturesException as error:
        cause = str(error).rstrip(".")[:200] or "it does not fit the response"
        raise SignatureError("invalid", f"The descriptor's signature is not valid: {cause}.") from None


class FoundKey(NamedTuple):
    key: PublicKey
    source: Source
    url: str | None = None


class KeySearch:
    """Finds the key that a signature names (draft-narvaneni-agent-uri-03, section 10.3).

    Serves one verification, and fetches no URL more than twice for it.
    """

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
