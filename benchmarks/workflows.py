"""What waiting costs, on each store: python -m benchmarks.workflows [RUN ...]

sleepers  the memory and idle CPU of one warmed worker, before and after many tasks have gone to sleep
lateness  how long after its time a lone sleep ends, in memory and after being parked
children  the CPU and time of a parent with many children, against one with a tenth as many

Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import contextlib
import random
import statistics
import time
from collections.abc import AsyncIterator
from typing import Any

from agentserve.storage.open import choose_store
from agentserve.tasks.repository import TaskRepository
from benchmarks.apps import waiting
from benchmarks.harness import expect
from benchmarks.queues import Bench, cpu_seconds, many, parser_for, run_on_stores, serving
from benchmarks.steadiness.rig import megabytes

MOST_MEGABYTES = 20
MOST_IDLE_SHARE = 0.005  # of a core, which is what two looks at one idle worker can differ by
MOST_LATENESS = 0.05
MOST_RATIO = 11

WARMING = 1000
BATCH = 5000  # fewer than one caller may queue
DAY = 24 * 3600


@contextlib.asynccontextmanager
async def reading(bench: Bench) -> AsyncIterator[TaskRepository]:
    """No operation tells whether a task is parked."""
    store = choose_store(bench.store, lambda: bench.server.folder)
    await store.open()
    try:
        yield TaskRepository(store)
    finally:
        await store.close()


async def put_to_sleep(bench: Bench, count: int) -> list[Any]:
    """Returns when no task is queued or held."""
    tasks = await many(count, lambda _: bench.post("a", "sleeper", seconds=DAY))
    async with reading(bench) as repository:
        while await repository.queues() or await repository.count("leased"):
            await asyncio.sleep(0.2)
    return tasks


async def at_rest(bench: Bench, seconds: float) -> tuple[float, float]:
    """Megabytes, and the share of a core."""
    await asyncio.sleep(2)
    before = cpu_seconds(bench)
    await asyncio.sleep(seconds)
    return megabytes(bench.server), (cpu_seconds(bench) - before) / seconds


async def sleepers(store: str, options: argparse.Namespace) -> bool:
    async with serving(store, app=waiting) as bench:
        warming = await put_to_sleep(bench, WARMING)
        await many(
            WARMING, lambda n: bench.http.delete(f"/tasks/{warming[n]['id']}", headers={"x-caller": "a"})
        )
        memory_before, idle_before = await at_rest(bench, options.idle)
        began = cpu_seconds(bench)
        for done in range(0, options.sleepers, BATCH):
            last = (await put_to_sleep(bench, min(BATCH, options.sleepers - done)))[-1]
        cost = (cpu_seconds(bench) - began) / options.sleepers
        memory, idle = await at_rest(bench, options.idle)
        async with reading(bench) as repository:
            expect(await repository.count("timer"), options.sleepers)
            expect((task := await repository.load(last["id"])) and task.parked, True)
    print(
        f"sleepers on {store}: {options.sleepers:,} took the worker from {memory_before:.1f} to {memory:.1f} MB, "
        f"and from {idle_before:.2%} to {idle:.2%} of a core when idle; {1000 * cost:.1f} ms of CPU each to park"
    )
    return memory - memory_before < MOST_MEGABYTES and idle - idle_before < MOST_IDLE_SHARE


async def lateness(store: str, options: argparse.Namespace) -> bool:
    chance, held = random.Random(1), True
    async with serving(store, "--park-after", 1, app=waiting) as bench:
        for where, seconds, attempts in (("in memory", 0.1, 1), ("parked", 3, 2)):
            late = []
            for _ in range(options.sleeps):
                # Of many lengths, so that they do not keep step with the worker's looks at the store.
                task = await bench.post("a", "lateness", seconds=seconds + chance.uniform(0, 0.25))
                late.append(await bench.result("a", task, 60))
                ended = await bench.http.get(f"/tasks/{task['id']}", headers={"x-caller": "a"})
                expect(ended.json()["attempt"], attempts)
            print(
                f"lateness on {store}, {where}: {1000 * min(late):.1f} to {1000 * max(late):.1f} ms, "
                f"median {1000 * statistics.median(late):.1f} ms, in {options.sleeps} sleeps"
            )
            held = held and 0 <= min(late) <= max(late) < MOST_LATENESS
    return held


async def cost_of(bench: Bench, skill: str, count: int, parents: int) -> tuple[float, float]:
    """The seconds of CPU and of time for each of these parents, which run one after another."""
    cpu, began = cpu_seconds(bench), time.monotonic()
    for _ in range(parents):
        task = await bench.post("a", skill, children=count)
        expect(await bench.result("a", task, 270), sum(range(count)))
    return (cpu_seconds(bench) - cpu) / parents, (time.monotonic() - began) / parents


async def children(store: str, options: argparse.Namespace) -> bool:
    few, held = options.children // 10, True
    async with serving(store, app=waiting) as bench:
        for skill in ("in_turn", "gathered"):
            await cost_of(bench, skill, few, 1)
            rounds = [
                (*await cost_of(bench, skill, few, 10), *await cost_of(bench, skill, 10 * few, 1))
                for _ in range(options.rounds)
            ]
            few_cpu, few_time, cpu, took = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"children on {store}, {skill}: {10 * few:,} cost {cpu / few_cpu:.1f} times the CPU of {few:,} "
                f"({cpu:.2f} s and {few_cpu:.2f} s), and {took / few_time:.1f} times as long "
                f"({took:.2f} s and {few_time:.2f} s)"
            )
            held = held and max(cpu / few_cpu, took / few_time) <= MOST_RATIO
    return held


def main() -> None:
    runs = {"sleepers": sleepers, "lateness": lateness, "children": children}
    parser = parser_for(__doc__, runs)
    parser.add_argument("--sleepers", type=int, default=100_000)
    parser.add_argument("--idle", type=float, default=20, help="seconds over which idle CPU is measured")
    parser.add_argument("--sleeps", type=int, default=10, help="of each kind, for lateness")
    parser.add_argument("--children", type=int, default=1000, help="of the larger parent")
    parser.add_argument("--rounds", type=int, default=3, help="for children")
    run_on_stores(parser, runs)


if __name__ == "__main__":
    main()
