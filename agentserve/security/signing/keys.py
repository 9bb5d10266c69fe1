"""The server's signing keys, in PEM files. The first key signs, and all are published."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from joserfc.jwk import ECKey

from agentserve.core.problems import SetupError
from agentserve.core.values import saved
from agentserve.security.signing.public_keys import pem_blocks
from agentserve.storage.files import locked, write_private

_REMEDY = "Make one with `agentserve signing rotate --signing-key FILE`."


@dataclass(frozen=True, slots=True)
class KeyRing:
    keys: tuple[ECKey, ...]

    @classmethod
    def read(cls, paths: Sequence[Path]) -> KeyRing:
        """Raises SetupError."""
        keys = tuple(key for path in paths for key in _read(path))
        if not keys[0].is_private:
            raise SetupError(f"The first key in {paths[0]} signs, so it must be a private key. {_REMEDY}")
        return cls(keys)

    @property
    def key_id(self) -> str:
        return self.keys[0].thumbprint()

    def public_keys(self) -> list[dict[str, Any]]:
        named = {key.thumbprint(): key.as_dict(private=False) for key in self.keys}
        return [{**key, "kid": name, "use": "sig", "alg": "ES256"} for name, key in named.items()]


def ensure_key(path: Path) -> None:
    """Workers that start together end up with one key."""
    if not os.path.exists(path):
        rotate_key(path, only_if_missing=True)


def rotate_key(path: Path, keep_previous: bool = True, only_if_missing: bool = False) -> KeyRing:
    """Put a new key first. Of the one before it, only the public half stays."""
    try:
        with locked(path.parent):
            if not (only_if_missing and path.exists()):
                previous = _read(path)[:1] if path.exists() else []
                kept = b"".join(key.as_pem(private=False) for key in previous if keep_previous)
                write_private(path, ECKey.generate_key("P-256").as_pem(private=True) + kept)
    except OSError as error:
        raise SetupError(f"The signing key {path} cannot be written ({error.strerror}).") from None
    return KeyRing.read([path])


def _read(path: Path) -> list[ECKey]:
    what = f"The signing key {path}"
    try:
        text = saved.read_pem(path.read_bytes())
    except OSError as error:
        raise SetupError(f"{what} cannot be read ({error.strerror}). {_REMEDY}") from None
    if "ENCRYPTED" in text:
        raise SetupError(f"{what} has a password. Remove it with `openssl pkey`.")
    try:
        keys = [ECKey.import_key(block) for block in pem_blocks(text)]
        if keys and all(key.curve_name == "P-256" for key in keys):
            return keys
    except Exception:  # the causes are many, and none may quote the key
        pass
    raise SetupError(f"{what} is not a P-256 key in PEM form. {_REMEDY}")
