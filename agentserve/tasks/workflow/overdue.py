"""Waits that were all over while no attempt was there end in the order in which they would have."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable

from agentserve.tasks.workflow.journal import JournalEntry, TaskJournal
from agentserve.tasks.workflow.order import settle
from agentserve.tasks.workflow.waits import State

_MOMENT_SECONDS = 0.002


class OverdueWaits:
    """`arrival` gives the time at which the next signal of a name came, or infinity if none has."""

    def __init__(self, journal: TaskJournal, arrival: Callable[[str], Awaitable[float]]) -> None:
        self._journal = journal
        self._arrival = arrival
        # Of those that wait for others. These stay fixed, so that no two can wait for each other.
        self._ends: dict[JournalEntry, float] = {}

    async def let_earlier_first(self, entry: JournalEntry) -> None:
        """For a sleep or a wait for a signal that an earlier attempt began. Returns at once if it is not over."""
        journal = self._journal
        if (end := await self._end_of(entry)) > journal.attempt.repository.clock.now():
            return
        self._ends[entry] = end
        try:
            entry.enter(State.HELD)
            await journal.order.catch_up(patient=False)
            await settle()
            ends = {other: await self._end_of(other) for other in [*journal.open]}
            for other in sorted(ends, key=ends.__getitem__, reverse=True):
                while ends[other] < end and await self._end_of(other) < end:
                    await asyncio.sleep(_MOMENT_SECONDS)
        finally:
            del self._ends[entry]

    async def _end_of(self, entry: JournalEntry) -> float:
        kind = entry.activity.kind
        if kind not in ("sleep", "signal") or entry.record.settled or entry not in self._journal.open:
            return math.inf
        arrived = await self._arrival(entry.record.label) if kind == "signal" else math.inf
        return self._ends.get(entry) or min(arrived, entry.note.get("until") or math.inf)
