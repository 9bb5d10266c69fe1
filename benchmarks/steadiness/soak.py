"""All five transports at once, with disconnects, cancels and stalled readers."""

from __future__ import annotations

import asyncio
import gc
import random
import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from benchmarks.harness import expect
from benchmarks.steadiness.rig import FIVE, Finding, connected, serving
from benchmarks.steadiness.trends import STRETCHES, sample, trends
from tests.support.processes import ServerProcess

_STALL_SECONDS = 2


async def run(minutes: float) -> AsyncIterator[Finding]:
    """Samples are taken at rest between stretches of load."""
    counts = Counter[str]()
    with serving("--stall-timeout", _STALL_SECONDS, "--timeout", 2 * _STALL_SECONDS) as server:
        samples = []
        for stretch in range(STRETCHES):
            until = time.monotonic() + minutes * 60 / STRETCHES
            async with asyncio.TaskGroup() as group:
                for transport in FIVE:
                    group.create_task(_churn(server, transport, until, random.Random(stretch), counts))
                    group.create_task(_stall(server, transport, until, counts))
            gc.collect()  # a closed gRPC channel of ours keeps its socket until then
            await asyncio.sleep(2 * _STALL_SECONDS + 1)
            samples.append(await sample(server))
        logged = server.stderr.count("Traceback")
    yield Finding(
        "Soak",
        ", ".join(f"{count:,} {name}" for name, count in counts.items()) + f"; {logged} tracebacks",
        not logged,
    )
    for finding in trends("Soak", samples):
        yield finding


async def _churn(
    server: ServerProcess, transport: str, until: float, rng: random.Random, counts: Counter[str]
) -> None:
    while time.monotonic() < until:
        async with connected(server, transport) as wire:
            for _ in range(rng.randrange(1, 30)):
                counts[await _one_call(wire, rng)] += 1
            await wire.open("pause", {"seconds": 100})
            await (await wire.open("flood", {"size": 10, "chunks": 10**9}, meta={"window": "8"})).next()
        counts["disconnects"] += 1


async def _one_call(wire: Any, rng: random.Random) -> str:
    match rng.randrange(10 if wire.two_way else 8):
        case 0:
            expect(await wire.result("add_sync", {"a": 1}), 1)
        case 1:
            expect((await wire.problem("add", {"a": "one"}))["code"], "invalid-input")
        case 2:
            expect(len(await (await wire.open("flood", {"size": 1000, "chunks": 20})).rest()), 21)
        case 3:
            expect(await wire.result("total", inputs=range(10)), 45)
        case 4:
            task = (await wire.call("job"))["data"]["id"]
            expect((await wire.call(op="task.watch", task=task))["data"], 3)
        case 8:
            call = await wire.open("confirm")
            await call.send("answer", question=(await call.next())["data"]["id"], data=True)
            expect((await call.last())["data"], True)
        case 9:
            call = await wire.open("confirm")
            await call.next()
            await call.send("cancel")
            expect((await call.last())["code"], "cancelled")
            return "cancels"
        case _:
            expect(await wire.result("add", {"a": 1, "b": 2}), 3)
    return "calls"


async def _stall(server: ServerProcess, transport: str, until: float, counts: Counter[str]) -> None:
    """A reader that stops reading its socket, or where a library or a broker reads for it, stops giving credit."""
    params = {"size": 50_000, "chunks": 10**9}
    while time.monotonic() < until:
        async with connected(server, transport) as wire:
            if transport == "http":
                async with wire.client.stream("POST", "/sample/flood", json=params):
                    await asyncio.sleep(1.5 * _STALL_SECONDS)
            else:
                by_socket = transport in ("unix", "websocket")
                if by_socket:
                    wire._reading.cancel()
                await wire.open("flood", params, meta=None if by_socket else {"window": "4"})
                await asyncio.sleep(1.5 * _STALL_SECONDS)
        counts["stalled readers"] += 1
