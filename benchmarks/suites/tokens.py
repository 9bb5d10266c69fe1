"""Streams of 20 tokens a second over SSE: a watched task against a direct call, on each store.

It needs two idle cores. A server that falls behind sends several tokens at once, which costs less, so a figure for
CPU counts only beside a delay that is well under the 50 ms between tokens.
"""

from __future__ import annotations

import asyncio
import dataclasses
import json
import random
import re
import resource
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from time import monotonic
from typing import NamedTuple

import psutil

from benchmarks.apps import tokens
from benchmarks.drivers import HttpConnection
from benchmarks.harness import Bench, Figures, Process, Row, expect
from benchmarks.tasks import accepted
from tests.support.postgres_server import PostgresServer
from tests.support.redis_server import RedisServer

FEW, MANY = 200, 1000
MOST_RATIOS = {"SQLite": 2, "Redis": 3, "PostgreSQL": 3}
MOST_DELAY_MS = 100
_DURABLE_SECONDS = 10  # each task renews its lease twice
_DIRECT_SECONDS = 3
_MANY_SECONDS = 5
_LEAD_SECONDS = 0.5
_PATIENCE = 120
_SSE = {"accept": "text/event-stream"}
_CHUNK = re.compile(rb'"event":"chunk",[^\n]*"data":"([^"]*)"')


class _Reader(asyncio.Protocol):
    """Only notes what comes and when, since it shares the machine with the server."""

    def __init__(self, offset: float, seconds: int) -> None:
        self.offset, self.seconds = offset, seconds
        self.reads: list[tuple[float, bytes]] = []
        self.begun, self.ended = asyncio.Event(), asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.reads.append((monotonic(), data))
        if b"Well," in data:
            self.begun.set()
        if data.endswith(b"0\r\n\r\n"):
            self.ended.set()

    def delays(self, zero: float) -> list[float]:
        """From when each token was due, so a server that holds up the skill is charged for that too."""
        found = [(at, text.decode()) for at, data in self.reads for text in _CHUNK.findall(data)]
        dues = list(tokens.schedule(self.offset, self.seconds))
        expect([text for _, text in found], ["Well,", *map(tokens.token, range(len(dues)))])
        return [at - zero - due for (at, _), due in zip(found[1:], dues, strict=True)]


class _Run(NamedTuple):
    delays: list[float]
    cpu: list[float]  # of the server, and then of its store if that is apart
    seconds: int

    def figures(self, with_store: bool = False) -> Figures:
        delays, cpu = sorted(self.delays), sum(self.cpu) if with_store else self.cpu[0]
        p50, p99 = (delays[len(delays) * share // 100] * 1e3 for share in (50, 99))
        return Figures(cpu / len(delays) * 1e6, len(delays) / self.seconds, p50, p99)


async def measure(bench: Bench) -> AsyncIterator[Row]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    plain = await bench.ours("--no-tls", target=tokens.__name__)
    crowd = (await _stream(bench, [plain], "direct", MANY, _MANY_SECONDS)).figures()
    for store, most_ratio in MOST_RATIOS.items():
        async with AsyncExitStack() as stack:
            counted = await _worker_on(dataclasses.replace(bench, stack=stack), store)
            # Before and after, so that a shared machine's changing speed falls on both alike.
            before = await _stream(bench, [plain], "direct", FEW, _DIRECT_SECONDS)
            few = await _stream(bench, counted, "durable", FEW, _DURABLE_SECONDS)
            after = await _stream(bench, [plain], "direct", FEW, _DIRECT_SECONDS)
            direct = _Run(before.delays + after.delays, [before.cpu[0] + after.cpu[0]], 2 * _DIRECT_SECONDS)
            path = f"A token in a watched task on {store}, {FEW} streams, the worker's CPU"
            yield Row.of_cpu(path, few.figures(), "a direct stream", direct.figures(), most_ratio)
            if len(counted) > 1:
                path = f"The same, with {store}'s own CPU"
                yield Row.of_cpu(path, few.figures(with_store=True), "a direct stream", direct.figures())

            ours = (await _stream(bench, counted, "durable", MANY, _MANY_SECONDS)).figures()
            path = f"p99 delay of a token on {store}, {MANY:,} watched tasks"
            # The whole delay counts, or direct streams that fall behind would excuse as much.
            most = MOST_DELAY_MS / crowd.p99
            yield Row(path, ours.p99, "direct streams", crowd.p99, "ms", most, figures=ours, is_cost=False)


async def _worker_on(bench: Bench, store: str) -> list[Process]:
    """The worker, and then the store's server if it has one."""
    flags: list[object] = ["--no-tls", "--task-concurrency", MANY]
    if store == "SQLite":
        return [await bench.ours(*flags, target=tokens.__name__)]
    service = RedisServer(bench.folder / "redis") if store == "Redis" else PostgresServer()
    worker = await bench.ours(
        *flags, "--store", bench.stack.enter_context(service).url, target=tokens.__name__
    )
    return [worker, Process(psutil.Process(service.process.pid), service.port)]


async def _stream(bench: Bench, counted: list[Process], skill: str, count: int, seconds: int) -> _Run:
    """The first of `counted` serves. CPU time is counted from the first token to the last."""
    async with AsyncExitStack() as stack, asyncio.timeout(_PATIENCE):
        bench = dataclasses.replace(bench, stack=stack)
        readers = await _open(bench, counted[0], skill, count, seconds)
        connection, zero = await HttpConnection.open(bench, counted[0]), monotonic() + _LEAD_SECONDS
        await connection.exchange(connection.request("/bench/start", {"at": zero}))
        await asyncio.sleep(zero - _LEAD_SECONDS / 5 - monotonic())
        before = [process.cpu_seconds() for process in counted]
        await asyncio.sleep(zero + seconds + tokens.QUIET_SECONDS / 2 - monotonic())
        spent = [process.cpu_seconds() - cpu for process, cpu in zip(counted, before, strict=True)]
        await asyncio.gather(*(reader.ended.wait() for reader in readers))
    return _Run([delay for reader in readers for delay in reader.delays(zero)], spent, seconds)


async def _open(bench: Bench, server: Process, skill: str, count: int, seconds: int) -> list[_Reader]:
    """The streams are out of step with each other, as those of different callers are."""
    chance, opening = random.Random(1), asyncio.Semaphore(32)

    async def one(offset: float) -> _Reader:
        reader = _Reader(offset, seconds)
        async with opening:
            connection = await HttpConnection.open(bench, server)
            path, params = f"/bench/{skill}", {"offset": offset, "seconds": seconds}
            request = connection.request(path, params, _SSE)
            if skill == "durable":
                task = json.loads(await accepted(connection, connection.request(path, params)))
                request = connection.request(f"/tasks/{task['id']}/events", None, _SSE)
                request = request.replace(b"POST", b"GET", 1)
            connection.writer.transport.set_protocol(reader)
            connection.writer.write(request)
            bench.stack.callback(connection.writer.close)  # holds the writer, which closes when collected
        await reader.begun.wait()
        return reader

    return await asyncio.gather(*(one(chance.random() / tokens.RATE) for _ in range(count)))
