"""Starts servers on loopback, and measures their CPU time in interleaved rounds."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
_WARM_UP_SECONDS = 0.5
_given_ports: set[int] = set()

# Makes one or more calls, checks every reply, and returns how many it made.
Driver = Callable[[], Awaitable[int]]


@dataclass
class Process:
    process: psutil.Process
    port: int
    ports: Mapping[str, int] = field(default_factory=dict)
    unix: str = ""
    state: Path = Path()

    def family(self) -> list[psutil.Process]:
        """With its workers, but without a broker, which no peer is charged for either."""
        return [self.process, *(child for child in self.process.children() if child.name() != "mosquitto")]

    def cpu_seconds(self) -> float:
        return sum(sum(member.cpu_times()[:2]) for member in self.family())

    def megabytes(self) -> float:
        return sum(member.memory_info().rss for member in self.family()) / 1e6


@dataclass
class Lane:
    """`server` is the process whose CPU time is counted. The drivers run at once."""

    server: Process
    drivers: Sequence[Driver]


@dataclass
class Figures:
    cpu: float  # µs a call, over all the rounds
    rate: float  # calls a second
    p50: float  # ms for one turn of a driver
    p99: float


@dataclass
class Row:
    path: str
    ours: float
    peer_name: str
    peer: float
    unit: str = "µs"
    at_most: float | None = None
    at_least: float | None = None
    figures: Figures | None = None
    is_cost: bool = True  # and so may be charted

    @property
    def ratio(self) -> float:
        return self.ours / self.peer

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.ratio <= self.at_most
        return None if self.at_least is None else self.ratio >= self.at_least

    @classmethod
    def of_cpu(
        cls, path: str, ours: Figures, peer_name: str, peer: Figures, at_most: float | None = None
    ) -> Row:
        return cls(path, ours.cpu, peer_name, peer.cpu, at_most=at_most, figures=ours)


@dataclass
class Bench:
    """What it starts lasts until `stack` unwinds."""

    stack: AsyncExitStack
    folder: Path
    rounds: int
    seconds: float
    python: str = sys.executable

    def within(self, environment: str) -> Bench:
        """Starts its servers in that virtual environment, which `scripts/benchmark` makes."""
        return replace(self, python=str(ROOT / environment / "bin/python"))

    async def start(
        self, *arguments: object, port: int, env: Mapping[str, str] | None = None, stop: int = signal.SIGTERM
    ) -> Process:
        """Runs Python with `arguments`, and returns once it listens on `port`. The signal `stop` ends it."""
        log = self.folder / f"{port}.log"
        with log.open("w") as output:
            child = subprocess.Popen(
                [self.python, *map(str, arguments)],
                cwd=ROOT,
                env={**os.environ, "FASTMCP_CHECK_FOR_UPDATES": "off", **(env or {})},
                stdout=output,
                stderr=output,
            )
        self.stack.callback(child.wait)
        self.stack.callback(child.send_signal, stop)
        deadline = time.monotonic() + 120
        while not _listens(port) or ("agentserve" in arguments and "Try it" not in log.read_text()):
            if child.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{arguments} did not start:\n{log.read_text()}")
            await asyncio.sleep(0.005)
        return Process(psutil.Process(child.pid), port)

    async def ours(
        self, *flags: object, target: str = "benchmarks.apps.ours", env: Mapping[str, str] | None = None
    ) -> Process:
        """With default settings but for free ports, and `flags`."""
        port, ports = free_port(), {"grpc": free_port(), "mqtt": free_port()}
        state, unix = self.folder / f"state-{port}", self.folder / f"{port}.sock"
        places = ["--port", port, "--grpc-port", ports["grpc"], "--mqtt-port", ports["mqtt"], "--unix", unix]
        command = ["-m", "agentserve", "run", target, *places, "--state-dir", state, "--grace", 1, *flags]
        started = await self.start(*command, port=port, env=env)
        return Process(started.process, port, ports, str(unix), state)

    async def uvicorn(self, app: str, *flags: object, env: Mapping[str, str] | None = None) -> Process:
        """At its fastest: uvloop, httptools and no access log."""
        port = free_port()
        tuned = ["--loop", "uvloop", "--http", "httptools", "--no-access-log", "--no-proxy-headers"]
        patient = ["--timeout-keep-alive", 600, "--timeout-graceful-shutdown", 1]
        return await self.start(
            "-m", "uvicorn", app, "--port", port, *tuned, *patient, *flags, port=port, env=env
        )

    async def compare(self, *lanes: Lane) -> list[Figures]:
        """The lanes take short turns, so that a shared machine's changing speed falls on all alike."""
        for lane in lanes:
            await _Tally(lane).add_round(_WARM_UP_SECONDS)
        tallies = [_Tally(lane) for lane in lanes]
        for _ in range(self.rounds):
            for tally in tallies:
                await tally.add_round(self.seconds)
        return [tally.figures() for tally in tallies]


@dataclass
class _Tally:
    lane: Lane
    calls: int = 0
    cpu: float = 0
    elapsed: float = 0
    latencies: list[float] = field(default_factory=list)

    async def add_round(self, seconds: float) -> None:
        cpu, began = self.lane.server.cpu_seconds(), time.perf_counter()

        async def repeat(driver: Driver) -> None:
            while (now := time.perf_counter()) < began + seconds:
                made = await driver()
                self.calls += made
                self.latencies.append(time.perf_counter() - now)

        async with asyncio.timeout(seconds + 60):
            await asyncio.gather(*map(repeat, self.lane.drivers))
        self.elapsed += time.perf_counter() - began
        self.cpu += self.lane.server.cpu_seconds() - cpu

    def figures(self) -> Figures:
        times = sorted(self.latencies)
        p50, p99 = (times[len(times) * share // 100] * 1e3 for share in (50, 99))
        return Figures(self.cpu / self.calls * 1e6, self.calls / self.elapsed, p50, p99)


def free_port() -> int:
    """Never the same twice, since the system may offer again one that its taker has yet to bind."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            if (port := probe.getsockname()[1]) not in _given_ports:
                _given_ports.add(port)
                return port


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"expected {str(wanted)[:300]}, got {str(found)[:300]}")


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
