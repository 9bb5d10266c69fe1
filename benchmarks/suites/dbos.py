"""A task of three steps, beside DBOS's. PostgreSQL's CPU is counted too."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

import psutil

from benchmarks.drivers import CONNECTIONS, HttpConnection
from benchmarks.harness import Bench, Driver, Lane, Process, Row, expect
from benchmarks.tasks import accepted, get
from tests.support.postgres_server import PostgresServer

# DBOS looks at its queue once a second, so a round has to be long.
_TASKS = 20  # for each caller, in a round
_FEWER_ROUNDS = 10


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
    bench = replace(bench, rounds=max(2, bench.rounds // _FEWER_ROUNDS))
    for measure_row in (_steps_on_sqlite, _steps_on_postgres):
        async with contextlib.AsyncExitStack() as stack:
            yield await measure_row(replace(bench, stack=stack))


async def both_servers(bench: Bench, app: str, postgres: str | None = None) -> list[Process]:
    """Ours and DBOS's, on SQLite unless `postgres` is a URL."""
    for name in [name for name in os.environ if name.startswith("DBOS")]:  # some turn Conductor on
        del os.environ[name]
    flags = ["--store", postgres] if postgres else []
    theirs = {"BENCH_DATABASE": postgres or f"sqlite:///{bench.folder}/{app}.db"}
    return [
        await bench.ours("--no-tls", *flags, target=f"benchmarks.apps.{app}"),
        await bench.uvicorn(f"benchmarks.apps.{app}_dbos:app", env=theirs),
    ]


async def _steps_on_sqlite(bench: Bench) -> Row:
    servers = await both_servers(bench, "three_steps")
    own, peer = await bench.compare(*[await counting(bench, server) for server in servers])
    return Row.of_cpu("A task of three steps, on SQLite", own, "DBOS", peer, 0.1)


async def _steps_on_postgres(bench: Bench) -> Row:
    postgres = bench.stack.enter_context(PostgresServer())
    expect(postgres.administer("SHOW fsync") + postgres.administer("SHOW synchronous_commit"), [("on",)] * 2)
    servers = [
        _WithDatabase(server.process, server.port, database=postgres.process.pid)
        for server in await both_servers(bench, "three_steps", postgres.url)
    ]
    own, peer = await bench.compare(*[await counting(bench, server) for server in servers])
    return Row.of_cpu("A task of three steps, on PostgreSQL", own, "DBOS", peer, 0.4)


async def counting(bench: Bench, server: Process) -> Lane:
    """Each caller submits its tasks, and then fetches and checks each result."""

    def driver(connection: HttpConnection) -> Driver:
        requests = [connection.request("/bench/count", {"number": number}) for number in range(_TASKS)]

        async def call() -> int:
            ids = [json.loads(await accepted(connection, request))["id"] for request in requests]
            for number, id in enumerate(ids):
                expect(json.loads(await get(connection, f"/tasks/{id}"))["result"], number + 3)
            return len(ids)

        return call

    return Lane(server, [driver(await HttpConnection.open(bench, server)) for _ in range(CONNECTIONS)])
