"""Tasks that sleep, or wait for signals, approvals and children, on real servers that are killed and replaced."""

import asyncio
import itertools
import random
import time
from collections import Counter

import pytest

from agentserve.tasks.record import KIND, Task
from tests.support.faults import Fleet, Report, judge_runs
from tests.support.waiting import until
from tests.support.waiting_app import CHILDREN, WRITES, children_of

pytestmark = pytest.mark.slow

PARK_AFTER = 0.2
SLEEPS = [0.1, 1.0]  # one in memory, and one parked
ITEMS = 5
HOUR = 3600


def fleet_of(folder, size, store, park_after, lease=1):
    fleet = Fleet(folder, size, store, lease, app="waiting_app")
    fleet.flags += ["--park-after", park_after]
    fleet.http.headers["x-api-key"] = "ann"
    return fleet


async def stored(store):
    return {record.id: Task.decode(record.body) async for record in store.scan(KIND)}


async def send(fleet, task_id, item, server=None):
    headers = {"idempotency-key": f"item-{item}"}
    body = {"name": "item", "data": item}
    response = await fleet.request("POST", f"/tasks/{task_id}/signal", server, json=body, headers=headers)
    assert response.status_code == 200, response.text


async def result(fleet, task_id):
    task = await fleet.outcome(task_id, time.monotonic() + 90)
    assert task and task["status"] == "succeeded", task
    events = await fleet.events(task_id)
    assert [event["seq"] for event in events] == list(range(1, task["seq"] + 1))
    return task["result"]


async def retire(fleet, server):
    fleet.live.remove(server)
    assert await asyncio.to_thread(server.stop) == 0


def judged(fleet):
    judge_runs(report := Report(), fleet.notes())
    assert not report.faults
    assert [server.stderr for server in fleet.started if "Traceback" in server.stderr] == []
    return report


class Callers:
    """Each method starts a task, sees it through and checks its result."""

    def __init__(self, fleet, store, chance):
        self.fleet, self.store, self.chance = fleet, store, chance
        self.numbers = itertools.count()
        self.parents = []

    async def one_of_each(self):
        await asyncio.gather(self.sleeper(), self.listener(), self.parent())

    async def sleeper(self):
        number = next(self.numbers)
        task_id = await self.fleet.submit("sleeper", number, sleeps=SLEEPS)
        self.check_sleeps(await result(self.fleet, task_id), number)

    async def listener(self):
        number = next(self.numbers)
        chance = random.Random(self.chance.random())
        task_id = await self.fleet.submit("listener", number)

        async def parked():
            await asyncio.sleep(0.05)
            return Task.decode((await self.store.get(KIND, task_id)).body).parked

        for item in range(ITEMS):
            if item % 2:  # the others come early, or while it wakes or works
                await until(parked, "the listener to be parked", timeout=90)
            await asyncio.sleep(chance.uniform(0, PARK_AFTER / 2))
            await asyncio.gather(send(self.fleet, task_id, item), send(self.fleet, task_id, item))
            await send(self.fleet, task_id, chance.randint(0, item))  # a repeat that comes late
        await send(self.fleet, task_id, None)
        assert (await result(self.fleet, task_id))["items"] == list(range(ITEMS))

    async def parent(self):
        number = next(self.numbers)
        self.parents.append(task_id := await self.fleet.submit("parent", number, sleeps=SLEEPS))
        for child, outcome in zip(children_of(number), await result(self.fleet, task_id), strict=True):
            self.check_sleeps(outcome, child)

    def check_sleeps(self, outcome, number):
        assert outcome["number"] == number
        for seconds, (before, after) in zip(SLEEPS, itertools.pairwise(outcome["times"]), strict=True):
            assert after - before >= seconds, "a sleep was cut short"


@pytest.mark.timeout(400)
async def test_under_kills_every_sleep_ends_every_signal_is_taken_once_and_every_child_runs_once(
    tmp_path, store_url, open_store
):
    chance = random.Random(18)
    # The other side of each write is met on the other store.
    sides = itertools.cycle(["before", "after"] if store_url.startswith("redis") else ["after", "before"])
    faults = [*(f"die.{name}.{next(sides)}" for name in WRITES), "kill", "kill", "stop", "stop"]
    chance.shuffle(faults)

    async with fleet_of(tmp_path, 3, store_url, PARK_AFTER) as fleet, asyncio.TaskGroup() as group:
        callers = Callers(fleet, await open_store(), chance)

        async def die_at(order):
            order.touch()
            while order.exists():
                wave = group.create_task(callers.one_of_each())
                await until(lambda wave=wave: wave.done() or not order.exists(), order.name, timeout=120)
            [dead] = await until(lambda: [each for each in fleet.live if each.process.poll() is not None])
            fleet.kill(dead)

        replacing = group.create_task(asyncio.sleep(0))
        for fault in faults:
            if fault.startswith("die"):
                await replacing
                await die_at(tmp_path / fault)
            else:
                group.create_task(callers.one_of_each())
                await replacing
                await asyncio.sleep(chance.uniform(0, PARK_AFTER))
                victim = chance.choice(fleet.live)
                fleet.kill(victim) if fault == "kill" else await retire(fleet, victim)
            replacing = group.create_task(fleet.add())

    tasks = (await stored(callers.store)).values()
    waves = len(callers.parents)
    assert Counter(task.parent for task in tasks) == {None: 3 * waves} | dict.fromkeys(
        callers.parents, CHILDREN
    )
    assert {task.status for task in tasks} == {"succeeded"}
    assert [task.signals for task in tasks if task.signals] == [{"item": [ITEMS + 1] * 2}] * waves
    judged(fleet)
    steps = {(note.number, note.step) for note in fleet.notes() if note.what == "began"}
    assert len(steps) == waves * ((1 + CHILDREN) * (1 + len(SLEEPS)) + 1 + ITEMS)


@pytest.mark.parametrize("parked", [True, False], ids=["parked", "in memory"])
async def test_waits_hold_through_a_rolling_deploy(tmp_path, store_url, open_store, parked):
    async with fleet_of(tmp_path, 2, store_url, PARK_AFTER if parked else 2 * HOUR, lease=15) as fleet:
        store, (first, second) = await open_store(), fleet.live
        sleepers = [await fleet.submit("sleeper", n, fleet.live[n], sleeps=[HOUR]) for n in range(2)]
        listeners = [await fleet.submit("listener", 2 + n, fleet.live[n]) for n in range(2)]
        approvals = [await fleet.submit("approved", 4 + n, fleet.live[n % 2]) for n in range(3)]
        parent = await fleet.submit("parent", 7, sleeps=[HOUR])

        async def waits():
            """What each task waits for, once they all do."""
            tasks = await stored(store)
            unfinished = [task for task in tasks.values() if not task.finished]
            resting = all(task.parked if parked else task.idle and task.lease for task in unfinished)
            found = {task.id: task.question or task.waiting for task in unfinished}
            return len(tasks) == 8 + CHILDREN and resting and all(found.values()) and found

        async def approve(task_id, server):
            answer = {"question": before[task_id].id, "data": True}
            path, headers = f"/tasks/{task_id}/answer", {"x-api-key": "meg"}
            (await fleet.request("POST", path, server, json=answer, headers=headers)).raise_for_status()
            return await result(fleet, task_id)

        async def signal_each(item, server):
            for task_id in listeners:
                await send(fleet, task_id, item, server)

        before = await until(waits, timeout=90)
        await signal_each(0, first)
        fleet.minor = 1
        new = await fleet.add()
        await signal_each(1, new)
        assert (await approve(approvals[0], new))["by"] == "meg"
        await retire(fleet, first)
        await signal_each(2, second)
        assert (await approve(approvals[1], second))["by"] == "meg"
        await asyncio.gather(fleet.add(), retire(fleet, second))

        after = await until(waits, timeout=90)
        for task_id in before.keys() - {*approvals[:2], parent}:  # the parent shows any one of its children
            assert after[task_id] == before[task_id]
        await signal_each(2, new)  # its key is known to every version
        await signal_each(None, new)
        for task_id in listeners:
            assert await result(fleet, task_id) == {"items": [0, 1, 2], "minor": 1}
        assert await approve(approvals[2], new) == {"by": "meg", "minor": 1}
        for server in fleet.live:
            (await fleet.request("POST", "/faults/skip", server, json={"seconds": HOUR})).raise_for_status()
        slept = [*[await result(fleet, task_id) for task_id in sleepers], *await result(fleet, parent)]
        assert [(each["number"], each["minor"]) for each in slept] == [
            (n, 1) for n in (0, 1, *children_of(7))
        ]
    assert len(await stored(store)) == 8 + CHILDREN
    assert not judged(fleet).counts["unfinished steps run again"]
