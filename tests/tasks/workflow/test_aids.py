"""What a TestClient offers for testing tasks."""

import asyncio
import itertools
import threading
import time
import uuid
from datetime import UTC, datetime, timedelta

import pytest

from agentserve import Agent, Context, Problem, Signal, Step, SyncContext, skill
from agentserve.testing import TestClient


def checked(function, *others, answers=("yes",), sent=None, **options):
    usual = {"task": True, "resume": True, "chunks": str, "signals": {"a": int, "b": int}}
    with TestClient([skill(function, id="it", **usual | options), *others], answers=answers) as client:
        return client.check_replay("it", signals=sent)


def test_a_clock_that_is_read_outside_a_step_is_caught_at_the_step():
    async def stamp(ctx: Context) -> None:
        await ctx.step("first", int)
        await ctx.step("stamp", str, time.time())
        await ctx.step("last", int)

    with pytest.raises(AssertionError, match="does not come to step 'stamp' with the same arguments"):
        checked(stamp)


def test_a_result_or_a_chunk_that_varies_is_caught():
    def result(ctx: SyncContext) -> float:
        ctx.step("load", int)
        return time.time()

    async def chunk(ctx: Context) -> None:
        await ctx.emit(str(time.time()))
        await ctx.step("load", int)

    with pytest.raises(AssertionError, match="after step 'load', the rerun ends with"):
        checked(result)
    with pytest.raises(AssertionError, match="after step 'load', the rerun sends other chunks"):
        checked(chunk)


def test_a_step_that_relies_on_what_another_left_in_memory_is_caught():
    async def cart(ctx: Context) -> None:
        items = []
        await ctx.step("add", lambda: items.append("tea"))
        await ctx.step("count", lambda: len(items))

    with pytest.raises(AssertionError, match="after step 'add', step 'count' does not do"):
        checked(cart)


def test_a_handler_that_needs_more_than_was_recorded_is_caught_with_its_error():
    def charge():
        error = OSError()
        error.connection = threading.Lock()
        raise error

    async def pay(ctx: Context) -> None:
        try:
            await ctx.step("charge", charge)
        except OSError as error:
            error.connection.locked()

    with pytest.raises(
        AssertionError, match=r"after step 'charge', the rerun fails with AttributeError.*'locked'"
    ):
        checked(pay)


def test_a_sound_skill_passes_however_much_its_steps_vary():
    runs, tries = [], itertools.count()

    @skill(task=True)
    async def child(order: str) -> str:
        return order

    def flaky():
        if next(tries) % 2 == 0:
            raise ConnectionError

    async def order(ctx: Context) -> list:
        runs.append(ctx.task_id)
        number = await ctx.step("number", lambda: uuid.uuid4().hex)
        await ctx.emit(number)
        await ctx.step(Step("charge", attempts=2, backoff=3600), flaky)
        return [await ctx.ask("Ship?"), await ctx.call("child", {"order": number}) == number]

    assert checked(order, child) == ["yes", True]
    assert len(set(runs)) > 7 and len(runs) > len(set(runs)) + 6


def test_a_skill_that_fails_is_checked_too():
    async def refuse(ctx: Context) -> None:
        await ctx.step("look", int)
        raise Problem(409, "No.")

    assert str(checked(refuse)) == "409 conflict: No."


def test_what_cannot_be_checked_says_why():
    async def asks(ctx: Context) -> None:
        await ctx.ask("One?")
        await ctx.ask("Two?")

    with pytest.raises(Problem, match=r"'Two\?', and `answers` has none"):
        checked(asks)
    with pytest.raises(AssertionError, match="resume=True"):
        checked(lambda: None, resume=False)


@pytest.mark.parametrize(("tenant", "caller"), [(None, {}), ("acme", {}), (None, {"principal": "ann"})])
async def test_a_workflow_that_waits_for_everything_is_checked(tenant, caller):
    shop, tries = Agent("shop", tenant=tenant), itertools.count()

    def flaky():
        if next(tries) % 2 == 0:
            raise ConnectionError

    @shop.skill(task=True, resume=True)
    async def check(line: int, ctx: Context) -> int:
        await ctx.step(Step("look", attempts=2, backoff=3600), flaky)
        await ctx.sleep(timedelta(days=1))
        return line + bool(await ctx.approval("Sound?", scope="audit"))

    @shop.skill(task=True, resume=True, signals={"paid": Signal(int, scope="payments:report")})
    async def refund(order: str, ctx: Context) -> list:
        decision = await ctx.approval(f"Refund {order}?", scope="refunds:approve", timeout=timedelta(days=3))
        line = await (await ctx.submit("check", {"line": 1})).result()
        cents = await ctx.wait_for("paid", timeout=3600)
        await ctx.usage(input_tokens=cents)
        await ctx.sleep(timedelta(days=7))
        return [decision.note, decision.by.subject, ctx.principal.subject, line, cents]

    answers = [{"approved": True, "note": "Fine."}, "not a decision", True]
    async with TestClient(shop, **caller) as client:
        result = await client.check_replay("refund", {"order": "tea"}, answers=answers, signals={"paid": 5})
    assert result == ["Fine.", "approver", caller.get("principal", "owner"), 2, 5]


def test_signals_are_sent_in_order_and_a_wait_with_none_times_out():
    async def collect(ctx: Context) -> list:
        got = []
        while True:
            waits = [asyncio.create_task(ctx.wait_for(name, timeout=3600)) for name in "ab"]
            (first, *_), losers = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for wait in losers:
                wait.cancel()
            if first.exception():
                return got
            got.append(first.result())

    assert checked(collect, sent=[("b", 1), ("a", 2), ("b", 3)]) == [1, 2, 3]


def test_a_time_that_is_slept_until_is_as_far_off_in_each_run():
    end, woken = datetime.now(UTC) + timedelta(days=7), []

    async def race(ctx: Context) -> None:
        async def branch(name, wait):
            await wait
            woken.append(name)

        await asyncio.gather(branch("week", ctx.sleep_until(end)), branch("day", ctx.sleep(24 * 3600)))

    checked(race)
    assert woken[-2:] == ["day", "week"]


def test_a_wait_that_cannot_be_ended_says_why():
    def waits(ctx: SyncContext) -> None:
        ctx.wait_for("a")
        ctx.approval("Pay?", scope="boss")

    for given, words in [
        ({}, "the signal 'a' with no timeout, and `signals` has none left"),
        ({"sent": {"aa": 1}}, "declares no signal 'aa'"),
        ({"sent": {"a": "many"}}, "The signal 'a'"),
        ({"sent": {"a": 1}, "answers": None}, r"the approval 'Pay\?'. Pass answers="),
        ({"sent": {"a": 1}, "answers": {}}, r"'Pay\?', and `answers` has none"),
    ]:
        with pytest.raises(Problem, match=words):
            checked(waits, **given)
    with pytest.raises(TypeError, match=r"\(name, data\) pairs"):
        checked(waits, sent=["a"])


def test_faults_around_waits_are_caught_and_named():
    counter = itertools.count(1)

    async def usage(ctx: Context) -> None:
        await ctx.usage(input_tokens=next(counter))
        await ctx.sleep(3600)

    async def approval(ctx: Context) -> None:
        await ctx.approval(f"Pay {next(counter)}?")

    async def signal(ctx: Context) -> float:
        return await ctx.wait_for("a") + time.time()

    with pytest.raises(AssertionError, match="after a sleep, the rerun reports other usage"):
        checked(usage)
    with pytest.raises(AssertionError, match="does not come to the approval 'Pay"):
        checked(approval, answers=[True, True])
    with pytest.raises(AssertionError, match="after the wait for the signal 'a', the rerun ends with"):
        checked(signal, sent={"a": 1})


def test_time_passes_for_each_wait_in_turn_and_a_restart_keeps_it():
    tries, lives = [], []

    def lifespan():
        lives.append(1)
        yield

    agent = Agent("shop", lifespan=lifespan)

    @agent.skill(task=True, resume=True)
    async def chase(ctx: Context) -> str:
        for _ in range(3):
            try:
                return await ctx.ask("Paid?", timeout=timedelta(days=3))
            except Problem:
                await ctx.step("remind", tries.append, 1)
        return "written off"

    with TestClient(agent) as client:
        task = client.submit("chase")
        client.advance(timedelta(days=7))
        assert (len(tries), task.status()) == (2, "input-required")
        client.restart()
        client.advance(timedelta(days=1))
        assert (len(tries), len(lives)) == (2, 2)
        client.advance(timedelta(days=30))
        assert task.get()["result"] == "written off"
        with pytest.raises(ValueError, match="not negative"):
            client.advance(-1)


@pytest.mark.parametrize("task", [False, True])
def test_a_failed_call_has_its_cause(task):
    @skill(task=task)
    def divide() -> float:
        return 1 / 0

    @skill
    async def relay(ctx: Context) -> None:
        await ctx.call("divide")

    with TestClient([divide, relay]) as client:
        with pytest.raises(Problem, match="internal") as raised:
            client.call("divide")
        assert type(raised.value.__cause__) is ZeroDivisionError
        with pytest.raises(Problem, match="bad-gateway") as raised:
            client.call("relay")
        assert type(raised.value.__cause__.__cause__) is ZeroDivisionError
