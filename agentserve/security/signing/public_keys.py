"""Public keys in the forms that other parties publish them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from joserfc import jwk

PublicKey: TypeAlias = jwk.ECKey | jwk.OKPKey | jwk.RSAKey

_PUBLIC_MEMBERS = ("kty", "crv", "x", "y", "n", "e", "kid")
_CURVES = ("P-256", "P-384", "Ed25519")
_MIN_RSA_DIGITS = 342  # 2048 bits in base64
_BASE58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
_MULTICODEC_CURVES = {b"\x80\x24": ec.SECP256R1(), b"\x81\x24": ec.SECP384R1()}
_PEM = re.compile(r"-----BEGIN ([A-Z ]*KEY)-----(.*?)-----END \1-----", re.DOTALL)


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
