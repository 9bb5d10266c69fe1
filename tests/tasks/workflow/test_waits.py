"""Sleeps, signals, waiting for children, usage and the caps on them."""

import asyncio
import json
import random
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel

from agentserve import Agent, Context, DefinitionError, Principal, Problem, Signal, Step, SyncContext, skill
from agentserve.testing import TestClient
from tests.support.waiting import until

DAY = 24 * 3600


class Payment(BaseModel):
    cents: int


SIGNALS = {"signals": {"paid": Payment, "a": int, "b": int}}


async def waiting(task, kind):
    async def found():
        view = await task.get()
        assert view["status"] in ("queued", "running"), view
        return (view["waiting"] or {}).get("for") == kind and view

    return await until(found)


async def statuses(task):
    return [data["status"] async for kind, data, _ in task.watch() if kind == "status"]


async def long_sleep(ctx: Context) -> str:
    await ctx.sleep(timedelta(days=7))
    return "awake"


def long_sleep_sync(ctx: SyncContext) -> str:
    ctx.sleep(7 * DAY)
    return "awake"


@pytest.mark.parametrize("function", [long_sleep, long_sleep_sync])
async def test_a_sleep_leaves_memory_at_once_and_ends_on_time_through_a_restart(host, function):
    host, ends = await host(function, park_after=DAY), []
    host.client._host.server.runtime.dispatcher.observers.append(
        lambda call, event: call.task_id and ends.append(event.problem.code)
    )
    task = await host.client.submit(function.__name__)
    shown = (await waiting(task, "sleep"))["waiting"]
    end = datetime.fromisoformat(shown.pop("until")) - datetime.now(UTC)
    assert (shown, round(end / timedelta(days=1))) == ({"for": "sleep", "name": None}, 7)

    async def is_parked():
        return (await host.record(task)).parked

    await until(is_parked)
    assert ends == ["suspended"]
    await host.client.advance(3 * DAY)
    await host.client.restart()
    await host.client.advance(4 * DAY - 600)
    assert (await waiting(task, "sleep"))["attempt"] == 1
    await host.client.advance(600)
    view = await task.get()
    assert (view["result"], view["waiting"], view["attempt"]) == ("awake", None, 2)
    assert await statuses(task) == ["queued", "running"]


async def test_a_sleep_whose_length_varies_is_not_begun_again(host):
    async def jitter(ctx: Context) -> int:
        for _ in range(3):
            await ctx.sleep(DAY + random.random())
            await ctx.sleep_until(datetime.now(UTC) + timedelta(hours=1))
        return 3

    host = await host(jitter)
    task = await host.client.submit("jitter")
    await host.client.advance(3 * DAY + 600)
    assert (await task.get())["result"] == 3


async def test_concurrent_sleeps_keep_their_own_ends_whichever_starts_first(host):
    runs = []

    async def both(ctx: Context) -> list[int]:
        runs.append(woken := [])

        async def branch(days):
            await asyncio.sleep(0.01 * ((days + len(runs)) % 2))
            await ctx.sleep(days * DAY)
            woken.append(days)

        await asyncio.gather(branch(1), branch(2))
        return woken

    host = await host(both)
    task = await host.client.submit("both")
    await until(lambda: runs)
    await host.parked(task)
    await host.client.advance(1.5 * DAY)
    assert runs[-1] == [1]
    await host.client.advance(DAY)
    assert await task.result() == [1, 2]


async def test_waits_that_all_ran_out_during_downtime_end_in_their_order(host):
    async def race(ctx: Context) -> list[str]:
        ended = []

        async def timed(name, wait):
            await asyncio.gather(wait, return_exceptions=True)
            ended.append(name)

        await asyncio.gather(
            timed("third", ctx.sleep(3 * DAY)),
            timed("second", ctx.wait_for("a", timeout=2 * DAY)),
            timed("first", ctx.sleep(DAY)),
        )
        return ended

    host = await host(race, options=SIGNALS)
    task = await host.client.submit("race")
    await host.parked(task)
    host.client._host.server.runtime.dispatcher.skip(4 * DAY)
    assert await task.result() == ["first", "second", "third"]


async def test_signals_that_came_while_no_worker_was_free_take_their_place_in_that_order(host):
    async def race(ctx: Context) -> list[str]:
        ended = []

        async def timed(name, wait):
            await asyncio.gather(wait, return_exceptions=True)
            ended.append(name)

        await asyncio.gather(
            timed("timeout", ctx.wait_for("paid", timeout=2 * DAY)),
            timed("a", ctx.wait_for("a")),
            timed("b", ctx.wait_for("b")),
            timed("sleep", ctx.sleep(DAY)),
        )
        return ended

    host = await host(race, options=SIGNALS)
    task = await host.client.submit("race")
    await host.parked(task)
    tasks = await host._tasks()
    tasks.worker.scheduler.stopped = True
    for days, name, data in ((1.2, "b", 1), (0.2, "a", 1), (1, "paid", {"cents": 1})):
        tasks.repository.clock.skip(days * DAY)
        await send(host, task, name, data)
    await host.client.restart()
    assert await task.result() == ["sleep", "b", "a", "timeout"]


async def test_a_task_that_is_parked_for_its_memory_first_acts_on_what_it_was_given(host):
    async def select(ctx: Context) -> int:
        waits = [asyncio.create_task(ctx.wait_for(name)) for name in "ab"]
        waits[0].add_done_callback(lambda _: ctx._call.journal.waits.park_early())
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        waits[1].cancel()
        return waits[0].result()

    host = await host(select, options=SIGNALS, park_after=DAY)
    task = await host.client.submit("select")
    await waiting(task, "signal")
    await send(host, task, "a", 1)
    assert await task.result(timeout=30) == 1


async def test_a_sleep_keeps_its_end_when_a_deploy_adds_a_step_before_it(store_url, tmp_path):
    def version(extra):
        @skill(task=True, resume=True)
        async def nap(ctx: Context) -> str:
            if extra:
                await ctx.step("new", str)
            await ctx.sleep(3600)
            await ctx.sleep(DAY)
            return "awake"

        return TestClient(nap, store=store_url, state_dir=tmp_path)

    async with version(False) as old:
        task = await old.submit("nap")
        await old.advance(7200)
    async with version(True) as new:
        await new.advance(DAY + 4000)
        assert (await new.task("nap", task.id).get())["result"] == "awake"


async def test_a_task_that_cannot_resume_sleeps_in_memory_without_a_slot(host):
    async def quick() -> str:
        return "quick"

    host = await host(long_sleep, quick, options={"resume": False}, task_concurrency=1)
    task = await host.client.submit("long_sleep")
    await waiting(task, "sleep")
    assert await host.client.call("quick") == "quick"
    await host.client.advance(7 * DAY)
    assert await task.result() == "awake"


async def test_outside_a_task(direct):
    @skill(signals={"paid": int})
    async def use(what: str, ctx: Context) -> str:
        await ctx.sleep(0.001)
        await ctx.usage(input_tokens=1)
        if what != "sleep":
            await (ctx.wait_for("paid") if what == "signal" else ctx.approval("?", scope="boss"))
        return "slept"

    call = await direct(use)
    assert await call(what="sleep") == "slept"
    assert "task=True" in (await call(what="signal")).detail
    assert "task=True" in (await call(what="approval")).detail


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda ctx: ctx.sleep(-1), "not negative"),
        (lambda ctx: ctx.sleep_until(datetime(2030, 1, 1)), "time zone"),
        (lambda ctx: ctx.wait_for("payd"), "Did you mean 'paid'"),
        (lambda ctx: ctx.approval("?", scope="two words"), "one scope"),
        (lambda ctx: ctx.usage(input_tokens=1.5), "input_tokens is a whole number"),
        (lambda ctx: ctx.usage(cost=float("nan")), "cost is a number"),
    ],
)
async def test_a_mistake_names_its_cause(act, words):
    @skill(task=True, **SIGNALS)
    async def wrong(ctx: Context) -> None:
        await act(ctx)

    async with TestClient(wrong) as client:
        with pytest.raises(Problem) as failed:
            await client.call("wrong")
    assert words in str(failed.value.__cause__)


@pytest.mark.parametrize(
    ("signals", "words"),
    [
        (["paid"], "a mapping from names"),
        ({"": int}, "a signal's name"),
        ({"paid": asyncio.Lock}, "'paid' needs a type"),
    ],
)
def test_a_bad_declaration_stops_start_up(signals, words):
    @skill(task=True, signals=signals)
    async def pay() -> None: ...

    with pytest.raises(DefinitionError, match=f"pay.*{words}"), TestClient(pay):
        pass


async def send(host, task, name, data=None, key=None):
    return await host.operate("task.signal", key, task=task.id, name=name, data=data)


async def three(ctx: Context) -> list[int]:
    return [(await ctx.wait_for("paid")).cents for _ in range(3)]


def three_sync(ctx: SyncContext) -> list[int]:
    return [ctx.wait_for("paid").cents for _ in range(3)]


@pytest.mark.parametrize("function", [three, three_sync])
async def test_signals_come_once_and_in_order_in_memory_parked_and_early(host, function):
    host = await host(function, options=SIGNALS)
    task = await host.client.submit(function.__name__)
    assert (await waiting(task, "signal"))["waiting"] == {"for": "signal", "name": "paid", "until": None}
    await send(host, task, "paid", {"cents": 1}, key="first")
    await host.parked(task)
    await host.client.restart()
    await send(host, task, "a", 7)
    assert (await host.record(task)).parked
    for cents, key in ((1, "first"), (2, None), (3, "last")):
        await send(host, task, "paid", {"cents": cents}, key)
    assert await task.result() == [1, 2, 3]
    assert (await send(host, task, "paid", {"cents": 3}, "last"))["status"] == "succeeded"
    assert (await send(host, task, "paid", {"cents": 4}, "last")).code == "idempotency-mismatch"
    assert (await send(host, task, "paid", {"cents": 4})).status == 409
    assert await statuses(task) == ["queued", "running"]


async def test_a_bad_signal_is_refused_and_kept_ones_are_capped(host):
    host = await host(three, options=SIGNALS, max_task_signals=2)
    task = await host.client.submit("three")
    undeclared, unfit = await send(host, task, "payd"), await send(host, task, "paid", {"cents": "many"})
    assert (undeclared.status, "'payd'" in undeclared.detail) == (400, True)
    assert (unfit.status, unfit.errors[0]["pointer"]) == (400, "/cents")
    await send(host, task, "a", 1), await send(host, task, "a", 2)
    full = await send(host, task, "b", 3)
    assert (full.status, "max_task_signals" in full.detail) == (429, True)


async def test_a_signal_that_comes_after_the_timeout_is_left_for_the_next_wait(host):
    async def patient(ctx: Context) -> list:
        with pytest.raises(TimeoutError) as late:
            await ctx.wait_for("a", timeout=timedelta(hours=1))
        return [late.value.code, await ctx.wait_for("a", timeout=0)]

    host = await host(patient, options=SIGNALS)
    task = await host.client.submit("patient")
    await host.parked(task)
    tasks = await host._tasks()
    await tasks._sweeping.stop()
    tasks.repository.clock.skip(7200)
    await send(host, task, "a", 5)
    assert await task.result() == ["timeout", 5]


@pytest.mark.parametrize("interrupt", [False, True])
async def test_the_loser_of_a_race_gives_its_signal_back(host, interrupt):
    async def select(ctx: Context) -> list[int]:
        await ctx.ask("Ready?")
        got = []
        while len(got) < 12:
            waits = [asyncio.create_task(ctx.wait_for(name)) for name in "ab"]
            done, pending = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for wait in pending:
                wait.cancel()
            got += [wait.result() for wait in waits if wait in done]
            if interrupt and len(got) % 3 == 0:
                await ctx.sleep(DAY)
        return got

    host = await host(select, options=SIGNALS)
    task = await host.client.submit("select")
    await host.asked(task)
    for number in range(12):
        await send(host, task, "ab"[number % 2], number)
    await task.answer("")
    await host.client.advance(5 * DAY)
    got = await task.result()
    assert sorted(got, key=lambda number: number % 2) == [*range(0, 12, 2), *range(1, 12, 2)]


async def test_concurrent_waits_for_one_name_get_one_each(host):
    async def fan(ctx: Context) -> list[int]:
        return sorted(await asyncio.gather(*(ctx.wait_for("a") for _ in range(10))))

    host = await host(fan, options=SIGNALS)
    task = await host.client.submit("fan")
    await asyncio.gather(*(send(host, task, "a", number) for number in range(4)))
    await host.parked(task)
    await asyncio.gather(*(send(host, task, "a", number) for number in range(4, 10)))
    assert await task.result() == list(range(10))


async def test_a_skill_signals_tasks_of_its_own_agent_once(store_url):
    shop, other = Agent("shop"), Agent("other")
    shop.skill(three, task=True, resume=True, signals={"paid": Signal(Payment, scope="payments")})

    @shop.skill
    @other.skill
    def hook(task: str, cents: int, ctx: SyncContext) -> None:
        ctx.signal(task, "paid", Payment(cents=cents), idempotency_key=f"event {cents}")

    @shop.skill(task=True, resume=True)
    async def relay(task: str, ctx: Context) -> None:
        await ctx.signal(task, "paid", {"cents": 2})
        await ctx.sleep(DAY)

    async with TestClient([shop, other], store=store_url) as client:
        task = await client.submit("shop/three", principal="ann")
        for uri, named in (("other/hook", task.id), ("shop/hook", "no such")):
            with pytest.raises(Problem, match="task-not-found"):
                await client.call(uri, {"task": named, "cents": 9})
        for _ in range(2):
            await client.call("shop/hook", {"task": task.id, "cents": 1})
        await client.submit("shop/relay", {"task": task.id})
        await client.advance(2 * DAY)
        await client.call("shop/hook", {"task": task.id, "cents": 3})
        assert await task.result() == [1, 2, 3]


async def test_a_skill_signals_only_within_its_callers_tenant_and_is_audited(tmp_path):
    shop = Agent("shop")
    shop.skill(three, task=True, signals={"paid": Payment})

    @shop.skill
    async def hook(task: str, ctx: Context) -> None:
        await ctx.signal(task, "paid", {"cents": 1})

    async with TestClient(shop, audit_dir=tmp_path) as client:
        task = await client.submit("three", principal=Principal("ann", tenant="acme"))
        with pytest.raises(Problem, match="task-not-found"):
            await client.call("hook", {"task": task.id}, principal=Principal("rival", tenant="globex"))
        await client.call("hook", {"task": task.id}, principal=Principal("bank", tenant="acme"))
    lines = [json.loads(line) for path in tmp_path.iterdir() for line in path.read_text().splitlines()]
    signalled = [
        (line["subject"], line["role"], "task" in line) for line in lines if line["op"] == "task.signal"
    ]
    assert signalled == [("bank", "skill", True)]


async def test_an_expired_approval_is_a_timeout_error(host):
    async def escalate(ctx: Context) -> str:
        with pytest.raises(TimeoutError) as late:
            await ctx.approval("Refund?", timeout=DAY)
        await ctx.sleep(DAY)
        return late.value.code

    host = await host(escalate)
    task = await host.client.submit("escalate")
    await host.client.advance(3 * DAY)
    assert await task.result() == "timeout"


async def test_a_retry_shows_its_step_and_stays_running(host):
    tries = []

    def flaky():
        tries.append(1)
        assert len(tries) > 1

    async def pay(ctx: Context) -> None:
        await ctx.step(Step("charge", attempts=2, backoff=DAY), flaky)

    host = await host(pay)
    task = await host.client.submit("pay")
    assert (await waiting(task, "retry"))["waiting"]["name"] == "charge"
    await host.client.advance(DAY)
    assert await statuses(task) == ["queued", "running"]


async def submitting(ctx: Context) -> list[str]:
    children = [await ctx.submit("long_sleep") for _ in range(3)]
    return await asyncio.gather(*(child.result() for child in children))


def calling(ctx: SyncContext) -> list[str]:
    return [ctx.call("long_sleep")] * 3


@pytest.mark.parametrize("parent", [submitting, calling])
async def test_a_parent_is_parked_until_a_child_ends(host, parent):
    host = await host(parent, long_sleep)
    task = await host.client.submit(parent.__name__)
    await host.parked(task)
    await host.client.restart()
    await host.client.advance(6 * DAY)
    view = await waiting(task, "task")
    child = await host.client.task("long_sleep", view["waiting"]["name"]).get()
    assert (child["parent"], view["attempt"], (await host.record(task)).parked) == (task.id, 1, True)
    await host.client.advance(DAY + 600)
    assert (await task.get())["result"] == ["awake"] * 3


@pytest.mark.parametrize(("act", "codes"), [("cancel", {499}), ("delete", {404, 499})])
async def test_a_parked_parent_hears_of_a_child_that_is_ended_for_it(host, act, codes):
    host = await host(calling, long_sleep)
    task = await host.client.submit("calling")
    await host.parked(task)
    await host.client.advance(1)
    child = host.client.task("long_sleep", (await task.get())["waiting"]["name"])
    await getattr(child, act)()
    with pytest.raises(Problem) as failed:
        await task.result()
    assert failed.value.extensions["upstream"]["status"] in codes


async def test_a_parent_that_is_parked_while_its_child_is_being_erased_hears_of_it(host, monkeypatch):
    host = await host(calling, skill(long_sleep, task=True), park_after=DAY / 2)
    task = await host.client.submit("calling")
    child_id = (await waiting(task, "task"))["waiting"]["name"]
    repository = (await host._tasks()).repository
    erase = repository.erase

    async def park_and_erase(task_id):
        await host.client.advance(DAY)
        await erase(task_id)

    monkeypatch.setattr(repository, "erase", park_and_erase)
    await host.client.task("long_sleep", child_id).delete()
    with pytest.raises(Problem) as failed:
        await task.result(timeout=30)
    assert failed.value.extensions["upstream"]["status"] in (404, 499)


async def test_a_parked_parent_is_woken_by_its_childs_question(host):
    async def child(ctx: Context) -> str:
        await ctx.sleep(DAY)
        return await ctx.ask("Name?")

    async def parent(ctx: Context) -> str:
        return await ctx.call("child", on_ask=lambda question: "Ann")

    host = await host(parent, child)
    task = await host.client.submit("parent")
    await host.parked(task)
    await host.client.advance(DAY)
    assert await task.result() == "Ann"


async def test_a_child_outlasts_its_retention_until_its_parent_ends(host):
    async def child() -> str:
        return "kept"

    async def parent(ctx: Context) -> list[str]:
        submitted = await ctx.submit("child")
        await ctx.sleep(3 * DAY)
        return [await submitted.result(), submitted.id]

    host = await host(parent, child, task_retention=DAY)
    task = await host.client.submit("parent")
    await host.client.advance(3 * DAY + 600)
    result, child_id = await task.result()
    await host.client.advance(2 * DAY)
    assert (result, await (await host._tasks()).repository.load(child_id)) == ("kept", None)


async def test_usage_is_added_once_however_often_the_task_is_run(host):
    async def helper(ctx: Context) -> None:
        ctx.usage(model="small", input_tokens=1, cached_tokens=None)

    async def spend(ctx: Context) -> None:
        async def think():
            await ctx.usage(model="big", input_tokens=10, output_tokens=5, cost=0.1)
            await ctx.sleep(DAY)

        for _ in range(2):
            await ctx.usage(model="small", reasoning_tokens=3, cost=0.05)
            await ctx.step("think", think)
        await ctx.call("helper")

    host = await host(spend, skill(helper))
    seen = []
    host.client._host.server.runtime.dispatcher.resources.usage_observers.append(
        lambda _, usage: seen.append(usage)
    )
    task = await host.client.submit("spend")
    await host.client.advance(3 * DAY)
    view = await task.get()
    models = view["usage"].pop("models")
    assert view["usage"] == {
        "input_tokens": 21, "output_tokens": 10, "cached_tokens": 0, "reasoning_tokens": 6, "cost": 0.3
    }  # fmt: skip
    assert (models["big"]["cost"], models["small"]["input_tokens"], view["attempt"], len(seen)) == (
        0.2,
        1,
        3,
        5,
    )


async def test_steps_are_capped_across_attempts_and_clean_up_still_runs(host):
    done = []

    async def endless(ctx: Context) -> None:
        try:
            while True:
                await ctx.step("work", done.append, "work")
                await ctx.sleep(DAY)
        finally:
            await ctx.step("release", done.append, "release")

    host = await host(endless, max_task_steps=6)
    task = await host.client.submit("endless")
    await host.client.advance(5 * DAY)
    with pytest.raises(Problem, match="max_task_steps"):
        await task.result()
    await host.unwound(task)
    assert done == ["work"] * 3 + ["release"]


async def test_children_are_capped_across_attempts(host):
    async def child() -> None: ...

    async def parent(ctx: Context) -> list[str]:
        await ctx.submit("child")
        await ctx.sleep(DAY)
        more = await asyncio.gather(*(ctx.submit("child") for _ in range(4)), return_exceptions=True)
        return [each.detail for each in more if isinstance(each, Problem)]

    host = await host(parent, child, max_task_children=3)
    task = await host.client.submit("parent")
    await host.client.advance(2 * DAY)
    assert await task.result() == ["The task has had 3 children already (max_task_children)."] * 2
