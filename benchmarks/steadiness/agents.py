"""Chats, workflows, files and a fleet at once, with cancels and disconnects, on a server and on its devices."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import itertools
import random
import ssl
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import httpx2
import psutil

from agentserve import Client
from agentserve.client.net.guard import LOOPBACK
from benchmarks.steadiness.rig import Finding, serving
from benchmarks.steadiness.trends import STRETCHES, Sample, sample, trends
from benchmarks.steadiness.visits import DEVICES, VISITS, Visit, new_id
from tests.support.fixtures.mosquitto import Mosquitto
from tests.support.postgres_server import PostgresServer
from tests.support.processes import ServerProcess
from tests.support.redis_server import RedisServer

STORES = ("sqlite", "redis", "postgres")
_WAYS = ("http", "ws", "grpc", "mqtt", *DEVICES)
_CALLERS_AT_ONCE = 6
_REST_SECONDS = 6
_WANDERING_BLOCKS = 1500  # with the MQTT replies that happen to be kept for a repeat


async def run(minutes: float, store: str = "sqlite", cores: float = 1) -> AsyncIterator[Finding]:
    """The server soon erases what it stores, so that its sweeps run too. The devices keep the default retention."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker = Mosquitto(folder, []).start()
        stack.callback(broker.stop)

        def start(agent: str, *flags: object) -> ServerProcess:
            common = ["--mqtt", broker.url, "--park-after", 0.2, "--rate-limit", "1000/second", "--audit"]
            return stack.enter_context(serving(*common, *flags, app="agents_app", env={"AGENT_NAME": agent}))

        kinds = ("task", "idempotency", "conversation", "memory", "file")
        brief = [f"--{kind}-retention=30" for kind in kinds]
        chats = ["--no-tls", "--openai", "--ag-ui", "--vercel"]
        processes = {"server": start("office", *chats, *brief, *stack.enter_context(_store(store, folder)))}
        for name in DEVICES:
            processes[name] = start("pump", "--device", name, "--no-http", "--no-grpc")

        load = _Load(list(processes.values()), broker.port, cores)
        samples: dict[str, list[Sample]] = {name: [] for name in processes}
        await load.warm_up()
        for _ in range(STRETCHES):
            await load.stretch(minutes * 60 / STRETCHES)
            gc.collect()  # a closed gRPC channel of ours keeps its socket until then
            await asyncio.sleep(_REST_SECONDS)
            for name, process in processes.items():
                samples[name].append(await sample(process))
        logged = sum(process.stderr.count("Traceback") for process in processes.values())
    seen = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in sorted(load.visits.items()))
    yield Finding(
        f"Agents on {store}",
        f"{load.visits.total():,} callers: {seen}; {load.failed} failed; {logged} tracebacks",
        not (load.failed or logged),
    )
    for name, taken in samples.items():
        # One block for each caller in the half of the run that is compared.
        for finding in trends(f"Agents, {name}", taken, max(load.visits.total() / 2, _WANDERING_BLOCKS)):
            yield finding


@contextlib.contextmanager
def _store(name: str, folder: Path) -> Iterator[list[str]]:
    if name == "sqlite":
        yield []
    else:
        with RedisServer(folder) if name == "redis" else PostgresServer() as store:
            yield ["--store", store.url, "--files", str(folder / "files")]


class _Load:
    """Callers come as fast as they can while they and the servers together use no more than `cores`."""

    def __init__(self, servers: list[ServerProcess], broker_port: int, cores: float) -> None:
        self.visits = Counter[str]()
        self.failed = 0
        self._addresses = servers[0].addresses
        self._counted = [psutil.Process(), *(psutil.Process(server.process.pid) for server in servers)]
        self._broker_port, self._cores = broker_port, cores
        self._rng = random.Random(0)
        self._tls = ssl.create_default_context()  # never used, but each client would load its own

    async def warm_up(self) -> None:
        """Code that is imported on first use would look like growth."""
        for visit, either in itertools.product(VISITS, (True, False)):
            await asyncio.gather(*(self._visit(visit, way, either) for way in _WAYS))
        self.visits.clear()

    async def stretch(self, seconds: float) -> None:
        began, cpu = time.monotonic(), self._cpu_seconds()

        async def keep_calling() -> None:
            while (elapsed := time.monotonic() - began) < seconds:
                if self._cpu_seconds() - cpu > self._cores * elapsed:
                    await asyncio.sleep(0.2)
                else:
                    await self._visit(*map(self._rng.choice, (VISITS, _WAYS, (True, False))))

        await asyncio.gather(*(keep_calling() for _ in range(_CALLERS_AT_ONCE)))

    def _cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._counted)

    async def _visit(self, visit: Callable[[Visit], Awaitable[None]], way: str, either: bool) -> None:
        caller, (uri, options) = new_id(), self._address(way)
        headers = {"authorization": f"Bearer {caller}"}
        try:
            async with (
                asyncio.timeout(60),
                Client(token=caller, allow_networks=LOOPBACK, **options) as client,
                httpx2.AsyncClient(
                    base_url=self._addresses.http,
                    headers=headers,
                    trust_env=False,
                    timeout=60,
                    verify=self._tls,
                ) as http,
            ):
                await visit(Visit(client, uri, http, self._broker_port, self._rng, either))
            self.visits[visit.__name__] += 1
        except Exception:
            traceback.print_exc()
            self.failed += 1

    def _address(self, way: str) -> tuple[str, dict[str, Any]]:
        broker = f"agent+mqtt://127.0.0.1:{self._broker_port}"
        match way:
            case device if device in DEVICES:
                return f"{broker}/pump", {"device": device}
            case "mqtt":
                return f"{broker}/office", {}
            case binding:
                address = self._addresses.grpc if binding == "grpc" else self._addresses.http
                return f"agent+{binding}://{address.partition('//')[2]}/office", {}
