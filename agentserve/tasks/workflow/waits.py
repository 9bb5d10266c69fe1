"""Follows what an attempt's activities are doing, and lets go of the task when none needs this process."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from enum import IntEnum, auto
from typing import NoReturn

from agentserve.core.clock import Timer
from agentserve.tasks import lifecycle
from agentserve.tasks.attempt import Attempt


class State(IntEnum):
    HELD = auto()  # by the journal, for its turn or for the store
    HELD_IN_STEP = auto()  # the same inside a step, which is about to run on
    HELD_BACK = auto()  # by a drain
    RUNNING = auto()
    WAITING = auto()  # for a time or an answer, either of which wakes a parked task
    FOLLOWING = auto()  # another task


class Waits:
    """`before_release` may post edits, and gives the time at which a parked task must run again."""

    def __init__(
        self, attempt: Attempt, on_idle: Callable[[bool], None], before_release: Callable[[], float | None]
    ) -> None:
        self.draining = False
        self.held_back = False  # the drain has kept an activity from starting
        self.asking = 0  # questions that are open, or wait to be put
        self.blocked = asyncio.Event()  # some activity is open, and none runs
        self._attempt = attempt
        self._on_idle = on_idle
        self._before_release = before_release
        self._counts = [0] * (len(State) + 1)  # of activities by state, after those with none
        self._parking: Timer | None = None
        self._closed = asyncio.Event()

    def move(self, *moves: tuple[State | None, State | None]) -> None:
        """Each is an activity's state before and after. None is one that is not open, or has others open in it."""
        for before, after in moves:
            self._counts[before or 0] -= 1
            self._counts[after or 0] += 1
        if self._closed.is_set():
            return
        _, held, held_in_step, held_back, running, waiting, following = self._counts
        held, waiting = held + held_in_step + held_back, waiting + following
        if (held or waiting) and not running:
            self.blocked.set()
        else:
            self.blocked.clear()
        if (idle := bool(waiting) and not running and not held) != self._attempt.idle:
            self._attempt.set_idle(idle)
            self._on_idle(idle)
        self._set_parking(idle and not following and self._attempt.task.resumable)
        if self.draining and not running and not held_in_step and self._attempt.may_release:
            self.close()
            self._before_release()
            self._attempt.release("The server is shutting down, and another will resume the task.")

    def drain(self) -> None:
        """Hand the task back as soon as no step is running."""
        self.draining = True
        self.move()

    async def hold(self) -> NoReturn:
        """Keep an activity until the task is handed back. A timer that runs out meanwhile must change nothing."""
        self.held_back = True
        while not (self._closed.is_set() or self._attempt.suspended):
            with contextlib.suppress(asyncio.CancelledError):
                await self._closed.wait()
        raise asyncio.CancelledError

    def park_early(self) -> None:
        """Does nothing unless the task would be parked in time."""
        if self._parking is not None:
            self._park()

    def close(self) -> None:
        self._closed.set()
        self._set_parking(False)

    def _set_parking(self, wanted: bool) -> None:
        if wanted and self._parking is None:
            clock = self._attempt.repository.clock
            self._parking = clock.call_at(clock.now() + self._attempt.policy.park_after, self._park)
        elif not wanted and self._parking is not None:
            self._parking.cancel()
            self._parking = None

    def _park(self) -> None:
        attempt = self._attempt
        if attempt.may_release and attempt.call.stopped is None and not attempt.cancelled:
            self.close()
            asking, wake = bool(self.asking), self._before_release()
            attempt.release(
                "The task was parked until its wait is over.",
                lambda change: lifecycle.park(change, asking, wake),
            )
