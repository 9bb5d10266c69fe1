"""Descriptors that other publishers sign: here with `cryptography` alone, and a hand-written base."""

import base64
import hashlib
import json

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa, utils
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from joserfc import jwk, jws

from agentserve.security.signing.errors import SignatureError
from agentserve.security.signing.verifier import verify_descriptor, verify_detached

RSA = rsa.generate_private_key(65537, 2048)
KEYS = {
    "ecdsa-p256-sha256": ec.generate_private_key(ec.SECP256R1()),
    "ecdsa-p384-sha384": ec.generate_private_key(ec.SECP384R1()),
    "ed25519": ed25519.Ed25519PrivateKey.generate(),
    "rsa-pss-sha512": RSA,
    "rsa-v1_5-sha256": RSA,
}


def proof(algorithm, key, base):
    if algorithm == "ed25519":
        return key.sign(base)
    if algorithm == "rsa-v1_5-sha256":
        return key.sign(base, padding.PKCS1v15(), hashes.SHA256())
    if algorithm == "rsa-pss-sha512":
        return key.sign(base, padding.PSS(padding.MGF1(hashes.SHA512()), 64), hashes.SHA512())
    digest = hashes.SHA256() if key.key_size == 256 else hashes.SHA384()
    numbers = utils.decode_dss_signature(key.sign(base, ec.ECDSA(digest)))
    return b"".join(number.to_bytes(key.key_size // 8) for number in numbers)


def signed(body, *signers, named=True):
    """Headers with a signature for each (algorithm, key id, private key)."""
    digest = base64.b64encode(hashlib.sha256(body).digest()).decode()
    headers = {"content-type": "application/agent+json", "content-digest": f"sha-256=:{digest}:"}
    inputs, proofs = [], []
    for number, (algorithm, key_id, key) in enumerate(signers):
        parameters = f'("@status" "content-type" "content-digest");created=1700000000;keyid="{key_id}"'
        parameters += f';alg="{algorithm}"' if named else ""
        covered = {"@status": 200, **headers, "@signature-params": parameters}
        base = "\n".join(f'"{name}": {value}' for name, value in covered.items()).encode()
        inputs.append(f"s{number}={parameters}")
        proofs.append(f"s{number}=:{base64.b64encode(proof(algorithm, key, base)).decode()}:")
    return headers | {"signature-input": ", ".join(inputs), "signature": ", ".join(proofs)}


def descriptor(key, **members):
    def public(key):
        kind = "RSA" if isinstance(key, rsa.RSAPrivateKey) else "EC" if hasattr(key, "curve") else "OKP"
        return jwk.import_key(
            key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo), kind
        )

    listed = [public(key).as_dict() | {"kid": "k", **members}]
    return json.dumps({"name": "a", "authentication": {"jwks": {"keys": listed}}}).encode()


async def verdict(headers, body, **options):
    async def fetch(url, fresh):
        raise AssertionError("Nothing is to be fetched.")

    try:
        return (await verify_descriptor(200, headers, body, fetch=fetch, **options)).key_id
    except SignatureError as refusal:
        return refusal.reason


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("algorithm", KEYS)
async def test_each_kind_of_key_verifies_and_notices_a_change(algorithm, named):
    body = descriptor(KEYS[algorithm], **({"alg": "RS256"} if "v1_5" in algorithm and not named else {}))
    headers = signed(body, (algorithm, "k", KEYS[algorithm]), named=named)
    assert await verdict(headers, body) == "k"
    changed = body.replace(b'"a"', b'"b"')
    assert await verdict(headers, changed) == "invalid"
    assert (
        await verdict(headers | {"content-digest": signed(changed)["content-digest"]}, changed) == "invalid"
    )


@pytest.mark.parametrize(
    ("algorithm", "prefix", "form"),
    [
        ("ed25519", b"\xed\x01", (Encoding.Raw, PublicFormat.Raw)),
        ("ecdsa-p256-sha256", b"\x80\x24", (Encoding.X962, PublicFormat.CompressedPoint)),
        ("ecdsa-p384-sha384", b"\x81\x24", (Encoding.X962, PublicFormat.CompressedPoint)),
    ],
)
async def test_a_multibase_key_in_a_did_document_verifies(algorithm, prefix, form):
    key, text = KEYS[algorithm], ""
    number = int.from_bytes(prefix + key.public_key().public_bytes(*form))
    while number:
        number, digit = divmod(number, 58)
        text = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"[digit] + text
    headers = signed(b"{}", (algorithm, "did:web:a.test#k", key))
    for multibase, wanted in ((f"z{text}", "did:web:a.test#k"), (f"z{text[:-1]}", "unknown-key")):
        did = {"id": "did:web:a.test", "verificationMethod": [{"id": "#k", "publicKeyMultibase": multibase}]}
        assert await verdict(headers, b"{}", did_document=did) == wanted


async def test_one_of_several_signatures_must_hold():
    own, other = KEYS["ed25519"], ed25519.Ed25519PrivateKey.generate()
    body = descriptor(own)
    good, forged, proxy = ("ed25519", "k", own), ("ed25519", "k", other), ("ed25519", "proxy", other)
    assert await verdict(signed(body, proxy, forged, good), body) == "k"
    assert await verdict(signed(body, proxy, forged), body) == "invalid"
    assert await verdict(signed(body, proxy), body) == "unknown-key"
    assert await verdict(signed(body, proxy, good), body, pinned_keys="A" * 43) != "k"


async def test_a_short_rsa_key_is_not_used():
    key = rsa.generate_private_key(65537, 1024)
    entry = {"kty": "RSA", "kid": "k", "e": "AQAB"}
    entry["n"] = base64.urlsafe_b64encode(key.public_key().public_numbers().n.to_bytes(128)).decode()
    body = json.dumps({"authentication": {"jwks": {"keys": [entry]}}}).encode()
    assert await verdict(signed(body, ("rsa-v1_5-sha256", "k", key)), body) == "unknown-key"


async def test_a_detached_signature_may_hold_its_key_in_its_header():
    key = jwk.RSAKey.generate_key(2048, {"kid": "k"})
    public = key.as_dict(private=False)
    protected, _, proof = jws.serialize_compact({"alg": "RS256", "kid": "k", "jwk": public}, "{}", key).split(
        "."
    )
    verified = await verify_detached(b"{}", f"{protected}..{proof}", fetch=None, pinned_keys=public)
    assert verified.thumbprint == key.thumbprint()
