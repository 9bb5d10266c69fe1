"""Follows what an attempt's activities are doing, and lets go of the task when none needs this process."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from enum import IntEnum, auto
from typing import NamedTuple, NoReturn

from agentserve.core.clock import Timer
from agentserve.tasks import lifecycle
from agentserve.tasks.attempt import Attempt
from agentserve.tasks.workflow.order import PASSES

# A task that is parked "at once" gets this long for what it has just started or just been given.
_SOON_SECONDS = 0.05


class State(IntEnum):
    HELD = auto()  # by the journal, for its turn or for the store
    HELD_IN_STEP = auto()  # the same inside a step, which is about to run on
    HELD_BACK = auto()  # by a drain
    RUNNING = auto()
    WAITING = auto()  # for a time or an answer, either of which wakes a parked task
    FOLLOWING = auto()  # another task


class Wait(NamedTuple):
    """What an activity waits for, other than an answer."""

    kind: str  # `sleep`, `signal`, `task` or `retry`
    name: str | None
    until: float | None = None
    may_park: bool = True  # the store can tell when it is over


class Waits:
    """`before_release` may post edits. `next_time` is when a parked task would have to run again.

    `only_sleeps` says that nothing in the skill can be going on beside its one wait.
    """

    def __init__(
        self,
        attempt: Attempt,
        on_idle: Callable[[bool], None],
        before_release: Callable[[], None],
        next_time: Callable[[], float | None],
        only_sleeps: Callable[[], bool],
    ) -> None:
        self.draining = False
        self.parks = True
        self.held_back = False  # the drain has kept an activity from starting
        self.asking = 0  # questions that are open, or wait to be put
        self.blocked = asyncio.Event()  # some activity is open, and none runs
        self._attempt = attempt
        self._on_idle = on_idle
        self._before_release = before_release
        self._next_time = next_time
        self._only_sleeps = only_sleeps
        self._causes: dict[object, Wait] = {}  # by activity, the oldest first
        self._unparkable = 0  # of those
        self._counts = [0] * (len(State) + 1)  # of activities by state, after those with none
        self._parking: Timer | None = None
        self._closed = asyncio.Event()

    def note(self, activity: object, cause: Wait | None) -> None:
        """Call before the `move` into a wait, or out of one."""
        if (before := self._causes.get(activity)) is not None:
            self._unparkable -= not before.may_park
        if cause is not None:
            self._causes[activity] = cause
            self._unparkable += not cause.may_park
        elif before is not None:
            del self._causes[activity]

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
        idle = bool(waiting) and not running and not held
        # A rerun shows what was stored until it has come back to its wait, or to something else.
        if idle:
            first = next(iter(self._causes.values()), None)
            self._attempt.set_waiting_for(
                first and {"for": first.kind, "name": first.name, "until": first.until}
            )
        elif running or (self._attempt.idle and not self.draining):
            self._attempt.set_waiting_for(None)
        if idle != self._attempt.idle:
            self._attempt.set_idle(idle)
            self._on_idle(idle)
        if idle or self._parking is not None:
            self._set_parking(idle and self.parks and not self._unparkable and self._attempt.task.resumable)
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
        """Does nothing unless the task would be parked in time. A parent would be back too soon to gain by it."""
        if self._parking is not None and not self._counts[State.FOLLOWING]:
            self._parking.cancel()
            self._park_at(min(self._parking.moment, self._attempt.repository.clock.now() + _SOON_SECONDS))

    def close(self) -> None:
        self._closed.set()
        self._set_parking(False)

    def _set_parking(self, wanted: bool) -> None:
        if wanted and self._parking is None:
            clock, delay = self._attempt.repository.clock, self._attempt.policy.park_after
            if self._only_sleeps() and (self._next_time() or 0) > clock.now() + delay:
                delay = min(delay, _SOON_SECONDS)
            self._park_at(clock.now() + delay)
        elif not wanted and self._parking is not None:
            self._parking.cancel()
            self._parking = None

    def _park_at(self, moment: float) -> None:
        """The skill first gets to act on its last outcome. Parked before that, it would wait for the wrong thing."""

        def settle(passes: int = PASSES) -> None:
            if self._parking is timer and passes:
                asyncio.get_running_loop().call_soon(settle, passes - 1)
            elif self._parking is timer:
                self._park()

        self._parking = timer = self._attempt.repository.clock.call_at(moment, settle)

    def _park(self) -> None:
        attempt, wake = self._attempt, self._next_time()
        if wake is not None and wake <= attempt.repository.clock.now():
            return
        if attempt.may_release and attempt.call.stopped is None and not attempt.cancelled:
            self.close()
            self._before_release()
            asking, signals, tasks = bool(self.asking), self._awaited("signal"), self._awaited("task")
            attempt.release(
                "The task was parked until its wait is over.",
                lambda change: lifecycle.park(change, asking, wake, signals, tasks),
            )

    def _awaited(self, kind: str) -> list[str]:
        return sorted({cause.name or "" for cause in self._causes.values() if cause.kind == kind})
