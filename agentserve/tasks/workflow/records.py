"""What the store holds about one try at an activity."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from itertools import compress
from operator import attrgetter, ne
from typing import Any, Literal

PREFIX = "step:"
CANCEL = PREFIX + "cancel"  # marks where in the order a task was cancelled
RENEWED = "renewed"  # a retry's entry: see `TaskJournal`
RUNNING = "running"  # an entry that names steps which have no record yet; a rerun does not read it

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass
class StepRecord:
    """Stored as a line of JSON, a line for the outcome, and a line for each chunk.

    Its `name` is `step:IDENTITY:OCCURRENCE`, with `#N` for a try after N failures. A nested one's follows
    its parent's and a slash.
    """

    name: str
    label: str = ""  # the name that the skill gave it
    kind: str = "step"
    status: Literal["running", "succeeded", "failed"] = "running"
    # Places in the task's one order of events.
    opened: int = 0
    items: list[int] = field(default_factory=list)  # of a stream; 0 for one that has no place
    order: int | None = None  # of this record's writing; format 1 kept none
    seen: int = 0  # of the last outcome that the skill had been given by then
    started: float = 0.0
    ended: float = 0.0
    lead: float = 0.0  # seconds that the skill spent before it on work that is not recorded
    abandoned: float | None = None  # the skill cancelled it this many seconds into its attempt
    abandoned_at: float = 0.0  # the same by the clock, for those who look
    resumes: bool = False  # it was waiting, so a rerun goes back into it at once
    deadline: float | None = None  # of a step that was waiting when it was suspended
    retry_at: float | None = None
    declared: str | None = None  # the kind of result that the function's annotation promised
    arrays: str | None = None  # these two as in `Contents`
    objects: str = ""
    position: str = ""  # a digest of the activities that led to it
    hint: str | None = None  # as in `Activity`
    rival: bool = False  # a concurrent step differs from it in nothing but objects
    note: dict[str, Any] = field(default_factory=dict)
    outcome: bytes = b""
    chunks: list[bytes] = field(default_factory=list)

    @property
    def settled(self) -> bool:
        """Whether a rerun gets this record instead of carrying the activity out."""
        return self.status != "running" or self.abandoned is not None

    @property
    def occurrence(self) -> int:
        return int(self.name.rpartition(":")[2].partition("#")[0])

    @property
    def path(self) -> str:
        """Its name without the numbers of tries."""
        return "/".join(part.partition("#")[0] for part in self.name.split("/"))

    def ancestors(self) -> list[str]:
        parts = self.name.split("/")
        return ["/".join(parts[:end]) for end in range(1, len(parts))]

    def encode(self) -> bytes:
        values = _facts_of(self)
        facts = dict(compress(zip(_DEFAULTS, values, strict=True), map(ne, values, _DEFAULTS.values())))
        return b"\n".join([_encode(facts).encode(), self.outcome, *self.chunks])

    @classmethod
    def decode(cls, name: str, text: bytes) -> StepRecord:
        first, outcome, *chunks = text.split(b"\n")
        facts = json.loads(first)
        if not isinstance(facts, dict):  # format 1 recorded only results, after their declared kind
            facts = {"status": "succeeded", "declared": facts}
        return cls(name, outcome=outcome, chunks=chunks, **facts)


_DEFAULTS = {
    name: value for name, value in vars(StepRecord("")).items() if name not in ("name", "outcome", "chunks")
}
_facts_of = attrgetter(*_DEFAULTS)
