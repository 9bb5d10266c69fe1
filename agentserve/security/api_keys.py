"""API keys, sent as `X-API-Key` or as a bearer token, and kept only as hashes."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from time import monotonic, time

from agentserve.core.principals import Credentials, Mechanism, Principal, Unrecognised, bearer_token
from agentserve.core.problems import DefinitionError, Problem, SetupError, unavailable
from agentserve.security.key_file import PREFIX, digest, is_generated, read_entries

log = logging.getLogger("agentserve")

ISSUER = "api-key"
CHECK_FILE_EVERY = 1.0
_SHORTEST_JWT = 100  # its signature alone has 86 characters


class APIKeys(Mechanism):
    """`keys` is a file made by `agentserve keys create`, or a mapping from each key to who holds it.

    A change to the file takes effect within a second.
    """

    kind = "api-key"

    def __init__(self, keys: str | os.PathLike[str] | Mapping[str, str | Principal]) -> None:
        self._holders: dict[str, tuple[Principal, float]] | None = None  # None while the file is damaged
        self._file: Path | None = None
        self._check_at = math.inf
        self._stamp: object = None
        if isinstance(keys, Mapping):
            if not all(isinstance(key, str) and key and key == key.strip() for key in keys):
                raise DefinitionError("An API key is a string that is not empty, with no space around it.")
            self._holders = {digest(key): (_holder(holder), math.inf) for key, holder in keys.items()}
        elif isinstance(keys, str | os.PathLike) and not os.fspath(keys).startswith(PREFIX):
            self._file = Path(keys).expanduser().absolute()
            self._reload(self._file)
        else:
            raise DefinitionError("APIKeys (--api-keys) takes a file's path or a mapping, not bare keys.")

    def __repr__(self) -> str:
        return f"APIKeys({str(self._file)!r})" if self._file else "APIKeys(...)"

    def guessable(self, meta: Mapping[str, str]) -> bool:
        key = _presented(meta)
        return key is not None and not _is_jwt(meta, key) and not is_generated(key)

    async def __call__(self, credentials: Credentials) -> Principal | None:
        key = _presented(credentials)
        if not key:
            return None
        if self._file is not None and monotonic() >= self._check_at:
            try:
                self._reload(self._file)
            except SetupError as error:
                log.error("%s No API key is accepted until that is mended.", error)
        if self._holders is None:  # the edit that broke the file may have been meant to revoke a key
            if _is_jwt(credentials, key):
                raise Unrecognised("The API key is not known.")  # a later authenticator judges it
            raise unavailable("API keys cannot be checked just now.")
        # Looking up a hash tells a caller who times it nothing about any key.
        found = self._holders.get(digest(key))
        if found is None:
            raise Unrecognised("The API key is not known.", self.guessable(credentials))
        if time() >= found[1]:
            raise Problem(401, "The API key has expired.")
        return found[0]

    def _reload(self, path: Path) -> None:
        self._check_at = monotonic() + CHECK_FILE_EVERY
        try:
            found = path.stat()
            stamp: object = (found.st_ino, found.st_mtime_ns, found.st_ctime_ns, found.st_size)
        except OSError as error:
            stamp = error.errno
        if stamp == self._stamp:
            return
        self._stamp, self._holders = stamp, None
        self._holders = {
            entry.sha256: (
                Principal(
                    entry.subject, entry.scopes, {"key_id": entry.id}, issuer=ISSUER, tenant=entry.tenant
                ),
                entry.expires.timestamp() if entry.expires else math.inf,
            )
            for entry in read_entries(path)
        }


def _presented(meta: Mapping[str, str]) -> str | None:
    return meta.get("x-api-key", "").strip() or bearer_token(meta)


def _is_jwt(meta: Mapping[str, str], key: str) -> bool:
    shaped = key.startswith("ey") and key.count(".") == 2 and len(key) >= _SHORTEST_JWT
    return shaped and not meta.get("x-api-key")


def _holder(given: object) -> Principal:
    if isinstance(given, Principal):
        return given
    if isinstance(given, str) and given:
        return Principal(given, issuer=ISSUER)
    raise DefinitionError("APIKeys maps each key to a subject or to a Principal.")
