"""Real servers that share a store, under SIGKILL. On every store."""

import asyncio
import random
from collections import Counter

from agentserve.tasks.record import KIND as TASK
from agentserve.tasks.record import Task
from agentserve.tasks.schedules.record import KIND, StoredSchedule
from tests.support.waiting import until
from tests.support.wires.http import http_client

APP = """
import os, random, signal
from agentserve import Agent, APIKeys, Schedule
from agentserve.tasks.repository import TaskRepository

clock = Agent("clock", auth=APIKeys({"ann": "ann"}))
ticks = [Schedule(every=0.5, params={"number": n}, overlap="allow") for n in range(2)]

@clock.skill(task=True, idempotent=True, schedule=ticks, schedulable=True)
async def tick(number: int) -> int:
    return number

# A kill from outside seldom lands just before or after the write that makes a task.
chance, write = random.Random(os.environ["SEED"]), TaskRepository.write

async def dying(self, change):
    at_risk = change.task.revision == 0 and change.task.principal["subject"] == "ann" and os.path.exists("storm")
    fate = chance.choice(["before", "after", *[None] * 18]) if at_risk else None
    written = fate == "before" or await write(self, change)
    if fate:
        os.kill(os.getpid(), signal.SIGKILL)
    return written

TaskRepository.write = dying
"""


async def test_every_firing_makes_exactly_one_task(run, store_url, open_store, tmp_path):
    (tmp_path / "clock_app.py").write_text(APP)
    flags = ["--no-tls", "--no-grpc", "--no-unix", "--store", store_url, "--lease", 1, "--task-attempts", 100]
    chance, store = random.Random(18), await open_store()

    def start():
        return run("clock_app", *flags, env={"SEED": str(chance.random())})

    async def tasks():
        return [Task.decode(record.body) async for record in store.scan(TASK)]

    async def schedules():
        return {record.id: StoredSchedule.decode(record) async for record in store.scan(KIND)}

    servers = [start() for _ in range(3)]
    for server in servers:
        await asyncio.to_thread(server.ready)
    async with http_client(servers[0]) as web:
        for number in range(40):
            asked = {"params": {"number": number}, "at": await store.now() + 3600}
            (await web.post("/-/schedules", json=asked, headers={"x-api-key": "ann"})).raise_for_status()
    # They are brought forward only now, so that a slow machine cannot find one in the past, or fire it in calm.
    (tmp_path / "storm").touch()
    once = [one for one in (await schedules()).values() if not one.declared]
    for number, schedule in enumerate(once):
        schedule.next = await store.now() + number / 8
        schedule.timing = schedule.timing._replace(at=schedule.next)
        assert await store.write(schedule.saving())

    def revive():
        for place, server in enumerate(servers):
            if server.process.poll() is not None:
                servers[place] = start()

    async def made(count):
        revive()
        return sum(task.principal["subject"] == "ann" for task in await tasks()) >= count

    for count in (8, 20, 32):
        await until(lambda count=count: made(count), timeout=120)
        chance.choice(servers).kill()
    (tmp_path / "storm").unlink()

    async def spent():
        revive()
        return all(one.declared or one.next is None for one in (await schedules()).values())

    await until(spent, timeout=120)
    for server in servers:
        server.kill()
    found, stored = {task.id: task for task in await tasks()}, await schedules()
    firings = Counter((task.labels["schedule"], task.labels["schedule.due"]) for task in found.values())
    assert set(firings.values()) == {1}
    counts = Counter(schedule for schedule, _ in firings)
    assert [counts[one.id] for one in once] == [1] * 40
    assert len(stored) == 42 and all(one.task in found and not one.skipped for one in stored.values())
