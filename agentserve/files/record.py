"""What the store keeps about a file. The bytes are elsewhere, in a `Bucket`."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json, to_json

from agentserve.core.problems import Problem
from agentserve.storage.contract import ANY, Record, Write, new_revision
from agentserve.tasks.owners import SkillName
from agentserve.tasks.record import owner_index

KIND = "file"
HOLD = "file-hold"
USAGE = "file-usage"
DUE = "due"  # lists every file and every hold, at the time when the sweeper is to look at it


class FileLimits(NamedTuple):
    max_file: int
    max_files_per_caller: int
    file_quota: int
    file_retention: float
    file_url_ttl: float


@dataclass
class StoredFile:
    """It is written before its first byte and goes after its last, so no bytes are ever without one."""

    id: str
    owner: str
    tenant: str
    skill: SkillName  # whose authenticators say who the owner is
    name: str | None
    media_type: str
    segment: int  # the size of each of its objects but the last
    state: Literal["partial", "ready", "deleted"] = "partial"
    size: int = 0  # what it counts for in its owner's quota, until it is ready
    sha256: str = ""
    writer: str | None = None  # the process that is storing it
    due: float | None = None  # None leaves it to its holds
    revision: int | None = None

    def members(self, url: str | None = None) -> dict[str, Any]:
        """Those of its `Blob`."""
        return {name: getattr(self, name) for name in ("id", "name", "media_type", "size", "sha256")} | {
            "url": url
        }

    def write(self, delete: bool = False) -> Write:
        """It succeeds only if the record is still as it was read."""
        body = to_json({name: value for name, value in vars(self).items() if name != "revision"})
        indexes = {owner_index(self.owner): 0.0, DUE: math.inf if self.due is None else self.due}
        return Write(Record(KIND, self.id, new_revision(), body, indexes), self.revision, delete=delete)

    @classmethod
    def decode(cls, record: Record) -> StoredFile:
        fields = from_json(record.body)
        return cls(**fields | {"skill": SkillName(*fields["skill"]), "revision": record.revision})


class Hold(NamedTuple):
    """A file lives while the record that is named here does."""

    file: str
    kind: str
    holder: str
    granted: bool = False  # the holder, a task, may read the file whoever owns it

    @property
    def id(self) -> str:
        return f"{self.file}:{holder_index(self.kind, self.holder)}"

    def write(self, due: float = 0.0, expected: int | None = ANY, delete: bool = False) -> Write:
        indexes = {file_index(self.file): 0.0, holder_index(self.kind, self.holder): 0.0, DUE: due}
        return Write(Record(HOLD, self.id, new_revision(), to_json(self), indexes), expected, delete=delete)

    @classmethod
    def decode(cls, record: Record) -> Hold:
        return cls(*from_json(record.body))


def file_index(file_id: str) -> str:
    return f"of:{file_id}"


def holder_index(kind: str, holder: str) -> str:
    return "by:" + hashlib.sha256(to_json([kind, holder])).hexdigest()[:32]


def file_not_found(**members: Any) -> Problem:
    return Problem.of(
        "not-found", "There is no such file. It may have been deleted, or have expired.", **members
    )
