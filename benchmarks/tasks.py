"""Durable tasks on SQLite: `python -m benchmarks.tasks`. Give --folder a place on the disk to be measured."""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import uvloop

from agentserve import Agent, Principal, Server, skill
from agentserve.core.calls import Event
from agentserve.tasks import lifecycle
from agentserve.tasks.policy import Policy
from agentserve.tasks.record import Task, new_task_id, owner_of
from agentserve.tasks.sqlite.store import SqliteStore
from agentserve.tasks.store import Change

CALLER = Principal("caller")
CALLERS = 32
SAMPLES = 200


@skill(task=True)
async def began() -> float:
    return time.time()


async def identify(meta):
    return CALLER


def serve(folder, pipe):
    async def main():
        agent = Agent("bench", skills=[began], auth=identify)
        listeners = {"port": 0, "no_tls": True, "no_grpc": True, "no_unix": True, "mqtt": "off"}
        async with Server(agent, state_dir=folder, max_queued_tasks=10**6, **listeners) as server:
            pipe.send(int(server.addresses.http.rpartition(":")[2]))
            await asyncio.to_thread(pipe.recv)

    uvloop.run(main())


@contextlib.contextmanager
def server_in(folder):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(folder, theirs))
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        ours.send("stop")
        process.join()


@contextlib.asynccontextmanager
async def connection(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def request(method, path, status, extra=""):
        writer.write(
            f"{method} {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: 0\r\n{extra}\r\n".encode()
        )
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(head.partition(b"content-length: ")[2].partition(b"\r")[0]))
        if int(head[9:12]) != status:
            raise RuntimeError(f"{method} {path} gave {head[9:12]!r}: {body!r}")
        return body

    with contextlib.closing(writer):
        yield request


def fsync_ms(folder):
    times = []
    with open(folder / "probe", "wb", buffering=0) as file:
        for _ in range(SAMPLES):
            file.write(bytes(4096))
            start = time.perf_counter()
            os.fsync(file.fileno())
            times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


async def start_delays(port):
    delays = []
    async with connection(port) as request:
        for _ in range(SAMPLES):
            sent = time.time()
            delays.append(1000 * (float(await request("POST", "/bench", 200, "prefer: wait=30\r\n")) - sent))
    return delays


async def throughput(port, seconds):
    """202s a second, and tasks a second until the last of them has run."""
    start, accepted = time.perf_counter(), []

    async def caller():
        async with connection(port) as request:
            while time.perf_counter() < start + seconds:
                accepted.append(await request("POST", "/bench", 202))

    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    submitted = time.perf_counter()
    async with connection(port) as request:
        last = await request("GET", f"/tasks/{json.loads(accepted[-1])['id']}", 200, "prefer: wait=200\r\n")
    if json.loads(last)["status"] != "succeeded":
        raise RuntimeError(f"The last task did not succeed: {last!r}")
    return len(accepted) / (submitted - start), len(accepted) / (time.perf_counter() - start)


async def fill(folder, count):
    def finished():
        now = time.time()
        change = Change(
            Task(new_task_id(), "bench", "0.1.0", "began", now, now, owner_of(CALLER), revision=1)
        )
        lifecycle.enqueue(change)
        lifecycle.finish(change, Event.of("result", now), Policy())
        return change

    folder.mkdir()
    store = SqliteStore(folder / "tasks.db")
    await store.open(lambda task_id: None)
    ids = []
    while len(ids) < count:
        changes = [finished() for _ in range(min(1000, count - len(ids)))]
        await asyncio.gather(*map(store.write, changes))
        ids += [change.task.id for change in changes]
    await store.close()
    return ids


async def read_times(folder, sizes):
    """Median milliseconds to poll and to list at each size, taken in turns so that noise falls on all."""
    times = {size: ([], []) for size in sizes}
    async with contextlib.AsyncExitStack() as stack:
        stores = {}
        for size in sizes:
            ids = await fill(folder / str(size), size)
            port = stack.enter_context(server_in(folder / str(size)))
            stores[size] = (ids, await stack.enter_async_context(connection(port)))
        for sample in range(SAMPLES):
            for size, (ids, request) in stores.items():
                task_id = ids[sample * size // SAMPLES]
                paths = (f"/tasks/{task_id}", f"/tasks?cursor={task_id}")
                for path, taken in zip(paths, times[size], strict=True):
                    start = time.perf_counter()
                    await request("GET", path, 200)
                    taken.append(1000 * (time.perf_counter() - start))
    return {size: [statistics.median(taken) for taken in both] for size, both in times.items()}


async def measure(folder, seconds, sizes):
    print(f"fsync of 4 kB: {fsync_ms(folder):.2f} ms")
    with server_in(folder / "load") as port:
        cuts = statistics.quantiles(await start_delays(port), n=100)
        print(f"submit to start: median {cuts[49]:.1f} ms, 99th percentile {cuts[98]:.1f} ms")
        accepted, finished = await throughput(port, seconds)
        print(f"{CALLERS} callers: {accepted:,.0f} durable 202s a second; {finished:,.0f} run to their end")
    for size, (poll, page) in (await read_times(folder, sizes)).items():
        print(f"{size:,} stored: poll {poll:.2f} ms, page of 50 {page:.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--stored", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--folder", default=".")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        uvloop.run(measure(Path(folder), options.seconds, options.stored))


if __name__ == "__main__":
    main()
