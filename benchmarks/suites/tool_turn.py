"""A scripted pydantic-ai turn through `chat()`, beside the same agent on DBOS and on no engine."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator
from dataclasses import replace

from benchmarks import drivers
from benchmarks.apps.scripted import ANSWER, CALLS, QUESTION
from benchmarks.drivers import HttpConnection
from benchmarks.harness import Bench, Driver, Lane, Process, Row, expect
from benchmarks.suites.dbos import both_servers
from benchmarks.tasks import accepted, get

_TALKERS = 8
_FEWER_ROUNDS = 4  # since a turn for each of those outlasts a round


async def measure(bench: Bench) -> AsyncIterator[Row]:
    ours, theirs = await both_servers(bench, "tool_turn")
    question = {"message": QUESTION}
    own, streamed, whole, bare = await replace(bench, rounds=max(2, bench.rounds // _FEWER_ROUNDS)).compare(
        await talking(bench, ours),
        await drivers.http(bench, theirs, "/streamed", question, _check_turn, connections=_TALKERS),
        await drivers.http(
            bench, theirs, "/whole", question, json.dumps(ANSWER).encode(), connections=_TALKERS
        ),
        await drivers.http(bench, theirs, "/bare", question, _check_turn, connections=_TALKERS),
    )
    path = "A streamed pydantic-ai turn with two tool calls, through `chat()` on SQLite"
    yield Row.of_cpu(path, own, "DBOS", streamed, 0.5)
    yield Row.of_cpu(path, own, "DBOS, with nothing streamed", whole)
    yield Row.of_cpu(path, own, "FastAPI, with nothing stored", bare)


async def talking(bench: Bench, server: Process) -> Lane:
    """Each turn begins a conversation, and its events are followed as they come."""

    def driver(connection: HttpConnection) -> Driver:
        request = connection.request("/bench/chat", {"message": QUESTION})

        async def call() -> int:
            id = json.loads(await accepted(connection, request))["id"]
            return _check_turn(await get(connection, f"/tasks/{id}/events"))

        return call

    return Lane(server, [driver(await HttpConnection.open(bench, server)) for _ in range(_TALKERS)])


def _check_turn(reply: bytes) -> int:
    *events, last = map(json.loads, reply.splitlines())
    expect((last["event"], last["data"]), ("result", ANSWER))
    chunks = [event["data"] for event in events if event["event"] == "chunk"]
    parts = [chunk for chunk in chunks if isinstance(chunk, dict)]
    expect("".join(chunk for chunk in chunks if isinstance(chunk, str)), ANSWER)
    expect([(part["name"], part["arguments"]) for part in parts if part["type"] == "tool-call"], CALLS)
    expect(sum(part["type"] == "tool-result" for part in parts), len(CALLS))
    return 1
