"""One timer for every call's deadline. A timer per call would cost more than a short call does."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Collection
from time import monotonic

from agentserve.core.calls import Call, Emit, Event
from agentserve.core.problems import Problem, stalled

# A producer whose reader keeps up never has to wait, so it is made to share the loop this often.
_EVENTS_PER_TURN = 128
# Each sweep reads every live call, so sweeps are spaced out.
_LEAST_GAP = 0.01


class Watchdog:
    def __init__(self, calls: Collection[Call], stall_timeout: float) -> None:
        self.due = math.inf
        self._calls = calls
        self.stall_timeout = stall_timeout
        self._timer: asyncio.TimerHandle | None = None

    def wake_by(self, moment: float) -> None:
        """Call when a deadline is set or moves earlier. One that moves later needs nothing."""
        if moment < self.due:
            self.stop()
            self.due = moment
            delay = max(moment - monotonic(), _LEAST_GAP)
            self._timer = asyncio.get_running_loop().call_later(min(delay, 3600), self._sweep)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None
        self.due = math.inf

    def _sweep(self) -> None:
        self.stop()
        now = monotonic()
        soonest = math.inf
        for call in list(self._calls):
            if call.stopped is not None:
                continue
            stalls = math.inf if call.stalled_since is None else call.stalled_since + self.stall_timeout
            if call.expires <= now:
                call.cancel(_timed_out(call))
            elif stalls <= now:
                call.cancel(stalled(self.stall_timeout))
            else:
                soonest = min(soonest, call.expires, stalls)
        self.wake_by(soonest)


def _timed_out(call: Call) -> Problem:
    if call.deadline <= call.expires:
        return Problem.of("timeout", "The call did not finish before the caller's deadline.")
    return Problem.of("timeout", f"The call ran into its timeout of {call.timeout:g} s.")


def paced(call: Call, emit: Emit, watchdog: Watchdog, renews: bool) -> Emit:
    """Wrap a transport's `emit` with the rules for stalled readers and finished calls."""
    stall_timeout = watchdog.stall_timeout
    count = 0

    async def pacing(event: Event) -> None:
        nonlocal count
        if call.finished and call.stopped is None:
            return  # from work that the skill left behind
        if call.stopped is not None:
            raise asyncio.CancelledError
        now = monotonic()
        if (
            call.task_id is None
        ):  # an attempt waits for the store, not for a reader, and its lease bounds that
            call.stalled_since = now
        if now + stall_timeout < watchdog.due:
            watchdog.wake_by(now + stall_timeout)
        if renews:
            call.expires = call.deadline  # a slow reader's time is not the skill's
        try:
            await emit(event)
        finally:
            call.stalled_since = None
            if renews:
                call.renew()
                if call.expires < watchdog.due:
                    watchdog.wake_by(call.expires)
        if count % _EVENTS_PER_TURN == 0:
            await asyncio.sleep(0)
        count += 1

    return pacing
