"""Exponential back-off."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

_MOST_DOUBLINGS = 40  # more would overflow a date, and nobody would live to see it


class Backoff(NamedTuple):
    """Waits that double from `first` up to `longest`.

    Each is cut short at random by up to the fraction `jitter`, so that those who failed together
    do not return together.
    """

    first: float
    longest: float = math.inf
    jitter: float = 0.0

    def delay(self, failures: int) -> float:
        """Seconds to wait after that many failures in a row, the first being 1."""
        doubled = self.first * 2.0 ** min(failures - 1, _MOST_DOUBLINGS)
        return min(doubled, self.longest) * random.uniform(1 - self.jitter, 1)

    def delays(self) -> Iterator[float]:
        """Every wait in turn, without end."""
        return map(self.delay, itertools.count(1))
