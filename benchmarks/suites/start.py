"""From launch to the first answer, and memory when idle, beside fastmcp.

Each runs in an environment of its own, which `scripts/benchmark` makes: libraries import whatever optional
packages they find, and so would be charged for each other's.
"""

from __future__ import annotations

import asyncio
import dataclasses
import math
import ssl
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

from benchmarks.drivers import PAIR, HttpConnection
from benchmarks.harness import Bench, Process, Row, expect, free_port

_REVISION = "2026-07-28"
MCP_CALL = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "tools/call",
    "params": {
        "name": "add",
        "arguments": PAIR,
        "_meta": {
            "io.modelcontextprotocol/protocolVersion": _REVISION,
            "io.modelcontextprotocol/clientCapabilities": {},
        },
    },
}
MCP_HEADERS = {
    "accept": "application/json, text/event-stream",
    "mcp-protocol-version": _REVISION,
    "mcp-method": "tools/call",
    "mcp-name": "add",
}


async def fastmcp(bench: Bench) -> Process:
    port = free_port()
    return await bench.start("-m", "benchmarks.apps.on_fastmcp", port, port=port)


async def measure(bench: Bench) -> AsyncIterator[Row]:
    rounds = []
    for _ in range(math.ceil(bench.rounds / 4)):  # a start takes longer than a round
        samples: list[float] = []
        for first_answer, environment in ((_ours, ".venv-plain"), (_fastmcp, ".venv-fastmcp")):
            async with AsyncExitStack() as stack:
                began = time.perf_counter()
                server = await first_answer(dataclasses.replace(bench.within(environment), stack=stack))
                samples.append((time.perf_counter() - began) * 1e3)
                await asyncio.sleep(1)
                samples.append(server.megabytes())
        rounds.append(samples)
    own_time, own_memory, peer_time, peer_memory = map(statistics.median, zip(*rounds, strict=True))
    yield Row(
        "Start to first answer, all five transports", own_time, "fastmcp", peer_time, "ms", at_most=0.39
    )
    yield Row("Idle memory", own_memory, "fastmcp", peer_memory, "MB", at_most=0.86)


async def _ours(bench: Bench) -> Process:
    """A first start, so it makes its certificates and its database too."""
    server = await bench.ours(target="benchmarks.apps.smallest")
    connection = await HttpConnection.open(
        bench, server, ssl.create_default_context(cafile=server.state / "ca.pem")
    )
    expect(await connection.exchange(connection.request("/smallest/add", PAIR)), b"3")
    return server


async def _fastmcp(bench: Bench) -> Process:
    server = await fastmcp(bench)
    connection = await HttpConnection.open(bench, server)
    expect(
        b'"result":3' in await connection.exchange(connection.request("/mcp", MCP_CALL, MCP_HEADERS)), True
    )
    return server
