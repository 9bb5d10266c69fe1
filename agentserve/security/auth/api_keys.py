"""API keys, sent as `X-API-Key` or as a bearer token, and kept only as hashes."""

from __future__ import annotations

import hashlib
import json
import logging
import math
import os
import secrets
from collections.abc import Mapping
from datetime import UTC, date, datetime
from pathlib import Path
from time import monotonic, time
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, field_validator

from agentserve.core.principals import Credentials, Mechanism, Principal, Unrecognised, bearer_token
from agentserve.core.problems import DefinitionError, Problem, SetupError, suggestion, unavailable
from agentserve.core.system import open_files
from agentserve.core.values.saved import read_settings
from agentserve.storage.files import version_of
from agentserve.storage.formats import check_format

log = logging.getLogger("agentserve")

ISSUER = "api-key"
CHECK_FILE_EVERY = 1.0
_SHORTEST_JWT = 100  # its signature alone has 86 characters
_ID_LENGTH = 12
FORMAT = 1
PREFIX = "asv_"  # lets a secret scanner find a key that has leaked

_Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class KeyEntry(BaseModel):
    # A misspelt `expires` must not mean "never".
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    subject: _Name
    sha256: str = Field(repr=False)
    scopes: tuple[_Name, ...] = ()
    tenant: _Name | None = None
    expires: datetime | None = None
    note: str | None = None

    @property
    def id(self) -> str:
        return self.sha256[:_ID_LENGTH]

    @field_validator("sha256")
    @classmethod
    def _is_digest(cls, text: str) -> str:
        text = text.strip().lower()
        if len(text) != 64 or text.strip("0123456789abcdef"):
            raise ValueError("it should be the key's SHA-256 in 64 hex digits, never the key itself")
        return text

    @field_validator("scopes", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        return value.split() if isinstance(value, str) else () if value is None else value

    @field_validator("expires", mode="before")
    @classmethod
    def _is_time(cls, value: Any) -> datetime | None:
        if value is None:
            return None
        try:
            moment = datetime.fromisoformat(value.isoformat() if isinstance(value, date) else value.strip())
        except (ValueError, AttributeError):
            raise ValueError("it should look like 2030-01-31 or 2030-01-31T12:00:00Z") from None
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def new_key() -> str:
    return PREFIX + secrets.token_urlsafe(32)


def is_generated(key: str) -> bool:
    """Whether it has the shape that `new_key` gives."""
    return key.startswith(PREFIX) and len(key) == len(PREFIX) + 43


def digest(key: str) -> str:
    """A fast hash is enough, since a key is random and cannot be guessed as a password can."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def as_entry(members: Any, what: str) -> KeyEntry:
    """Raises SetupError, which repeats nothing that was given: a key may be where its hash belongs."""
    try:
        return KeyEntry.model_validate(members)
    except ValidationError as error:
        faults = error.errors()
    if unknown := [str(fault["loc"][0]) for fault in faults if fault["type"] == "extra_forbidden"]:
        known = list(KeyEntry.model_fields)
        raise SetupError(f"{what} has a member other than {', '.join(known)}.{suggestion(unknown[0], known)}")
    if not faults[0]["loc"]:
        raise SetupError(f"{what} is not an object with a subject and a sha256.")
    reason = faults[0]["msg"].removeprefix("Value error, ").replace("tuple", "list")
    raise SetupError(f"{what} has a bad {faults[0]['loc'][0]}: {reason}.")


def read_entries(path: Path) -> list[KeyEntry]:
    what = f"The API key file {path}"
    document = read_settings(path, what)
    check_format(document, what, FORMAT)
    names = document.keys() - {"format"} if isinstance(document, dict) else None
    if names != {"keys"} or not isinstance(document["keys"], list):
        raise SetupError(
            f'{what} should look like {{"keys": [{{"subject": ..., "sha256": ...}}]}}. '
            "Make one with `agentserve keys create`."
        )
    entries: dict[str, KeyEntry] = {}
    for number, members in enumerate(document["keys"], 1):
        entry = as_entry(members, f"{what}: entry {number}")
        if entries.setdefault(entry.sha256, entry) is not entry:
            raise SetupError(f"{what}: entry {number} has the same sha256 as an earlier one. Keep one.")
    return list(entries.values())


def file_content(entries: list[KeyEntry]) -> bytes:
    keys = [entry.model_dump(mode="json", exclude_defaults=True) for entry in entries]
    document = {"format": FORMAT, "keys": keys}
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode()


class APIKeys(Mechanism):
    """Accepts an API key, sent as `X-API-Key` or as a bearer token.

    `keys` is a file made by `agentserve keys create`, or a mapping from each key to who holds it.
    A change to the file takes effect within a second. Raises SetupError for keys that cannot be used.
    """

    kind = "api-key"

    def __init__(self, keys: str | os.PathLike[str] | Mapping[str, str | Principal]) -> None:
        self._holders: dict[str, tuple[Principal, float]] | None = None  # None while the file is damaged
        self._file: Path | None = None
        self._check_at = math.inf
        self._version: object = None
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
            self._refresh(self._file)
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

    def id_of(self, meta: Mapping[str, str], principal: Principal) -> str | None:
        """The id of the key in `meta`, if it is one of these and that caller's. An id admits nobody."""
        hashed = digest(_presented(meta) or "")
        found = (self._holders or {}).get(hashed)
        return hashed[:_ID_LENGTH] if found and found[0].identity == principal.identity else None

    def holder_of(self, key_id: str) -> Principal | None:
        """Who has that key now; None if it is revoked or has expired. Raises `unavailable`."""
        if self._file is not None and monotonic() >= self._check_at:
            self._refresh(self._file)
        if self._holders is None:
            raise unavailable("API keys cannot be checked just now.")
        found = (held for hashed, held in self._holders.items() if hashed.startswith(key_id))
        return next((holder for holder, expires in found if time() < expires), None)

    def _refresh(self, path: Path) -> None:
        try:
            self._reload(path)
        except SetupError as error:
            if open_files.ran_out(error):
                open_files.report("reading the API key file")
                self._version, self._check_at = None, 0.0  # the file is not at fault, so try again
            else:
                log.error("%s No API key is accepted until that is mended.", error)

    def _reload(self, path: Path) -> None:
        self._check_at = monotonic() + CHECK_FILE_EVERY
        if (version := version_of(path)) == self._version:
            return
        self._version, self._holders = version, None
        with open_files.reserve.lent():
            entries = read_entries(path)
        self._holders = {
            entry.sha256: (
                Principal(
                    entry.subject, entry.scopes, {"key_id": entry.id}, issuer=ISSUER, tenant=entry.tenant
                ),
                entry.expires.timestamp() if entry.expires else math.inf,
            )
            for entry in entries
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
