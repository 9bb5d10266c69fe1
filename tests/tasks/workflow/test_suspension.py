"""Parking and handing back run no clean-up, and a real cancel runs all of it, once."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest

from agentserve import Context, Depends, Problem, Step, SyncContext, skill
from tests.support.waiting import until


def seat_sellers(done):
    async def buy(ctx: Context) -> None:
        await ctx.step("hold", done.append, "hold")
        try:
            await ctx.ask("Buy?", bool)
            await ctx.step("buy", done.append, "buy")
        finally:
            await ctx.progress(1, 1)
            await ctx.step("release", done.append, "release")
            await ctx.step("tell", done.append, "tell")

    def buy_sync(ctx: SyncContext) -> None:
        ctx.step("hold", done.append, "hold")
        try:
            ctx.ask("Buy?", bool)
            ctx.step("buy", done.append, "buy")
        finally:
            ctx.progress(1, 1)
            ctx.step("release", done.append, "release")
            ctx.step("tell", done.append, "tell")

    return buy, buy_sync


SELLER = pytest.mark.parametrize("name", ["buy", "buy_sync"])


@SELLER
async def test_parking_runs_no_step_in_a_finally(host, name):
    done = []
    await (await host(*seat_sellers(done))).rerun(name, True)
    assert done == ["hold", "buy", "release", "tell"]


@SELLER
@pytest.mark.parametrize("ending", ["cancel", "delete"])
@pytest.mark.parametrize("where", ["in memory", "parked", "handed back"])
async def test_a_real_cancel_cleans_up_wherever_the_task_is(host, name, ending, where):
    done = []
    served = await host(*seat_sellers(done), park_after=1 if where == "parked" else 600)
    task = await served.client.submit(name)
    await served.asked(task)
    if where == "parked":
        await served.parked(task)
    elif where == "handed back":
        await served.client.restart()
    await getattr(task, ending)()
    if ending == "cancel":
        await served.unwound(task)
        *_, last = [event async for event in task.watch()]
        assert (last.data.code, last.seq) == ("cancelled", (await task.get())["seq"])
    else:
        assert await served.record(task) is None
    await until(lambda: "tell" in done)
    assert done == ["hold", "release", "tell"]


@pytest.mark.parametrize("ending", ["cancel", "timeout"])
async def test_clean_up_that_a_deploy_cuts_off_is_carried_on(host, ending):
    done, opened = [], asyncio.Event()

    async def rent(ctx: Context) -> None:
        async def wait(what):
            done.append(what)
            await opened.wait()

        try:
            await ctx.step("use", lambda: wait("use"))
        finally:
            await ctx.step("return", done.append, "return")
            await ctx.step("inspect", lambda: wait("inspect"))
            await ctx.step("refund", done.append, "refund")

    served = await host(rent, options={"timeout": 3600})
    task = await served.client.submit("rent")
    await until(lambda: done)
    await (task.cancel() if ending == "cancel" else served.client.advance(3600))
    await until(lambda: "inspect" in done)
    await served.client.restart()
    opened.set()
    await served.unwound(task)
    assert done == ["use", "return", "inspect", "inspect", "refund"]
    assert (await task.get())["error"]["code"] == ending.replace("cancel", "cancelled")


@pytest.mark.parametrize("where", ["and returns", "and goes on", "in a step"])
async def test_blocking_code_that_notices_a_cancel_cleans_up_and_does_no_more(host, where):
    done = []

    def poll(ctx: SyncContext) -> None:
        def work():
            done.append("work")
            while not ctx.cancelled:
                time.sleep(0.005)

        try:
            if where == "in a step":
                ctx.step("work", work)
            else:
                work()
            if where == "and returns":
                return
            ctx.step("buy", done.append, "buy")
        finally:
            ctx.step("release", done.append, "release")

    served = await host(poll)
    task = await served.client.submit("poll")
    await until(lambda: done)
    await task.cancel()
    await served.unwound(task)
    assert done == ["work", "release"]


async def test_a_cancel_stops_the_jobs_in_a_blocking_skill_s_pool_but_not_those_of_its_clean_up(host):
    done = []

    def pooled(ctx: SyncContext) -> None:
        def job(number):
            try:
                ctx.step("buy", done.append, f"buy {number}")
                ctx.ask("More?")
            finally:
                ctx.step("release", done.append, f"release {number}")

        try:
            with ThreadPoolExecutor(1) as pool:
                jobs = [pool.submit(job, number) for number in range(2)]
            jobs[0].result()
        finally:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(ctx.step, "tell", done.append, "tell").result()

    served = await host(pooled, park_after=600)
    task = await served.client.submit("pooled")
    await served.asked(task)
    await task.cancel()
    await served.unwound(task)
    assert done == ["buy 0", "release 0", "release 1", "tell"]


async def test_a_cancelled_task_that_takes_no_steps_is_not_run_again(host):
    runs = []

    async def hang() -> None:
        runs.append(1)
        await asyncio.Event().wait()

    served = await host(hang, task_concurrency=1)
    first = await served.client.submit("hang")
    await until(lambda: runs)
    tasks = await served._tasks()
    tasks.worker.stop()
    await until(lambda: not tasks.worker.attempts)
    await first.cancel()
    await served.client.restart()
    await served.unwound(first)
    assert runs == [1]


async def test_a_skill_that_swallows_its_suspension_has_no_effect(host):
    done = []

    @skill
    async def alarm() -> None:
        done.append("called")

    async def stubborn(ctx: Context) -> str:
        try:
            return await ctx.ask("?")
        except BaseException:
            for act in (
                ctx.emit("x"),
                ctx.step("s", done.append, "step"),
                ctx.call("alarm"),
                ctx.submit("alarm"),
            ):
                with contextlib.suppress(BaseException):
                    await act
            done.append("unwound")
            return "wrong"

    served = await host(stubborn, alarm, options={"chunks": str})
    task = await served.client.submit("stubborn")
    await served.parked(task)
    await until(lambda: done)
    await task.answer("right")
    assert (await task.result(), done, await served.log(task)) == ("right", ["unwound"], [])


async def test_a_drain_finishes_the_running_steps_of_every_branch_and_starts_none(host):
    done, draining, resumed = [], threading.Event(), []

    async def both(ctx: Context) -> None:
        def work(side):
            done.append(f"begin {side}")
            draining.wait(30)
            done.append(f"end {side}")

        async def branch(side):
            await ctx.step("work", work, side)
            await ctx.step("next", lambda side: resumed.append(len(attempts)), side)

        attempts.append(1)
        await asyncio.gather(branch("a"), branch("b"), ctx.ask("?"))

    attempts = []
    served = await host(both, grace=30)
    task = await served.client.submit("both")
    await until(lambda: len(done) == 2)
    await served.asked(task)
    await served.restart_and(draining.set)
    await until(lambda: len(resumed) == 2)  # though the question is still open
    assert (await task.get())["question"]["id"] == "q1"
    await task.answer("")
    await task.result()
    assert (sorted(done), resumed) == (["begin a", "begin b", "end a", "end b"], [2, 2])


async def test_a_task_that_cannot_resume_cleans_up_when_the_grace_is_over(host):
    done = []

    async def once(ctx: Context) -> None:
        try:
            done.append("begun")
            await asyncio.Event().wait()
        finally:
            await ctx.step("release", done.append, "release")
            await ctx.step("tell", done.append, "tell")

    served = await host(once, options={"resume": False})
    task = await served.client.submit("once")
    await until(lambda: done)
    await served.client.restart()
    with pytest.raises(Problem, match="resume=True"):
        await task.result()
    assert done == ["begun", "release", "tell"]


async def test_a_question_inside_a_step_parks_and_the_step_s_timeout_runs_on(host):
    done = []

    async def review(ctx: Context) -> str:
        async def decide():
            await ctx.step("draft", done.append, "draft")
            try:
                return await ctx.ask("Send?")
            finally:
                await ctx.step("file", done.append, "file")

        try:
            return await ctx.step(Step("decide", timeout=3600), decide)
        except TimeoutError:
            return "too late"

    served = await host(review)
    task = await served.client.submit("review")
    await served.parked(task)
    await served.client.advance(3000)
    assert (await task.status(), done) == ("input-required", ["draft"])
    await served.client.advance(600)
    assert (await task.result(), done) == ("too late", ["draft", "file"])


@pytest.mark.parametrize("timer", ["wait_for", "Step"])
async def test_a_timer_that_runs_out_during_a_drain_changes_nothing(host, timer):
    done, draining, expired = [], asyncio.Event(), asyncio.Event()

    async def pay(ctx: Context) -> None:
        async def slow():
            done.append("slow")
            await expired.wait()

        async def charge():
            await ctx.step("charge", done.append, "charge")

        async def branch():
            await ctx.step("wait", lambda: draining.wait())
            limit = 60 if expired.is_set() else 0.05
            asyncio.get_running_loop().call_later(0.3, expired.set)
            try:
                await (
                    asyncio.wait_for(charge(), limit)
                    if timer == "wait_for"
                    else ctx.step(Step("pay", timeout=limit), charge)
                )
            except TimeoutError:
                await ctx.step("invoice", done.append, "invoice")

        await asyncio.gather(branch(), ctx.step("slow", slow))

    served = await host(pay, grace=30)
    task = await served.client.submit("pay")
    await until(lambda: done)
    await served.restart_and(draining.set)
    await task.result()
    assert done == ["slow", "charge"]


async def test_a_running_step_may_make_its_calls_during_a_drain(host):
    done, draining = [], asyncio.Event()

    @skill
    async def mail() -> None:
        done.append("mail")

    async def pay(ctx: Context) -> None:
        async def charge():
            done.append("charge")
            await draining.wait()
            await ctx.call("mail")

        await ctx.step("charge", charge)

    served = await host(pay, mail, grace=30)
    task = await served.client.submit("pay")
    await until(lambda: done)
    await served.restart_and(draining.set)
    await task.result()
    assert done == ["charge", "mail"]


@pytest.mark.parametrize("parked", [False, True])
async def test_every_branch_cleans_up_even_through_a_deploy(host, parked):
    done, draining = [], asyncio.Event()

    async def both(ctx: Context) -> None:
        async def stop(side):
            done.append(f"stop {side}")
            if side == "b":
                await draining.wait()

        async def branch(side, delay):
            await ctx.step("hold", done.append, f"hold {side}")
            await asyncio.sleep(delay)
            try:
                asking.add(side)
                await ctx.ask(side)
            finally:
                await ctx.step("stop", stop, side)
                await ctx.step("release", done.append, f"release {side}")

        await asyncio.gather(branch("a", 0), branch("b", 0.1))

    asking = set()
    served = await host(both, grace=30, park_after=600)
    task = await served.client.submit("both")
    await until(lambda: len(asking) == 2)
    if parked:
        await served.client.advance(600)
        await served.parked(task)
    await task.cancel()
    await until(lambda: {"release a", "stop b"} <= set(done))
    await served.restart_and(draining.set)
    await served.unwound(task)
    assert sorted(done) == [f"{what} {side}" for what in ("hold", "release", "stop") for side in "ab"]


async def test_a_shielded_step_outlasts_a_cancel_but_its_branch_goes_no_further(host):
    done, cancelled = [], asyncio.Event()

    async def move(ctx: Context) -> None:
        async def transfer():
            done.append("debit")
            await cancelled.wait()
            done.append("credit")

        async def branch():
            await ctx.step("transfer", transfer)
            await ctx.step("more", done.append, "more")

        try:
            await asyncio.shield(branch())
        finally:
            asyncio.get_running_loop().call_later(0.1, cancelled.set)

    served = await host(move)
    task = await served.client.submit("move")
    await until(lambda: done)
    await task.cancel()
    await served.unwound(task)
    assert done == ["debit", "credit"]


async def test_a_loop_that_catches_its_suspension_does_not_hold_up_the_server(host):
    others = []

    async def stubborn(ctx: Context) -> str:
        while not others:
            with contextlib.suppress(BaseException):
                return await ctx.ask("?")
        return await ctx.ask("?")

    served = await host(stubborn)
    task = await served.client.submit("stubborn")
    await served.parked(task)
    others.append("ran")
    assert await task.result(answers=["yes"]) == "yes"


async def test_a_blocking_dependency_s_steps_give_their_threads_back(host):
    done = []

    def lease(ctx: SyncContext):
        yield
        ctx.step("return", done.append, "return")

    def work(held: Annotated[None, Depends(lease)]) -> None: ...

    served = await host(work, threads=2)
    for _ in range(4):
        await served.client.call("work")
    assert done == ["return"] * 4
