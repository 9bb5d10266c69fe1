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
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack
from time import monotonic

import psutil

from benchmarks.apps import tokens
from benchmarks.drivers import HttpConnection
from benchmarks.harness import Bench, Figures, Process, Row, expect
from benchmarks.tasks import accepted
from tests.support.postgres_server import PostgresServer
from tests.support.redis_server import RedisServer

FEW, MANY = 200, 1000
MOST_RATIOS = {"SQLite": 2, "Redis": 3, "PostgreSQL": 3}
MOST_ADDED_MS = 100
_MANY_SECONDS = 5
_LEAD_SECONDS = 0.5
_PATIENCE = 120
_SSE = {"accept": "text/event-stream"}
_CHUNK = re.compile(rb'"event":"chunk",[^\n]*"data":"([^"]*)"')


class _Reader(asyncio.Protocol):
    """Only notes what comes and when, since it shares the machine with the server."""

    def __init__(self, seconds: list[float]) -> None:
        self.seconds = seconds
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
        dues = list(tokens.schedule(self.seconds))
        expect([text for _, text in found], ["Well,", *map(tokens.token, range(len(dues)))])
        return [at - zero - due for (at, _), due in zip(found[1:], dues, strict=True)]


async def measure(bench: Bench) -> AsyncIterator[Row]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for store in MOST_RATIOS:
        async with AsyncExitStack() as stack:
            async for row in on_store(dataclasses.replace(bench, stack=stack), store):
                yield row


async def on_store(bench: Bench, store: str) -> AsyncIterator[Row]:
    flags: list[object] = ["--no-tls", "--task-concurrency", MANY]
    plain, database = await bench.ours(*flags, target=tokens.__name__), None
    if store != "SQLite":
        service = RedisServer(bench.folder / "redis") if store == "Redis" else PostgresServer()
        flags += ["--store", bench.stack.enter_context(service).url]
        database = Process(psutil.Process(service.process.pid), service.port)
    worker = await bench.ours(*flags, target=tokens.__name__)

    turns = max(1, round(bench.rounds * bench.seconds))  # of a second, which the two servers take in turn
    lanes = {
        plain.port: await _open(bench, plain, "direct", FEW, range(0, 2 * turns, 2)),
        worker.port: await _open(bench, worker, "durable", FEW, range(1, 2 * turns, 2)),
    }
    (direct, durable), cpu = await _run(bench, lanes, [plain, worker, *filter(None, [database])])
    peer, path = (
        _figures(direct, cpu[0], turns),
        f"A token in a watched task on {store}, {FEW} streams, the worker's CPU",
    )
    yield Row.of_cpu(path, _figures(durable, cpu[1], turns), "a direct stream", peer, MOST_RATIOS[store])
    if database is not None:
        both = _figures(durable, cpu[1] + cpu[2], turns)
        yield Row.of_cpu(f"The same, with {store}'s own CPU", both, "a direct stream", peer)

    many = []
    for server, skill in ((plain, "direct"), (worker, "durable")):
        readers = await _open(bench, server, skill, MANY, range(_MANY_SECONDS))
        [delays], [spent] = await _run(bench, {server.port: readers}, [server])
        many.append(_figures(delays, spent, _MANY_SECONDS))
    peer, ours = many
    yield Row(
        f"p99 delay of a token on {store}, {MANY:,} watched tasks",
        ours.p99,
        "direct streams",
        peer.p99,
        "ms",
        at_most=1 + MOST_ADDED_MS / peer.p99,
        figures=ours,
    )


async def _open(bench: Bench, server: Process, skill: str, count: int, seconds: range) -> list[_Reader]:
    """The streams are out of step with each other, as those of different callers are."""
    chance, opening = random.Random(1), asyncio.Semaphore(32)

    async def one(offset: float) -> _Reader:
        reader = _Reader([second + offset for second in seconds])
        async with opening:
            connection = await HttpConnection.open(bench, server)
            path, params = f"/bench/{skill}", {"seconds": reader.seconds}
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

    async with asyncio.timeout(_PATIENCE):
        return await asyncio.gather(*(one(chance.random() / tokens.RATE) for _ in range(count)))


async def _run(
    bench: Bench, lanes: Mapping[int, list[_Reader]], counted: Sequence[Process]
) -> tuple[list[list[float]], list[float]]:
    """The delays of each port's tokens, and the CPU time of each process from the first token to the last."""
    readers = [reader for lane in lanes.values() for reader in lane]
    zero = monotonic() + _LEAD_SECONDS
    for server in counted:
        if server.port in lanes:
            connection = await HttpConnection.open(bench, server)
            await connection.exchange(connection.request("/bench/start", {"at": zero}))
    await asyncio.sleep(zero - _LEAD_SECONDS / 5 - monotonic())
    before = [process.cpu_seconds() for process in counted]
    last = zero + max(reader.seconds[-1] for reader in readers) + 1
    await asyncio.sleep(last + tokens.QUIET_SECONDS / 2 - monotonic())
    spent = [process.cpu_seconds() - cpu for process, cpu in zip(counted, before, strict=True)]
    async with asyncio.timeout(_PATIENCE):
        await asyncio.gather(*(reader.ended.wait() for reader in readers))
    return [sorted(delay for each in lane for delay in each.delays(zero)) for lane in lanes.values()], spent


def _figures(delays: list[float], cpu: float, seconds: float) -> Figures:
    p50, p99 = (delays[len(delays) * share // 100] * 1e3 for share in (50, 99))
    return Figures(cpu / len(delays) * 1e6, len(delays) / seconds, p50, p99)
