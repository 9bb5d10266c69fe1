"""The broker, Redis and the workers killed under load, and then SIGTERM."""

from __future__ import annotations

import asyncio
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import psutil

from agentserve import Client, Problem
from benchmarks.harness import expect
from benchmarks.steadiness.rig import Finding, serving
from tests.support.processes import ServerProcess
from tests.support.redis_server import RedisServer

_PATIENCE = 30
_LOAD_SECONDS = 1.5


async def run(minutes: float) -> AsyncIterator[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        redis = RedisServer(Path(folder))
        redis.start()
        try:
            with serving("--workers", 2, "--store", redis.url, "--lease", 2) as server:
                async for finding in _faults(server, redis):
                    yield finding
        finally:
            redis.kill()


async def _faults(server: ServerProcess, redis: RedisServer) -> AsyncIterator[Finding]:
    def child(broker: bool) -> psutil.Process:
        children = psutil.Process(server.process.pid).children(recursive=True)
        return next(
            each
            for each in children
            if (
                each.name() == "mosquitto" if broker else "agentserve.server.process.worker" in each.cmdline()
            )
        )

    def restart_redis() -> None:
        redis.kill()
        time.sleep(1)
        redis.start()

    for name, fault in [
        ("The broker killed", lambda: child(broker=True).kill()),
        ("Redis killed", restart_redis),
        ("A worker killed", lambda: child(broker=False).kill()),
    ]:
        outcomes = await _under_load(server, fault, tasks=True)
        await asyncio.sleep(5)
        after = await _under_load(server, lambda: None, tasks=True)
        yield Finding(
            f"{name} under load",
            f"{_tell(outcomes)}; afterwards {_tell(after)}",
            not outcomes["hung"] and set(after) == {"results"},
        )
    outcomes = await _under_load(
        server, server.stop, tasks=False
    )  # a task's outcome would wait for the next server
    status = server.process.returncode
    yield Finding(
        "SIGTERM under load", f"{_tell(outcomes)}; exit status {status}", not outcomes["hung"] and status == 0
    )


async def _under_load(server: ServerProcess, fault: Callable[[], object], tasks: bool) -> Counter[str]:
    """Over MQTT a dead worker closes no connection, so there the caller's own timeout is the outcome."""
    outcomes, stopping = Counter[str](), asyncio.Event()
    base = f"agent://{server.addresses.http.partition('://')[2]}/sample"

    async def caller(call: Callable[[], Awaitable[object]], wanted: object) -> None:
        while not stopping.is_set():
            try:
                expect(await asyncio.wait_for(call(), _PATIENCE), wanted)
                outcomes["results"] += 1
            except Problem as problem:
                outcomes[problem.code] += 1
                await asyncio.sleep(0.1)
            except TimeoutError:
                outcomes["hung"] += 1

    async with (
        Client(ca=server.ca, allow_networks=["127.0.0.1/32"], retries=0) as client,
        asyncio.TaskGroup() as group,
    ):

        def pause(uri: str, **options: object) -> Callable[[], Awaitable[object]]:
            return lambda: client.call(f"{uri}/pause", {"seconds": 0.05}, **options)

        calls = [pause(base, transport=name) for name in ("https", "wss", "grpc")]
        for call in [*calls, pause(base, transport="mqtt", timeout=3), pause("agent+unix://sample")] * 4:
            group.create_task(caller(call, "done"))
        for _ in range(4 * tasks):
            group.create_task(caller(lambda: client.call(f"{base}/job"), 3))
        await asyncio.sleep(_LOAD_SECONDS)
        await asyncio.to_thread(fault)
        await asyncio.sleep(_LOAD_SECONDS)
        stopping.set()
    return outcomes


def _tell(outcomes: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in outcomes.most_common())
