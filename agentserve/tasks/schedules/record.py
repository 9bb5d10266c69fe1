"""What is stored about a schedule. Times are on the clock of waits and timeouts."""

from __future__ import annotations

import hashlib
import json
import math
import re
from dataclasses import dataclass, fields
from typing import Any

from pydantic_core import from_json

from agentserve.core.definition.schedules import Overlap, Timing
from agentserve.core.values import jsontext
from agentserve.storage.contract import Record, StoreError, Write, new_revision
from agentserve.tasks.record import owner_index

KIND = "schedule"
ALL = "all"
SCHEDULE_ID = re.compile(r"[0-9a-f]{32}")


@dataclass
class StoredSchedule:
    id: str
    agent: str
    version: str
    skill: str
    timing: Timing
    params: str  # JSON text
    overlap: Overlap
    owner: str
    due_index: str  # read only by the servers that can fire it
    created: float
    next: float | None  # None once it has no firing left
    principal: dict[str, Any] | None = None  # None for one that is declared in code
    key_id: str | None = None  # of the API key that made or last renewed it
    expires: float | None = None
    task: str | None = None  # the latest that it made
    skipped: dict[str, Any] | None = None  # why the latest firing made none
    held_until: float = 0.0  # no try at firing begins before this
    failures: int = 0  # of tries at the next firing
    removed: bool = False  # from the code, and kept only to remember that it has fired
    revision: int | None = None  # of the record that this was read from

    @property
    def declared(self) -> bool:
        return self.principal is None

    @property
    def subject(self) -> str | None:
        """Who made it, unless it is declared."""
        return None if self.declared else from_json(self.owner)[2]

    @property
    def tenant(self) -> str:
        return (self.principal or {}).get("tenant") or self.agent.rpartition("/")[0]

    @property
    def wake(self) -> float:
        """When a server next has something to do about it."""
        firing = math.inf if self.next is None else max(self.next, self.held_until)
        return min(firing, self.expires or math.inf)

    def has_lapsed(self, now: float) -> bool:
        return self.expires is not None and self.expires <= now

    def is_shown(self, now: float) -> bool:
        return not self.removed and not self.has_lapsed(now)

    def resume(self, stored: StoredSchedule) -> None:
        """Carry on from where an earlier form of it has got to."""
        self.revision, self.created, self.next = stored.revision, stored.created, stored.next
        self.task, self.skipped = stored.task, stored.skipped

    def advance(self, now: float) -> None:
        """Go on to the first firing that is still to come, so that all that were missed count as one."""
        assert self.next is not None
        self.next = self.timing.after(max(now, self.next), self.created)
        self.held_until, self.failures = 0.0, 0

    def saving(self) -> Write:
        """It takes effect only if the record is still as it was read."""
        indexes = {} if self.removed else {ALL: 0.0, owner_index(self.owner): 0.0}
        if indexes and self.wake < math.inf:
            indexes[self.due_index] = self.wake
        body = jsontext.dumps({name: value for name, value in vars(self).items() if name != "revision"})
        return Write(Record(KIND, self.id, new_revision(), body, indexes, self.expires), self.revision)

    def deleting(self) -> Write:
        return Write(Record(KIND, self.id, 0, b""), self.revision, delete=True)

    @classmethod
    def decode(cls, record: Record) -> StoredSchedule:
        members = from_json(record.body)
        if members.keys() - {field.name for field in fields(cls)}:
            raise StoreError("a schedule's record is in another version's format")
        return cls(**members | {"timing": Timing(*members["timing"]), "revision": record.revision})


def fingerprint(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def callers_index(agent: str, version: str, skill: str) -> str:
    """A caller's schedule stays with the major version of its agent, as a task does."""
    return "due:" + fingerprint(agent, version.partition(".")[0], skill)
