"""The keys that a verifier was told to trust."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from joserfc import jwk

from agentserve.core.problems import Problem, quoted
from agentserve.core.values import saved
from agentserve.security.signing.public_keys import PublicKey, import_public, pem_blocks

# An RFC 7638 thumbprint, a JWK, a JWK Set, or a file that holds a JWK, a JWK Set or PEM keys.
Pin: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

_THUMBPRINT = re.compile(r"[\w-]{43}", re.ASCII)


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
