"""A task of three steps and a pydantic-ai turn, beside DBOS's. PostgreSQL's CPU is counted too."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

import psutil

from benchmarks import drivers
from benchmarks.apps.scripted import ANSWER, CALLS, QUESTION
from benchmarks.drivers import CONNECTIONS, HttpConnection
from benchmarks.harness import Bench, Lane, Process, Row, expect
from benchmarks.tasks import accepted, get
from tests.support.postgres_server import PostgresServer

# DBOS looks at its queue once a second, so a round has to be long.
_TASKS = 20  # for each caller, in a round
_FEWER_ROUNDS = 10
_TALKERS = 8


@dataclass
class _WithDatabase(Process):
    database: int = 0  # a process id

    def cpu_seconds(self) -> float:
        """A backend that has exited with its connection is in its parent's count."""
        root = psutil.Process(self.database)
        while True:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [root, *root.children()]
                total = sum(sum(member.cpu_times()[:4]) for member in family)
                if set(family) <= {root, *root.children()}:  # or one could be counted twice
                    return super().cpu_seconds() + float(total)
            expect(root.is_running(), True)


async def measure(bench: Bench) -> AsyncIterator[Row]:
    for name in [name for name in os.environ if name.startswith("DBOS")]:  # some turn Conductor on
        del os.environ[name]
    bench = replace(bench, rounds=max(2, bench.rounds // _FEWER_ROUNDS))
    for rows in (_steps_on_sqlite, _steps_on_postgres, _turn):
        async with contextlib.AsyncExitStack() as stack:
            for row in await rows(replace(bench, stack=stack)):
                yield row


async def _servers(bench: Bench, app: str, postgres: str | None = None) -> list[Process]:
    flags = ["--store", postgres] if postgres else []
    theirs = {"BENCH_DATABASE": postgres or f"sqlite:///{bench.folder}/{app}.db"}
    return [
        await bench.ours("--no-tls", *flags, target=f"benchmarks.apps.{app}"),
        await bench.uvicorn(f"benchmarks.apps.{app}_dbos:app", env=theirs),
    ]


async def _steps_on_sqlite(bench: Bench) -> list[Row]:
    servers = await _servers(bench, "three_steps")
    own, peer = await bench.compare(*[await counting(bench, server) for server in servers])
    return [Row.of_cpu("A task of three steps, on SQLite", own, "DBOS", peer, 0.1)]


async def _steps_on_postgres(bench: Bench) -> list[Row]:
    postgres = bench.stack.enter_context(PostgresServer())
    expect(postgres.administer("SHOW fsync") + postgres.administer("SHOW synchronous_commit"), [("on",)] * 2)
    servers = [
        _WithDatabase(server.process, server.port, database=postgres.process.pid)
        for server in await _servers(bench, "three_steps", postgres.url)
    ]
    own, peer = await bench.compare(*[await counting(bench, server) for server in servers])
    return [Row.of_cpu("A task of three steps, on PostgreSQL", own, "DBOS", peer, 0.4)]


async def counting(bench: Bench, server: Process) -> Lane:
    """Each caller submits its tasks, and then fetches and checks each result."""

    def driver(connection: HttpConnection) -> drivers.Driver:
        requests = [connection.request("/bench/count", {"number": number}) for number in range(_TASKS)]

        async def call() -> int:
            ids = [json.loads(await accepted(connection, request))["id"] for request in requests]
            for number, id in enumerate(ids):
                expect(json.loads(await get(connection, f"/tasks/{id}"))["result"], number + 3)
            return len(ids)

        return call

    return Lane(server, [driver(await HttpConnection.open(bench, server)) for _ in range(CONNECTIONS)])


async def _turn(bench: Bench) -> list[Row]:
    ours, theirs = await _servers(bench, "tool_turn")
    question = {"message": QUESTION}
    own, streamed, whole, bare = await replace(bench, seconds=5 * bench.seconds).compare(
        await talking(bench, ours),
        await drivers.http(bench, theirs, "/streamed", question, _check_turn, connections=_TALKERS),
        await drivers.http(
            bench, theirs, "/whole", question, json.dumps(ANSWER).encode(), connections=_TALKERS
        ),
        await drivers.http(bench, theirs, "/bare", question, _check_turn, connections=_TALKERS),
    )
    path = "A streamed pydantic-ai turn with two tool calls, through `chat()` on SQLite"
    return [
        Row.of_cpu(path, own, "DBOS", streamed, 0.5),
        Row.of_cpu(path, own, "DBOS, with nothing streamed", whole),
        Row.of_cpu(path, own, "FastAPI, with nothing stored", bare),
    ]


async def talking(bench: Bench, server: Process) -> Lane:
    """Each turn begins a conversation, and its events are followed as they come."""

    def driver(connection: HttpConnection) -> drivers.Driver:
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
