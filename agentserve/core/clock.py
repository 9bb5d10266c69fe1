"""The time of day that waits and timeouts go by, which a test may move forward."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from datetime import timedelta
from numbers import Real
from typing import Any, TypeAlias

Duration: TypeAlias = float | timedelta

# The loop's timers count on another clock, which stands still while the machine sleeps.
_LONGEST_TIMER = 3600.0


def unchecked_seconds(duration: Any) -> Any:
    """A timedelta's seconds. Anything else is left as it is, for a check of the caller's own."""
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def seconds(duration: Duration, what: str) -> float:
    """Raises ValueError, which begins with `what`, for anything but a length of time."""
    length = unchecked_seconds(duration)
    if isinstance(length, bool) or not isinstance(length, Real) or not 0 <= float(length) < math.inf:
        raise ValueError(f"{what} is a number of seconds or a timedelta, and not negative: not {duration!r}.")
    return float(length)


class Clock:
    """Times are seconds since the epoch."""

    def __init__(self) -> None:
        self.timers: set[Timer] = set()
        self.source: Callable[[], float] = time.time  # the store's, so that replicas agree
        self._ahead = 0.0

    def now(self) -> float:
        return self.source() + self._ahead

    def call_at(self, moment: float, callback: Callable[[], object]) -> Timer:
        return Timer(self, moment, callback)

    async def sleep_until(self, moment: float) -> None:
        reached = asyncio.Event()
        timer = self.call_at(moment, reached.set)
        try:
            await reached.wait()
        finally:
            timer.cancel()

    def skip(self, length: float) -> None:
        """Move forward, as if that many seconds had passed."""
        self._ahead += length
        for timer in sorted(self.timers, key=lambda timer: timer.moment):
            timer.cancel()
            timer.start()


class Timer:
    def __init__(self, clock: Clock, moment: float, callback: Callable[[], object]) -> None:
        self.moment = moment
        self._clock = clock
        self._callback = callback
        self.start()

    def start(self) -> None:
        delay = min(max(self.moment - self._clock.now(), 0), _LONGEST_TIMER)
        self._handle = asyncio.get_running_loop().call_later(delay, self._fire)
        self._clock.timers.add(self)

    def cancel(self) -> None:
        self._handle.cancel()
        self._clock.timers.discard(self)

    def _fire(self) -> None:
        if self._clock.now() < self.moment:
            self.start()
        else:
            self._clock.timers.discard(self)
            self._callback()
