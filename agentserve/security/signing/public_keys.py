"""Public keys in the forms that other parties publish them, and those that a verifier was told to trust."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from joserfc import jwk

from agentserve.core.problems import Problem, quoted
from agentserve.core.values import saved

PublicKey: TypeAlias = jwk.ECKey | jwk.OKPKey | jwk.RSAKey
# An RFC 7638 thumbprint, a JWK, a JWK Set, or a file that holds a JWK, a JWK Set or PEM keys.
Pin: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

_PUBLIC_MEMBERS = ("kty", "crv", "x", "y", "n", "e", "kid")
_CURVES = ("P-256", "P-384", "Ed25519")
_MIN_RSA_DIGITS = 342  # 2048 bits in base64
_BASE58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
_MULTICODEC_CURVES = {b"\x80\x24": ec.SECP256R1(), b"\x81\x24": ec.SECP384R1()}
_PEM = re.compile(r"-----BEGIN ([A-Z ]*KEY)-----(.*?)-----END \1-----", re.DOTALL)
_THUMBPRINT = re.compile(r"[\w-]{43}", re.ASCII)


def pem_blocks(text: str) -> list[bytes]:
    """Each key in a PEM file, however its lines were ended or indented."""
    return [
        "\n".join([f"-----BEGIN {kind}-----", *body.split(), f"-----END {kind}-----\n"]).encode()
        for kind, body in _PEM.findall(text)
    ]


def import_public(entry: Any) -> PublicKey | None:
    """None for anything that cannot check a signature, a shared secret above all."""
    if not isinstance(entry, Mapping) or entry.get("use", "sig") != "sig":
        return None
    members: dict[str, Any] = {name: entry[name] for name in _PUBLIC_MEMBERS if name in entry}
    try:
        if "verify" not in entry.get("key_ops", ["verify"]):
            return None
        if members["kty"] == "RSA":
            members |= {"alg": entry["alg"]} if "alg" in entry else {}  # nothing else tells its padding
            return jwk.RSAKey.import_key(members) if len(members["n"]) >= _MIN_RSA_DIGITS else None
        if members["crv"] not in _CURVES:
            return None
        return jwk.ECKey.import_key(members) if members["kty"] == "EC" else jwk.OKPKey.import_key(members)
    except Exception:  # a stranger's key set may be wrong in any way, and its other keys still count
        return None


def in_key_set(key_set: Any, key_id: str) -> PublicKey | None:
    for entry in _objects(key_set, "keys"):
        if entry.get("kid") == key_id and (key := import_public(entry)):
            return key
    return None


def in_did_document(document: Mapping[str, Any], key_id: str) -> PublicKey | None:
    """A method is named by its whole id, by its fragment, or by its JWK's `kid`."""
    for method in (*_objects(document, "verificationMethod"), *_objects(document, "assertionMethod")):
        entry = method.get("publicKeyJwk") or _multikey(method.get("publicKeyMultibase"))
        fragment = str(method.get("id")).rpartition("#")[2]
        names = (method.get("id"), fragment, f"#{fragment}", f"{document.get('id')}#{fragment}")
        if (key := import_public(entry)) and key_id in (*names, key.kid):
            return key
    return None


def _objects(document: Any, member: str) -> Iterator[Mapping[str, Any]]:
    entries = document.get(member) if isinstance(document, Mapping) else None
    return (entry for entry in (entries if isinstance(entries, list) else ()) if isinstance(entry, Mapping))


def _multikey(text: Any) -> Any:
    """An Ed25519, P-256 or P-384 key in base58 with its multicodec prefix, as a JWK."""
    if not isinstance(text, str) or not text.startswith("z") or len(text) > 72:
        return None
    try:
        number = 0
        for digit in text[1:]:
            number = number * 58 + _BASE58.index(digit)
        raw = number.to_bytes((number.bit_length() + 7) // 8)
        if raw[:2] == b"\xed\x01":
            return jwk.OKPKey.import_key(ed25519.Ed25519PublicKey.from_public_bytes(raw[2:])).as_dict()
        if curve := _MULTICODEC_CURVES.get(raw[:2]):
            point = ec.EllipticCurvePublicKey.from_encoded_point(curve, raw[2:])
            return jwk.ECKey.import_key(point).as_dict()
    except ValueError:
        pass
    return None


@dataclass(frozen=True, slots=True)
class Pins:
    keys: tuple[PublicKey, ...] = ()
    thumbprints: frozenset[str] = frozenset()  # those of `keys` too

    def __bool__(self) -> bool:
        return bool(self.thumbprints)

    @classmethod
    def of(cls, given: Pins | Pin | Iterable[Pin]) -> Pins:
        """Raises ValueError for a pin that names no key: ignoring it would trust everyone."""
        if isinstance(given, Pins):
            return given
        keys: list[PublicKey] = []
        thumbprints: set[str] = set()
        for pin in [given] if isinstance(given, str | os.PathLike | Mapping) else given:
            if isinstance(pin, str) and _THUMBPRINT.fullmatch(pin) and not os.path.exists(pin):
                thumbprints.add(pin)
            elif isinstance(pin, Mapping):
                keys += _from_json(pin, "A pinned key")
            else:
                keys += _from_file(Path(pin))
        return cls(tuple(keys), frozenset(thumbprints | {key.thumbprint() for key in keys}))


def _from_json(document: Any, what: str) -> list[PublicKey]:
    entries = document.get("keys", [document]) if isinstance(document, Mapping) else None
    keys = [key for entry in entries if (key := import_public(entry))] if isinstance(entries, list) else []
    if not keys:
        raise ValueError(f"{what} holds no EC, Ed25519 or RSA signature key as a JWK or a JWK Set.")
    return keys


def _from_file(path: Path) -> list[PublicKey]:
    what = f"The pinned key file {path}"
    try:
        content = path.read_bytes()
        if not (blocks := pem_blocks(saved.read_pem(content))):
            return _from_json(saved.read_json(content, what), what)
    except OSError as error:
        shown = "given as text" if "KEY-----" in str(path) or "{" in str(path) else quoted(str(path))
        raise ValueError(
            f"The pin {shown} is neither a key's thumbprint nor a file that can be read ({error.strerror})."
        ) from None
    except Problem as problem:
        raise ValueError(problem.detail) from None
    return _from_json({"keys": [_pem_as_jwk(block) for block in blocks]}, what)


def _pem_as_jwk(block: bytes) -> Any:
    for kind in (jwk.ECKey, jwk.OKPKey, jwk.RSAKey):
        try:
            return kind.import_key(block).as_dict(private=False)
        except Exception:  # each kind has its own ways to refuse another's key
            continue
    return None
