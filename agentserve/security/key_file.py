"""The file of API keys, which holds only their hashes."""

from __future__ import annotations

import hashlib
import json
import secrets
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, field_validator

from agentserve.core.problems import SetupError, suggestion
from agentserve.security.formats import check_format
from agentserve.security.json_files import read_json

FORMAT = 1
PREFIX = "asv_"  # lets a secret scanner find a key that has leaked

_Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class KeyEntry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)  # a misspelt `expires` must not mean "never"

    subject: _Name
    sha256: str = Field(repr=False)
    scopes: tuple[_Name, ...] = ()
    tenant: _Name | None = None
    expires: datetime | None = None
    note: str | None = None

    @property
    def id(self) -> str:
        return self.sha256[:12]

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
    document = read_json(path, what)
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
