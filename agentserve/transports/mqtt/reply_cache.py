"""The replies of recent calls, kept so that a request which arrives twice runs once."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from time import monotonic

from agentserve.core.calls import FINAL_EVENTS, Event
from agentserve.core.problems import Problem
from agentserve.transports.mqtt.replies import failure

KEPT_SECONDS = 60.0
LARGEST_RECORD = 1024 * 1024
MOST_BYTES = 32 * 1024 * 1024
_OVERHEAD = 256  # roughly what an event or a record takes besides its data

_NOT_KEPT = "This request has already run, and its reply was too large to keep. Use new Correlation Data."


class CachedReply:
    """One call's chunks and last event. The other events mean nothing once it has ended."""

    def __init__(self) -> None:
        self.size = _OVERHEAD
        self._events: list[Event] | None = []

    def add(self, event: Event) -> None:
        if self._events is None or (event.kind != "chunk" and event.kind not in FINAL_EVENTS):
            return
        self.size += len(event.data) + _OVERHEAD
        self._events.append(event)
        if self.size > LARGEST_RECORD:
            self._events, self.size = None, _OVERHEAD

    @property
    def events(self) -> Sequence[Event]:
        return [failure(Problem.of("conflict", _NOT_KEPT))] if self._events is None else self._events


class ReplyCache:
    """By fingerprint. The oldest go first, when their time is up or room is short."""

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self._clock = clock
        self._kept: OrderedDict[bytes, tuple[float, CachedReply]] = OrderedDict()
        self._bytes = 0

    def find(self, fingerprint: bytes) -> CachedReply | None:
        self.prune()
        found = self._kept.get(fingerprint)
        return found[1] if found else None

    def keep(self, fingerprint: bytes, record: CachedReply) -> None:
        if fingerprint not in self._kept:
            self._kept[fingerprint] = (self._clock() + KEPT_SECONDS, record)
            self._bytes += record.size
            self.prune()

    def prune(self) -> None:
        now = self._clock()
        while self._kept and (self._bytes > MOST_BYTES or next(iter(self._kept.values()))[0] <= now):
            self._bytes -= self._kept.popitem(last=False)[1][1].size
