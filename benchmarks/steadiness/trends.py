"""What a process holds at rest, and whether that grows through a soak."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import psutil

from benchmarks.steadiness.rig import Finding, connected, megabytes
from tests.support.processes import ServerProcess

STRETCHES = 10
_MOST_GROWTH = 0.05


class Sample(NamedTuple):
    megabytes: float
    descriptors: int
    tasks: int
    blocks: int


async def sample(server: ServerProcess) -> Sample:
    async with connected(server, "unix") as wire:
        descriptors = psutil.Process(server.process.pid).num_fds()
        inside = [await wire.result(skill) for skill in ("asyncio_tasks", "live_blocks")]
        return Sample(megabytes(server), descriptors, *inside)


def trends(title: str, samples: Sequence[Sample], spare_blocks: float = math.inf) -> Iterator[Finding]:
    """Compares the last three samples with those half a run earlier. Before that, pools and buffers still grow."""
    names = ("memory, MB", "descriptors", "asyncio tasks", "Python's live blocks")
    spare = (math.inf, math.inf, math.inf, spare_blocks)
    for name, most, values in zip(names, spare, zip(*samples, strict=True), strict=True):
        earlier, later = statistics.median(values[2:5]), statistics.median(values[-3:])
        flat = later - earlier <= min(earlier * _MOST_GROWTH, most)
        yield Finding(f"{title}: {name}", " ".join(f"{value:.0f}" for value in values), flat)
