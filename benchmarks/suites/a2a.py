"""A2A's SendMessage over JSON-RPC, beside the SDK's default server."""

from __future__ import annotations

import json
import os
from collections.abc import AsyncIterator

from benchmarks.drivers import CONNECTIONS, PAIR, HttpConnection
from benchmarks.harness import Bench, Driver, Lane, Process, Row, expect

SDK = "benchmarks.apps.on_a2a_sdk:app"
PATH = "/a2a/bench"
_NEW_ID = "?" * 32


async def measure(bench: Bench) -> AsyncIterator[Row]:
    servers = [
        await bench.ours("--no-tls", "--a2a", target="benchmarks.apps.ours_a2a"),
        await bench.uvicorn(SDK),
    ]
    for path, skill in [
        ("A2A `add(a, b)`, as a message", "add"),
        ("A2A `add(a, b)`, as a task (ours on disk, theirs in memory)", "add_task"),
    ]:
        own, peer = await bench.compare(*[await _lane(bench, server, skill) for server in servers])
        yield Row.of_cpu(path, own, "a2a-sdk", peer, 0.5)


async def _lane(bench: Bench, server: Process, skill: str) -> Lane:
    message = {
        "messageId": _NEW_ID,
        "role": "ROLE_USER",
        "parts": [{"data": PAIR}],
        "metadata": {"skill": skill},
    }
    body = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}

    def driver(connection: HttpConnection) -> Driver:
        request = connection.request(PATH, body, {"a2a-version": "1.0"})

        async def call() -> int:
            # A repeated messageId would be answered from the record, without a run.
            reply = await connection.exchange(
                request.replace(_NEW_ID.encode(), os.urandom(16).hex().encode())
            )
            result = json.loads(reply)["result"]
            holder = result["message"] if skill == "add" else result["task"]["artifacts"][0]
            expect(holder["parts"][0]["data"], 3)
            return 1

        return call

    return Lane(server, [driver(await HttpConnection.open(bench, server)) for _ in range(CONNECTIONS)])
