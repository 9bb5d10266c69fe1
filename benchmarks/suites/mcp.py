"""An MCP tool call in each revision, beside fastmcp."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterator

import httpx2

from benchmarks import drivers
from benchmarks.drivers import PAIR, HttpConnection
from benchmarks.harness import Bench, Driver, Lane, Process, Row, expect
from benchmarks.suites.start import MCP_CALL, MCP_HEADERS, fastmcp

_OLD = "2025-11-25"


async def measure(bench: Bench) -> AsyncIterator[Row]:
    servers = [await bench.ours("--mcp", "--no-tls", target="benchmarks.apps.smallest"), await fastmcp(bench)]
    lanes = [await drivers.http(bench, server, "/mcp", MCP_CALL, _check, MCP_HEADERS) for server in servers]
    own, peer = await bench.compare(*lanes)
    yield Row.of_cpu("MCP `add(a, b)`, revision 2026-07-28", own, "fastmcp", peer, 0.5)

    lanes = [
        Lane(server, [await _in_session(bench, server) for _ in range(drivers.CONNECTIONS)])
        for server in servers
    ]
    own, peer = await bench.compare(*lanes)
    yield Row.of_cpu(f"MCP `add(a, b)`, revision {_OLD}", own, "fastmcp", peer, 0.5)


def _check(reply: bytes) -> int:
    expect(b'"structuredContent":{"result":3}' in reply, True)
    return 1


async def _in_session(bench: Bench, server: Process) -> Driver:
    url, headers = f"http://127.0.0.1:{server.port}/mcp", {"accept": MCP_HEADERS["accept"]}
    hello = {"protocolVersion": _OLD, "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
    async with httpx2.AsyncClient(trust_env=False, verify=False) as http:  # no TLS, so load no certificates
        begun = await http.post(
            url, json=MCP_CALL | {"method": "initialize", "params": hello}, headers=headers
        )
        headers |= {"mcp-session-id": begun.headers["mcp-session-id"], "mcp-protocol-version": _OLD}
        await http.post(url, json={"jsonrpc": "2.0", "method": "notifications/initialized"}, headers=headers)
    connection = await HttpConnection.open(bench, server)
    numbers = itertools.count(2)

    async def call() -> int:
        message = MCP_CALL | {"id": next(numbers), "params": {"name": "add", "arguments": PAIR}}
        return _check(await connection.exchange(connection.request("/mcp", message, headers)))

    return call
