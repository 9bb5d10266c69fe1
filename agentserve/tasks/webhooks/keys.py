"""The webhook secrets: they sign messages by Standard Webhooks, and encrypt receivers' credentials."""

from __future__ import annotations

import base64
import hmac
import json
import os
from collections.abc import Mapping, Sequence

from agentserve.core.problems import SetupError

_PREFIX = "whsec_"
_SHORTEST = 24  # bytes


def new_secret() -> str:
    return _PREFIX + base64.b64encode(os.urandom(32)).decode()


class Keys:
    """Every secret signs and decrypts, so that one can be replaced without a gap. The first encrypts."""

    def __init__(self, secrets: Sequence[str]) -> None:
        from cryptography.fernet import Fernet, MultiFernet  # only a server with webhooks pays for it

        self._keys = [_decode(secret) for secret in secrets]
        derived = (hmac.digest(key, b"agentserve webhook credentials", "sha256") for key in self._keys)
        self._cipher = MultiFernet([Fernet(base64.urlsafe_b64encode(key)) for key in derived])

    def sign(self, message_id: str, at: float, body: bytes) -> dict[str, str]:
        timestamp = str(int(at))
        signed = f"{message_id}.{timestamp}.".encode() + body
        digests = (base64.b64encode(hmac.digest(key, signed, "sha256")).decode() for key in self._keys)
        return {
            "webhook-id": message_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": " ".join(f"v1,{digest}" for digest in digests),
        }

    def seal(self, headers: Mapping[str, str]) -> str:
        return self._cipher.encrypt(json.dumps(dict(headers)).encode()).decode()

    def unseal(self, sealed: str) -> dict[str, str]:
        from cryptography.fernet import InvalidToken

        try:
            return dict(json.loads(self._cipher.decrypt(sealed)))
        except InvalidToken:
            raise ValueError(
                "its headers were encrypted with a secret that is not in --webhook-secret"
            ) from None


def _decode(secret: str) -> bytes:
    text = secret.strip().removeprefix("\ufeff").removeprefix(_PREFIX).rstrip("=")
    try:
        key = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        key = b""
    if len(key) < _SHORTEST:
        raise SetupError(
            f"--webhook-secret is {_PREFIX} and then at least {_SHORTEST} random bytes in base64. "
            f"Make one with: echo {_PREFIX}$(openssl rand -base64 32)"
        )
    return key
