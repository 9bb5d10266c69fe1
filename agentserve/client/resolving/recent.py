"""The outcomes of recent resolves, so that a call need not read even its cached documents again."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from agentserve.client.errors import HostNotFound
from agentserve.client.net.caching import CachedDocument
from agentserve.client.resolution import Resolution

_MAX_ENTRIES = 256
_MAX_BYTES = 32 * 2**20

Outcome = Resolution | HostNotFound


class _Entry(NamedTuple):
    outcome: Outcome
    until: float
    authority: str
    documents: Sequence[CachedDocument]
    size: int


class Recent:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()

    def get(self, key: Hashable) -> Outcome | None:
        entry = self._entries.get(key)
        if entry is None or entry.until <= self._clock():
            return None
        self._entries.move_to_end(key)
        return entry.outcome

    def keep(
        self,
        key: Hashable,
        outcome: Outcome,
        until: float,
        authority: str,
        documents: Sequence[CachedDocument] = (),
    ) -> None:
        self._entries.pop(key, None)
        if until > self._clock():
            size = sum(document.size for document in documents)
            self._entries[key] = _Entry(outcome, until, authority, documents, size)
        total = sum(entry.size for entry in self._entries.values())
        while len(self._entries) > _MAX_ENTRIES or total > _MAX_BYTES:
            total -= self._entries.popitem(last=False)[1].size

    def forget(self, authority: str) -> None:
        """The documents that led to its outcomes go stale too."""
        for key in [key for key, entry in self._entries.items() if entry.authority == authority]:
            for document in self._entries.pop(key).documents:
                document.fresh_until = 0.0
