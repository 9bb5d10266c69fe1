"""Durable tasks on SQLite: `python -m benchmarks.tasks`. Give --folder a place on the disk to be measured."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop

from agentserve.core.calls import Event
from agentserve.core.principals import owner_of
from agentserve.storage.sqlite.store import SqliteStore
from agentserve.tasks import lifecycle
from agentserve.tasks.record import Change, Policy, Task, new_task_id
from benchmarks.apps import durable
from benchmarks.drivers import HttpConnection
from benchmarks.harness import Bench, Driver, Lane, Process, expect

CALLERS = 32
SAMPLES = 200
WAIT = {"prefer": "wait=200"}


async def serve(bench: Bench, store: Path) -> Process:
    return await bench.ours("--no-tls", "--store", store, target=durable.__name__)


async def get(connection: HttpConnection, path: str) -> bytes:
    return await connection.exchange(connection.request(path, None, WAIT).replace(b"POST", b"GET", 1))


async def accepted(connection: HttpConnection, request: bytes) -> bytes:
    """The body of a 202."""
    connection.writer.write(request)
    head = await connection.reader.readuntil(b"\r\n\r\n")
    expect(head[:12], b"HTTP/1.1 202")
    return await connection.reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))


def fsync_ms(folder: Path) -> float:
    times = []
    with open(folder / "probe", "wb", buffering=0) as file:
        for _ in range(SAMPLES):
            file.write(bytes(4096))
            start = time.perf_counter()
            os.fsync(file.fileno())
            times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


async def start_delays(connection: HttpConnection) -> list[float]:
    request, delays = connection.request("/bench", {}, WAIT), []
    for _ in range(SAMPLES):
        sent = time.time()
        delays.append(1000 * (float(await connection.exchange(request)) - sent))
    return delays


async def submit_under_load(bench: Bench, server: Process) -> None:
    """The tasks run meanwhile, so the CPU time is that of a task's whole life."""
    latest = b""

    def driver(connection: HttpConnection) -> Driver:
        request = connection.request("/bench", {})

        async def submit() -> int:
            nonlocal latest
            latest = await accepted(connection, request)
            return 1

        return submit

    connections = [await HttpConnection.open(bench, server) for _ in range(CALLERS)]
    [figures] = await bench.compare(Lane(server, [driver(connection) for connection in connections]))
    ended = time.perf_counter()
    last = json.loads(await get(connections[0], f"/tasks/{json.loads(latest)['id']}"))
    expect(last["status"], "succeeded")
    print(
        f"{CALLERS} callers: {figures.rate:,.0f} durable 202s a second, {figures.cpu:.0f} µs of CPU a task; "
        f"the last had run {1000 * (time.perf_counter() - ended):.0f} ms later"
    )


def finished_task() -> Change:
    now = time.time()
    task = Task(new_task_id(), "bench", "0.1.0", "began", now, now, owner_of(durable.CALLER), revision=1)
    change = Change(task)
    lifecycle.enqueue(change)
    lifecycle.finish(change, Event.of("result", now), Policy())
    return change


async def fill(path: Path, count: int) -> list[str]:
    store = SqliteStore(path)
    await store.open()
    ids: list[str] = []
    while len(ids) < count:
        changes = [finished_task() for _ in range(min(1000, count - len(ids)))]
        await store.write(*(write for change in changes for write in change.writes()))
        ids += [change.task.id for change in changes]
    await store.close()
    return ids


def is_the_task(body: bytes, task_id: str) -> bool:
    return b'"id":"%b"' % task_id.encode() in body


def is_a_page(body: bytes, cursor: str) -> bool:
    """Only the last page may be short."""
    full = body.count(b'"succeeded"') == 50
    return not is_the_task(body, cursor) and (full or b'"next":null' in body)


async def read_as_the_store_grows(bench: Bench, sizes: Sequence[int]) -> None:
    paths = [bench.folder / f"{size}.db" for size in sizes]
    stored = [await fill(path, size) for path, size in zip(paths, sizes, strict=True)]
    servers = [await serve(bench, path) for path in paths]

    async def lane(server: Process, ids: list[str], route: str, right: Callable[[bytes, str], bool]) -> Lane:
        connection, turn = await HttpConnection.open(bench, server), 0

        async def read() -> int:
            nonlocal turn
            turn += 7919  # a prime, so that reads fall all over the store
            task_id = ids[turn % len(ids)]
            expect(right(await get(connection, route + task_id), task_id), True)
            return 1

        return Lane(server, [read])

    for what, route, right in (("poll", "/tasks/", is_the_task), ("page of 50", "/tasks?cursor=", is_a_page)):
        lanes = [await lane(server, ids, route, right) for server, ids in zip(servers, stored, strict=True)]
        for size, figures in zip(sizes, await bench.compare(*lanes), strict=True):
            print(f"{size:,} stored: {what} {figures.p50:.2f} ms")


async def measure(folder: Path, rounds: int, seconds: float, sizes: Sequence[int]) -> None:
    print(f"fsync of 4 kB: {fsync_ms(folder):.2f} ms")
    async with AsyncExitStack() as stack:
        bench = Bench(stack, folder, rounds, seconds)
        server = await serve(bench, folder / "load.db")
        cuts = statistics.quantiles(await start_delays(await HttpConnection.open(bench, server)), n=100)
        print(f"submit to start: median {cuts[49]:.1f} ms, 99th percentile {cuts[98]:.1f} ms")
        await submit_under_load(bench, server)
    async with AsyncExitStack() as stack:
        await read_as_the_store_grows(Bench(stack, folder, rounds, seconds / 4), sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of a round")
    parser.add_argument("--stored", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--folder", type=Path, default=Path())
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder.absolute()) as folder:
        uvloop.run(measure(Path(folder), options.rounds, options.seconds, options.stored))


if __name__ == "__main__":
    main()
