"""Hands a skill its outcomes one at a time, and on a rerun in the order in which they first came."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable

from agentserve.tasks.workflow.records import StepRecord

# Passes of the loop that the skill gets to act on one outcome before the next. Each task, `gather` or
# `wait` between a step and the code that awaits it takes two or three.
PASSES = 16
# A thread needs time instead, but never more than it had at first.
_THREAD_SECONDS = 0.02
# A record that the rerun has not asked for is waited for this much longer than it first took to be asked for.
_SLACK_SECONDS = 1.0
_LONGEST_WAIT = 30.0
# And only briefly once one never was: the code or its input has changed, and others will be missing too.
_BRIEF_SECONDS = 0.02
# A replay that stands still for this long is waiting for the skill's own sleeps or timers.
_STALL_SECONDS = 0.05


class Turn:
    """An activity's start, one of its items, or its outcome."""

    def __init__(self, record: StepRecord | None = None) -> None:
        self.record = record  # None for one that is new in this attempt
        self.claimed = record is None
        self.over = False
        self.reached: asyncio.Event | None = None


class Order:
    """Recorded turns come first, then new ones as they were added. Each must be ended with `leave`.

    `on_missed` is told of the first record that is given up on.
    """

    def __init__(self, records: Iterable[StepRecord], on_missed: Callable[[StepRecord], None]) -> None:
        numbered = [
            (number, Turn(record))
            for record in records
            for number in filter(None, [record.opened, *record.items, record.order])
        ]
        self._recorded = [turn for _, turn in sorted(numbered, key=lambda pair: pair[0])]
        self._places: defaultdict[str, list[int]] = defaultdict(list)
        for place, turn in enumerate(self._recorded):
            self._places[turn.record.name if turn.record else ""].append(place)
        self._on_missed = on_missed
        self._next = 0
        self._new: deque[Turn] = deque()
        self._waiting = 0
        self._missed = False
        self._overdue: tuple[Turn, asyncio.TimerHandle] | None = None
        self._last: tuple[object, StepRecord | None] = None, None  # who was given the last outcome, and which

    @property
    def replaying(self) -> bool:
        return (head := self._head()) is not None and head.record is not None

    def unclaimed(self) -> list[StepRecord]:
        return [turn.record for turn in self._recorded if turn.record and not turn.claimed]

    def claim(self, record: StepRecord) -> deque[Turn]:
        """The turns of its items and its outcome. There are none if it has no place in the order."""
        places = self._places.pop(record.name, [])
        turns = deque(self._recorded[place] for place in places)
        for turn in turns:
            turn.claimed = True
        self._next = min([self._next, *places[:1]])  # if it was given up on, the rerun is back on its track
        self.leave(*([turns.popleft()] if turns and record.opened else []))
        return turns

    def add(self) -> Turn:
        self._new.append(turn := Turn())
        return turn

    async def wait(self, turn: Turn) -> None:
        """Returns once all earlier turns are over, or given up on."""
        if self._head() is not turn:
            turn.reached = asyncio.Event()
            self._waiting += 1
            try:
                self._advance()
                await turn.reached.wait()
            finally:
                self._waiting -= 1

    async def take(self, turn: Turn, receiver: object, alone: bool) -> None:
        """As `wait`, and then until the skill has acted on the outcome before. `receiver` is a task or thread."""
        await self.wait(turn)
        last, earlier = self._last
        if not alone or last not in (receiver, None):
            await settle()
            if earlier and turn.record and isinstance(last, threading.Thread):
                await asyncio.sleep(min(turn.record.ended - earlier.ended, _THREAD_SECONDS))
        elif turn.record is not None:
            await asyncio.sleep(0)  # a long replay shares the loop
        self._last = receiver, turn.record

    async def catch_up(self, patient: bool = True) -> None:
        """Returns once the skill has acted on all that was recorded; unless `patient`, also if that stalls."""
        if not self.replaying:
            return
        turn, stood = self.add(), None
        try:
            while self.replaying and stood != self._next:
                stood = self._next
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None if patient else _STALL_SECONDS):
                        await self.wait(turn)
            await settle()
        finally:
            self.leave(turn)

    def leave(self, *turns: Turn) -> None:
        for turn in turns:
            turn.over = True
        self._advance()

    def give_up(self) -> None:
        """Wait for no record that has not been asked for."""
        self._places.clear()
        self.leave(*(turn for turn in self._recorded if not turn.claimed))

    def _head(self) -> Turn | None:
        while self._next < len(self._recorded):
            if not self._recorded[self._next].over:
                return self._recorded[self._next]
            self._next += 1
        while self._new and self._new[0].over:
            self._new.popleft()
        return self._new[0] if self._new else None

    def _advance(self) -> None:
        head = self._head()
        if self._overdue is not None and (self._overdue[0] is not head or self._overdue[0].claimed):
            self._overdue[1].cancel()
            self._overdue = None
        if head is None:
            return
        if head.reached is not None:
            head.reached.set()
        elif head.record and not head.claimed and self._waiting and self._overdue is None:
            patience = min(1.5 * head.record.lead + _SLACK_SECONDS, _LONGEST_WAIT)
            self._wait_for(head, head.record, _BRIEF_SECONDS if self._missed else patience)

    def _wait_for(self, turn: Turn, record: StepRecord, seconds: float) -> None:
        """A little at a time, so that a step which holds the GIL does not use up the skill's time."""
        if seconds <= 0:
            self._skip(record)
        else:
            part = min(seconds, _STALL_SECONDS)
            timer = asyncio.get_running_loop().call_later(part, self._wait_for, turn, record, seconds - part)
            self._overdue = turn, timer

    def _skip(self, record: StepRecord) -> None:
        if not self._missed:
            self._on_missed(record)
        self._missed, self._overdue = True, None
        while (head := self._head()) is not None and not head.claimed:
            self._next += 1
        self._advance()


async def settle() -> None:
    """Let the skill act on what it was last given."""
    for _ in range(PASSES):
        await asyncio.sleep(0)
