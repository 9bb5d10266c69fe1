"""A URL that the registry crawls, and what it remembers about it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from agentserve.core.values import jsontext


@dataclass(slots=True)
class CrawledSite:
    """Times are seconds since the epoch."""

    url: str
    owner: list[str]
    access: dict[str, Any]  # members that each of its records gets
    expires: float | None = None  # unless it is announced again
    found: str | None = None  # the document that answered first
    entries: dict[str, str] = field(default_factory=dict)  # each agent's document, with its entry's id
    excluded: list[str] = field(default_factory=list)  # documents whose entries were deleted
    seen: dict[str, float] = field(default_factory=dict)  # when each agent's document was last good
    visited: float = 0.0
    reached: float = 0.0  # the last visit that found the first document
    due: float = 0.0
    failures: int = 0
    error: str | None = None
    revision: int = 0

    @classmethod
    def read(cls, body: bytes, revision: int) -> CrawledSite:
        return cls(**jsontext.loads(body), revision=revision)

    @property
    def body(self) -> bytes:
        return jsontext.dumps({name: value for name, value in asdict(self).items() if name != "revision"})

    def is_stale(self, entry_id: str) -> bool:
        """Whether the last visit failed to read that entry's document."""
        places = (place for place, own in self.entries.items() if own == entry_id)
        return self.failures > 0 and any(self.seen[place] < self.visited for place in places)
