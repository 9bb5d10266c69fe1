"""Ten times as many callers as the server has room for."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

from benchmarks.harness import expect
from benchmarks.steadiness.rig import FIVE, Finding, connected, serving

_CAPACITY = 100
_SECONDS = 10
_PAUSE = b'POST /sample/pause HTTP/1.1\r\nhost: localhost\r\ncontent-length: 13\r\n\r\n{"seconds":1}'
_HEALTH = b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n"


async def run(minutes: float) -> AsyncIterator[Finding]:
    times: dict[tuple[bytes, int], list[float]] = defaultdict(list)
    with serving("--no-tls", "--max-calls", _CAPACITY) as server:
        until = time.monotonic() + _SECONDS

        async def caller(request: bytes, delay: float, period: float) -> None:
            await asyncio.sleep(delay)
            reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(server.addresses.http).port)
            while (began := time.monotonic()) < until:
                writer.write(request)
                head = await reader.readuntil(b"\r\n\r\n")
                await reader.readexactly(int(head.partition(b"content-length: ")[2].partition(b"\r")[0]))
                times[request, int(head[9:12])].append(time.monotonic() - began)
                expect(b"retry-after:" in head, head[9:12] == b"503")
                await asyncio.sleep(max(0, began + period - time.monotonic()))
            writer.close()

        count = 10 * _CAPACITY
        await asyncio.gather(caller(_HEALTH, 0, 0.05), *(caller(_PAUSE, n / count, 1) for n in range(count)))
        recovered = []
        for transport in FIVE:
            async with connected(server, transport) as wire:
                calls = [wire.call("pause", {"seconds": 0.2}) for _ in range(_CAPACITY)]
                recovered += [frame["event"] == "result" for frame in await asyncio.gather(*calls)]

    served, refused, health = times.pop((_PAUSE, 200)), times.pop((_PAUSE, 503)), times.pop((_HEALTH, 200))
    seen = f"{len(served):,} served, {len(refused):,} refused with 503 (p99 {_p99(refused):.0f} ms)"
    yield Finding("Ten times capacity", seen, not times and _p99(refused) < 100)
    yield Finding(
        "`/healthz` meanwhile", f"{len(health)} answers, p99 {_p99(health):.0f} ms", _p99(health) < 100
    )
    yield Finding(
        "Afterwards, at capacity on each transport",
        f"{sum(recovered)} of {len(recovered)} served",
        all(recovered),
    )


def _p99(seconds: list[float]) -> float:
    return sorted(seconds)[len(seconds) * 99 // 100] * 1e3
