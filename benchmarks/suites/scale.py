"""Ten times the skills, the payload and the connections, and a second worker."""

from __future__ import annotations

import asyncio
import resource
import time
from collections.abc import AsyncIterator

from benchmarks import drivers
from benchmarks.apps.work import order
from benchmarks.drivers import PAIR
from benchmarks.harness import Bench, Process, Row, expect
from benchmarks.suites.http import FASTAPI

# Ten times the size may cost ten times as much, and the measurement is good to about a tenth.
LINEAR = 11
# A call should not pay for what it does not use.
FLAT = 1.25
WEBSOCKET_KB = 20
HANDSHAKE = (
    b"GET /ws HTTP/1.1\r\nhost: 127.0.0.1\r\nconnection: upgrade\r\nupgrade: websocket\r\n"
    b"sec-websocket-version: 13\r\nsec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


async def measure(bench: Bench) -> AsyncIterator[Row]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for part in (_skills, _payload, _workers, _connections):
        async for row in part(bench):
            yield row


async def _skills(bench: Bench) -> AsyncIterator[Row]:
    servers, starts = [], []
    for skills in (100, 1000):
        began = time.perf_counter()
        servers.append(await bench.ours("--no-tls", env={"BENCH_MORE_SKILLS": str(skills)}))
        starts.append((time.perf_counter() - began) * 1e3)
    few, many = servers
    yield Row("Start with 1,000 skills", starts[1], "100 skills", starts[0], "ms", at_most=LINEAR)
    yield Row(
        "Memory with 1,000 skills", many.megabytes(), "100 skills", few.megabytes(), "MB", at_most=LINEAR
    )
    small, large = await bench.compare(
        *[await drivers.http(bench, each, "/bench/add_99", PAIR, b"3") for each in servers]
    )
    yield Row.of_cpu("A call among 1,000 skills", large, "100 skills", small, FLAT)


async def _payload(bench: Bench) -> AsyncIterator[Row]:
    server = await bench.ours("--no-tls")
    lanes = [
        await drivers.http(
            bench, server, "/bench/forward", {"order": model.model_dump()}, model.model_dump_json().encode()
        )
        for model in (order(100), order(1000))
    ]
    small, large = await bench.compare(*lanes)
    yield Row.of_cpu("A 100 kB model", large, "10 kB", small, LINEAR)


async def _workers(bench: Bench) -> AsyncIterator[Row]:
    """With the large model, so that the load itself leaves the workers some of the machine."""
    model = order()
    body, reply = {"order": model.model_dump()}, model.model_dump_json().encode()
    servers = [await bench.ours("--no-tls", "--workers", workers) for workers in (1, 2)]
    one, two = await bench.compare(
        *[await drivers.http(bench, each, "/bench/forward", body, reply) for each in servers]
    )
    yield Row("Two workers, 10 kB calls", two.rate, "one worker", one.rate, "a second", figures=two)


async def _connections(bench: Bench) -> AsyncIterator[Row]:
    servers, grown, counts = [], [], (1000, 10_000)
    for count in counts:
        server = await bench.ours("--no-tls", "--stall-timeout", 600)  # these sockets answer no ping
        servers.append(server)
        grown.append(await _growth_for_websockets(bench, server, count))
    few, many = await bench.compare(
        *[await drivers.http(bench, each, "/bench/add", PAIR, b"3") for each in servers]
    )
    for server, count in zip(servers, counts, strict=True):
        if (held := server.process.num_fds()) < count:
            raise AssertionError(f"{count} WebSockets were opened, but the server has {held} descriptors")
    yield Row("Memory for 10,000 idle WebSockets", grown[1], "1,000", grown[0], "MB", at_most=LINEAR)
    yield Row.of_cpu("A call beside 10,000 idle WebSockets", many, "1,000", few, FLAT)
    fastapi = await bench.uvicorn(FASTAPI, "--ws", "websockets-sansio", "--ws-ping-timeout", 600)
    own = grown[1] * 1e3 / counts[1]
    peer = await _growth_for_websockets(bench, fastapi, 3000) * 1e3 / 3000
    yield Row("Memory for an idle WebSocket", own, "FastAPI", peer, "kB", at_most=WEBSOCKET_KB / peer)


async def _growth_for_websockets(bench: Bench, server: Process, count: int) -> float:
    before = server.megabytes()
    for _ in range(count // 100):
        await asyncio.gather(*(_idle_websocket(bench, server) for _ in range(100)))
    return server.megabytes() - before


async def _idle_websocket(bench: Bench, server: Process) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    bench.stack.callback(lambda: writer.transport.abort())  # holds the writer, which closes when collected
    writer.write(HANDSHAKE)
    expect((await reader.readuntil(b"\r\n\r\n"))[:12], b"HTTP/1.1 101")
