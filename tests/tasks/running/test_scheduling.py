"""Slots, turns, caps and memory: one caller's tasks do not stop another's. Runs on every store."""

import asyncio
import threading
from typing import Annotated

import pytest

from agentserve import Context, Depends, Principal, SyncContext, skill
from agentserve.tasks.backlog import Backlog
from agentserve.tasks.queues import Account, Demand, Queue
from tests.support.waiting import until


async def by_name(meta):
    tenant, _, name = (meta.bearer or "").rpartition(".")
    return Principal(name, tenant=tenant or None) if name else None


def as_(caller):
    return {"authorization": f"Bearer {caller}"}


class Gate:
    """Tasks wait at it, and it lets one through at a time until it is opened."""

    def __init__(self):
        self.began, self._passes = [], asyncio.Semaphore(0)

        @skill(task=True)
        async def wait(who: str = "", padding: str = "") -> str:
            self.began.append(who)
            await self._passes.acquire()
            return who

        self.skill = wait

    async def let_one_through(self):
        count = len(self.began)
        self._passes.release()
        await until(lambda: len(self.began) > count, "the next task to begin")

    def open(self):
        for _ in range(1000):
            self._passes.release()


@pytest.fixture
def blocker():
    """A threading.Event that is set at the end, so that no thread outlives the test."""
    yield (event := threading.Event())
    event.set()


@skill(task=True)
async def quick(padding: str = "") -> str:
    return "done"


async def results(node, tasks, meta=None):
    found = [await node.settled(task, meta) for task in tasks]
    return [task["result"] or task["error"] or task["status"] for task in found]


@pytest.mark.parametrize("way", ["call", "submit", "through a direct call", "sync"])
async def test_parents_that_fill_the_slots_and_the_queue_still_get_their_children(node, way):
    gate = asyncio.Event()

    @skill
    async def relay(ctx: Context) -> str:
        return await ctx.call("quick")

    @skill(task=True)
    async def parent(ctx: Context) -> str:
        await gate.wait()
        if way == "submit":
            return await (await ctx.submit("quick")).result()
        return await ctx.call("quick" if way == "call" else "relay")

    @skill(task=True)
    def sync_parent(ctx: SyncContext) -> str:
        ctx.step("gate", gate.wait)
        return ctx.call("quick")

    one = await node(parent, sync_parent, relay, quick, task_concurrency=4, max_queued_tasks=4, max_calls=6)
    tasks = []
    for count in range(1, 9):
        tasks.append(await one.submit("sync_parent" if way == "sync" else "parent"))
        await until(lambda count=count: len(one.engine.worker.attempts) == min(count, 4))
    assert (await one.send("quick"))["status"] == 503
    gate.set()
    assert await results(one, tasks) == ["done"] * 8


async def test_a_skill_at_its_concurrency_reaches_its_own_descendants(node):
    @skill(task=True, concurrency=1)
    async def count(n: int, ctx: Context) -> int:
        return n and 1 + await ctx.call("count", {"n": n - 1})

    one = await node(count)
    assert await results(one, [await one.submit("count", n=3) for _ in range(2)]) == [3, 3]


async def test_tasks_that_wait_for_answers_hold_no_slot_and_no_call(node):
    @skill(task=True)
    async def ask(ctx: Context) -> str:
        return await ctx.ask("Well?")

    one = await node(ask, quick, task_concurrency=1, max_calls=4)
    assert await results(one, [await one.submit("ask") for _ in range(12)]) == ["input-required"] * 12
    assert await results(one, [await one.submit("quick")]) == ["done"]


@pytest.mark.parametrize("way", ["skill", "step", "dependency", "call"])
async def test_tasks_that_wait_for_threads_hold_no_slot_and_take_none_from_direct_calls(node, blocker, way):
    blocked = []

    def block() -> str:
        blocked.append(1)
        blocker.wait()
        return "done"

    @skill(task=True)
    async def in_step(ctx: Context) -> str:
        return await ctx.step("block", block)

    @skill(task=True)
    async def in_dependency(done: Annotated[str, Depends(block)]) -> str:
        return done

    @skill(task=True)
    async def in_call(ctx: Context) -> str:
        return await ctx.call("block")

    def plain() -> str:
        return "answered"

    in_skill = skill(id="in_skill", task=True)(lambda: block())
    one = await node(
        in_skill, in_step, in_dependency, in_call, block, plain, quick, threads=2, task_concurrency=3
    )
    tasks = [await one.submit(f"in_{way}") for _ in range(6)]
    await until(lambda: len(blocked) == 2)
    assert await asyncio.wait_for(one.send("plain"), 30) == "answered"
    assert await results(one, [await one.submit("quick")]) == ["done"]
    assert len(blocked) == 2
    blocker.set()
    assert await results(one, tasks) == ["done"] * 6


async def test_a_sync_task_waits_its_turn_for_a_thread_when_anothers_steps_wait_for_one(node, blocker):
    def wait(number):
        blocker.wait()

    @skill(task=True)
    async def busy(ctx: Context) -> None:
        await asyncio.gather(*(ctx.step("wait", wait, number) for number in range(2)))

    @skill(task=True)
    def sync() -> str:
        return "done"

    one = await node(busy, sync, threads=1)
    await one.submit("busy")
    await until(lambda: any(each.threads_wanted for each in one.engine.scheduler.allocations.values()))
    task = await one.submit("sync")
    await until(lambda: task in one.engine.worker.attempts, "it to join those that wait")
    blocker.set()
    assert await results(one, [task]) == ["done"]


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_the_next_slot_goes_to_the_caller_who_has_none(node, elsewhere):
    gate = Gate()
    one = await node(gate.skill, auth=by_name, task_concurrency=2)
    front = await node(gate.skill, auth=by_name) if elsewhere else one
    if elsewhere:
        await front.engine.scheduler.stop()
    for _ in range(40):
        await front.submit("wait", as_("a"), who="a")
    await until(lambda: len(gate.began) == 2)
    await front.submit("wait", as_("b"), who="b")
    await until(lambda: len(one.engine.scheduler.backlog.of_account) == 2)
    await gate.let_one_through()
    assert gate.began == ["a", "a", "b"]


async def test_tenants_take_turns_above_their_callers(node):
    gate = Gate()
    one = await node(gate.skill, auth=by_name, task_concurrency=1)
    await one.submit("wait", as_("first"), who="first")
    await until(lambda: gate.began)
    for caller in ["big.a", "big.b", "big.c"] * 2 + ["small.a"] * 6:
        await one.submit("wait", as_(caller), who=caller)
    await until(lambda: one.engine.scheduler.backlog.total == 12)
    for _ in range(6):
        await gate.let_one_through()
    assert sorted(gate.began[1:]) == ["big.a", "big.b", "big.c", "small.a", "small.a", "small.a"]


async def test_one_callers_tasks_start_in_order_whatever_their_skills(node):
    began, gate = [], Gate()

    def noting(name):
        async def note(n: int) -> None:
            began.append(n)

        return skill(id=name, task=True)(note)

    one = await node(gate.skill, noting("x"), noting("y"), task_concurrency=1)
    await one.submit("wait")
    await until(lambda: gate.began)
    for n in range(150):
        await one.submit("y" if n % 7 == 3 else "x", n=n)
    gate.open()
    await until(lambda: len(began) == 150, timeout=90)
    assert began == list(range(150))


def test_callers_who_come_and_go_do_not_starve_one_who_stays():
    backlog, demand = Backlog(), Demand("s", "1.0.0", "", (), 0, False, 0, 1)
    for number in range(10):
        backlog.add(Queue(Account("", "stays"), demand), f"stays{number}")
    served = [backlog.take(backlog.next({}, {}, bool, bool))]
    for number in range(12):
        backlog.add(Queue(Account("", f"new{number}"), demand), f"new{number}")
        served.append(backlog.take(backlog.next({}, {}, bool, bool)))
    assert served[:3] == ["stays0", "new0", "stays1"]
    assert sum(task.startswith("stays") for task in served) >= 4


async def submit_until_refused(node, caller):
    """How many were accepted, and the limit that the refusal names."""
    for accepted in range(200):
        if (answer := await node.send("wait", as_(caller)))["status"] == 503:
            assert answer["started"] is False and answer["limits"][0]["policy"] in answer["detail"]
            return accepted, answer["limits"][0]["policy"]


async def occupied(node, **settings):
    gate = Gate()
    one = await node(gate.skill, auth=by_name, task_concurrency=1, **settings)
    await one.submit("wait", as_("first"))
    await until(lambda: gate.began)
    return one


@pytest.mark.parametrize(("size", "share"), [(1, 1), (2, 1), (3, 2), (20, 15)])
async def test_one_caller_cannot_fill_the_queue_whatever_its_size(node, size, share):
    one = await occupied(node, max_queued_tasks=size)
    assert (await submit_until_refused(one, "a"))[0] == share
    assert (await one.send("wait", as_("b")))["status"] == "queued"


async def test_one_tenant_cannot_fill_the_queue_and_nobody_overfills_it(node):
    one = await occupied(node, max_queued_tasks=20)
    counts = [await submit_until_refused(one, f"big.{number}") for number in range(5)]
    assert counts[0] == (15, "max_queued_per_caller") and counts[-1] == (0, "max_queued_per_tenant")
    assert await submit_until_refused(one, "small.a") == (1, "max_queued_tasks")
    assert await submit_until_refused(one, "another") == (0, "max_queued_tasks")
    assert await one.engine.queue_depth() == 20


async def test_caps_can_be_given_hold_across_servers_and_a_cancel_makes_room(node):
    settings = {"max_queued_per_caller": 2, "max_queued_per_tenant": 3}
    one = await occupied(node, **settings)
    assert await submit_until_refused(one, "t.a") == (2, "max_queued_per_caller")
    assert await submit_until_refused(one, "t.b") == (1, "max_queued_per_tenant")
    other = await node(Gate().skill, auth=by_name, **settings, task_concurrency=1)
    await until(lambda: other.engine.worker.attempts)
    assert await submit_until_refused(other, "t.c") == (1, "max_queued_per_tenant")
    [task] = (await one.send("task.list", as_("t.c")))["tasks"]
    await other.send("task.cancel", as_("t.c"), task=task["id"])
    assert await submit_until_refused(other, "t.c") == (1, "max_queued_per_tenant")


async def test_submits_at_once_keep_to_a_cap(node):
    one = await occupied(node, max_queued_per_caller=5)
    answers = await asyncio.gather(*(one.send("wait", as_("a")) for _ in range(30)))
    assert [answer["status"] for answer in answers].count("queued") == 5


async def test_large_inputs_wait_for_memory_and_keep_nobody_else_out(node):
    gate, padding = Gate(), "x" * 250_000  # each counts for 1 MiB
    one = await node(gate.skill, quick, auth=by_name, max_memory=32 * 2**20 // 3)
    tasks = [await one.submit("wait", as_("a"), who="a", padding=padding) for _ in range(8)]
    await until(lambda: len(gate.began) == 3)
    assert await results(one, [await one.submit("quick", as_("a"))], as_("a")) == ["done"]
    await one.submit("wait", as_("b"), who="b", padding=padding)
    await until(lambda: len(gate.began) == 4)
    assert gate.began == ["a", "a", "a", "b"] and one.dispatcher.resources.memory.used == 4 * 2**20
    gate.open()
    assert await results(one, tasks, as_("a")) == ["a"] * 8
    await until(lambda: one.dispatcher.resources.memory.used == 0)


async def test_a_parent_and_child_that_are_each_beyond_the_budget_run(node):
    @skill(task=True)
    async def parent(padding: str, ctx: Context) -> str:
        return await ctx.call("quick", {"padding": padding})

    one = await node(parent, quick, max_memory=100_000)
    assert (
        await results(one, [await one.submit("parent", padding="x" * 200_000) for _ in range(3)])
        == ["done"] * 3
    )


async def test_an_input_of_many_values_counts_for_more_than_its_text(node):
    @skill(task=True)
    async def rows(rows: list[dict], ctx: Context) -> str:
        return await ctx.ask("Well?")

    one = await node(rows)
    await one.settled(await one.submit("rows", rows=[{"a": 1}] * 10_000))  # 80 kB
    assert one.dispatcher.resources.memory.used >= 2**21


async def test_a_child_that_waits_keeps_no_large_child_from_going_beyond_the_budget(node):
    @skill(task=True)
    async def ask(ctx: Context) -> str:
        return await ctx.ask("Well?")

    @skill(task=True)
    async def parent(ctx: Context, padding: str = "") -> str:
        await one.settled((await ctx.submit("ask")).id)
        return await ctx.call("quick", {"padding": padding})

    one = await node(parent, ask, quick, max_memory=2**20)
    assert await results(one, [await one.submit("parent", padding="x" * 200_000)]) == ["done"]


@pytest.mark.parametrize("way", ["call", "submit"])
async def test_siblings_keep_to_their_skills_concurrency(node, way):
    inside, most = set(), []

    @skill(task=True, concurrency=1)
    async def crawl(page: int, ctx: Context) -> str:
        if not page:
            await asyncio.gather(*(getattr(ctx, way)("crawl", {"page": n}) for n in range(1, 5)))
            return "root"
        inside.add(page)
        most.append(len(inside))
        await ctx.call("quick")
        inside.remove(page)
        return str(page)

    one = await node(crawl, quick)
    assert await results(one, [await one.submit("crawl", page=0)]) == ["root"]
    await until(lambda: len(most) == 4)
    assert most == [1] * 4


async def test_a_task_that_always_submits_its_successor_keeps_no_other_out(node):
    @skill(task=True)
    async def poll(n: int, ctx: Context) -> None:
        await ctx.submit("poll", {"n": n + 1})
        polled.append(ctx.task_id)

    polled = []
    one = await node(poll, quick, task_concurrency=1)
    await one.submit("poll", n=0)
    await until(lambda: len(polled) > 3)
    assert await results(one, [await one.submit("quick")]) == ["done"]
    assert len((await one.engine.repository.load(polled[-1])).ancestors) == 1


async def test_tasks_that_wait_for_answers_are_parked_to_make_room(node):
    @skill(task=True, resume=True)
    async def ask(padding: str, ctx: Context) -> str:
        return await ctx.ask("Well?")

    one = await node(ask, max_memory=4 * 2**20, park_after=3600)
    tasks = [await one.submit("ask", padding="x" * 200_000) for _ in range(4)]
    assert await results(one, tasks) == ["input-required"] * 4
    await one.send("task.answer", task=tasks[0], question="q1", data="yes")
    assert await results(one, tasks[:1]) == ["yes"]
