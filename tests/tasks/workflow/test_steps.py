"""Steps' failures, order, identity and values, across a rerun."""

import array
import asyncio
import concurrent.futures
import contextlib
import inspect
import itertools
import sqlite3
import threading
import time
import uuid
from collections import defaultdict
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy
import pandas
import pytest
from sqlmodel import Field, Session, SQLModel, StaticPool, create_engine, select

from agentserve import Context, Problem, Step, SyncContext, skill
from agentserve.tasks.workflow import order
from agentserve.testing import TestClient
from tests.support.waiting import LONG, until
from tests.support.workflows import Basket


async def test_a_step_that_was_timed_out_by_asyncio_stays_so(host):
    sent, calls = [], []

    async def quote(ctx: Context) -> None:
        async def slow():
            calls.append(1)
            await asyncio.sleep(0 if sent else 60)
            return "late"

        try:
            value = await asyncio.wait_for(ctx.step("s", slow), 0.2)
        except TimeoutError:
            value = "fallback"
        await ctx.step("send", sent.append, value)
        await ctx.ask("?")

    await (await host(quote)).rerun("quote")
    assert sent == ["fallback"] and len(calls) <= 1


@pytest.mark.parametrize("head_start", [0, 0.3])
async def test_a_race_keeps_its_winner(host, head_start):
    acted = []

    async def race(ctx: Context) -> None:
        won = asyncio.Event()

        async def quick():
            await asyncio.sleep(head_start)  # outside any step, so a rerun takes as long
            return await ctx.step("quick", lambda: "quick")

        async def slow():
            await won.wait()
            return "slow"

        racers = [asyncio.create_task(ctx.step("slow", slow)), asyncio.create_task(quick())]
        done, _ = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        won.set()
        await asyncio.wait(racers)
        await ctx.step("act", acted.append, sorted(racer.result() for racer in done))
        await ctx.ask("?")

    await (await host(race)).rerun("race")
    assert acted == [["quick"]]


async def test_steps_that_end_together_reach_the_skill_one_by_one(host):
    seen = []

    async def crowd(ctx: Context) -> None:
        async def work(number):
            await asyncio.sleep(0.001 * (number * 7 % 5))
            return number

        waiting, order = {asyncio.create_task(ctx.step("work", work, number)) for number in range(50)}, []
        while waiting:
            done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            order.append([each.result() for each in done])
        seen.append(order)
        await ctx.ask("?")

    await (await host(crowd)).rerun("crowd")
    assert seen[0] == seen[1] and len(seen[0]) == 50


class Slotted:
    __slots__ = ("items",)

    def __init__(self, items):
        self.items = items


class Locked(Basket):
    def __init__(self, items):
        super().__init__(items)
        self.lock = threading.Lock()


HOLDERS = {
    "list": list,
    "object": Basket,
    "slots": Slotted,
    "array": lambda items: array.array("i", items),
    "numpy": numpy.array,
    "objects in numpy": lambda items: numpy.array(items, dtype=object),
    "scalar": lambda items: [numpy.int64(item) for item in items],
    "frame": lambda items: pandas.DataFrame({"x": items}),
    "array in an object": lambda items: Basket(numpy.array(items)),
}


def total(values):
    values = values["x"] if isinstance(values, pandas.DataFrame) else getattr(values, "items", values)
    return int(sum(values))


def in_turn(holder, name=lambda items: "sum", call=None):
    """Two branches, of which the first comes last to its step in the first run, and first in the rerun."""
    runs = []

    async def totals(ctx: Context) -> list[int]:
        runs.append(1)
        other = asyncio.Event()

        async def branch(items, waits):
            if waits:
                await other.wait()
                await asyncio.sleep(0.01)
            elif len(runs) > 1:
                other.set()
            try:
                held = holder(items)
                return await (call(ctx, held) if call else ctx.step(name(items), total, held))
            finally:
                other.set()

        found = await asyncio.gather(branch([1, 2], len(runs) == 1), branch([10, 20], len(runs) > 1))
        await ctx.ask("?")
        return found

    return totals


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
async def test_results_never_swap(host, holder):
    assert await (await host(in_turn(holder))).rerun("totals") == [3, 30]


async def test_the_object_of_a_method_is_an_argument(host):
    class Summing(Basket):
        def total(self):
            return sum(self.items)

    totals = in_turn(Summing, call=lambda ctx, basket: ctx.step("sum", basket.total))
    assert await (await host(totals)).rerun("totals") == [3, 30]


@pytest.mark.parametrize(
    "holder", [Locked, lambda items: (item for item in items)], ids=["lock", "generator"]
)
async def test_concurrent_steps_that_cannot_be_compared_need_a_key(host, holder):
    keyed = skill(in_turn(holder, lambda items: Step("sum", key=items)), id="keyed", task=True, resume=True)
    served = await host(in_turn(holder), keyed)
    with pytest.raises(Problem, match=r"409.*step 'sum'.*(Locked|generator).*Step\('sum', key="):
        await served.rerun("totals")
    assert await served.rerun("keyed") == [3, 30]


async def test_steps_that_are_written_in_a_row_need_no_key(host):
    ran = []

    async def pings(ctx: Context) -> list[int]:
        def ping(db):
            ran.append(1)
            return db.items[0]

        async def alone(number):
            return await ctx.step("ping", ping, Locked([number]))

        found = await asyncio.gather(*(ctx.step("ping", ping, Locked([number])) for number in range(3)))
        found += [await asyncio.create_task(alone(number)) for number in (3, 4)]
        with contextlib.closing(sqlite3.connect(":memory:")) as db:
            found += await asyncio.gather(*(asyncio.create_task(shared(ctx, db)) for _ in range(2)))
        await ctx.ask("?")
        return found

    async def shared(ctx, db):
        return await ctx.step("shared", lambda db: ran.append(1) or 5, db)

    assert await (await host(pings)).rerun("pings") == [0, 1, 2, 3, 4, 5, 5]
    assert len(ran) == 7


async def test_a_service_whose_content_changes_repeats_no_step(host):
    class Mailer:
        def __init__(self):
            self.session, self.count = uuid.uuid4(), 0

    sent = []

    async def mail(ctx: Context) -> list[str]:
        def send(mailer, to):
            mailer.count += 1
            sent.append(to)
            return f"{to} {len(sent)}"

        async def branch(to):
            return (await ctx.step("send", send, mailer, to))[0]

        mailer = Mailer()
        found = [await ctx.step("send", send, mailer, "a") for _ in range(2)]
        found += await asyncio.gather(branch("b"), branch("c"))
        await ctx.ask("?")
        return found

    assert await (await host(mail)).rerun("mail") == ["a 1", "a 2", "b", "c"]
    assert sorted(sent) == ["a", "a", "b", "c"]


async def test_a_deploy_may_add_and_remove_steps(host):
    ran, names = [], ["a", "b", "c", "d"]

    async def steps(ctx: Context) -> list[str]:
        found = [
            await ctx.step(name, lambda db, name=name: ran.append(name) or name, Locked([])) for name in names
        ]
        await ctx.ask("?")
        return found

    served = await host(steps)
    task = await served.client.submit("steps")
    await served.parked(task)
    names[:] = ["new", "a", "d", "c"]
    await task.answer("")
    assert (await task.result(), ran) == (names, ["a", "b", "c", "d", "new"])


async def test_an_approval_that_a_deploy_rewords_is_listed_as_cancelled(host):
    texts = ["Old?"]

    async def approve(ctx: Context) -> bool:
        await ctx.approval(texts[-1])
        return True

    served = await host(approve)
    task = await served.client.submit("approve")
    await served.parked(task)
    texts.append("New?")
    await task.answer(True)

    async def reworded():
        return (asked := (await task.get())["question"]) and asked["text"] == "New?" and asked

    assert (await until(reworded))["schema"]["$defs"]["Decision"]["title"] == "Decision"
    shown = {step["name"]: step["status"] for step in await task.steps()}
    assert shown == {"Old?": "cancelled", "New?": "running"}


async def test_a_record_that_no_longer_fits_cannot_be_caught(host):
    done = []

    def old() -> int:
        return 1

    def new() -> str:
        return "1"

    async def changing(ctx: Context) -> None:
        try:
            await ctx.step("count", versions[0])
        except Exception:
            await ctx.step("fall back", done.append, "fall back")
        await ctx.ask("?")

    versions = [old]
    served = await host(changing)
    task = await served.client.submit("changing")
    await served.parked(task)
    versions[0] = new
    await task.answer("")
    with pytest.raises(Problem, match=r"409.*step 'count' no longer fits"):
        await task.result()
    assert done == []


class Hero(SQLModel, table=True):
    __tablename__ = "replayed_hero"
    id: int | None = Field(default=None, primary_key=True)
    name: str


async def test_values_behave_as_they_did_in_the_first_run(host, stack):
    engine = create_engine("sqlite://", poolclass=StaticPool, connect_args={"check_same_thread": False})
    stack.callback(engine.dispose)
    Hero.__table__.create(engine)

    def save(hero):
        with Session(engine) as db:
            db.add(hero)
            db.commit()
            db.refresh(hero)
        return hero

    async def values(ctx: Context) -> list:
        moment = await ctx.step("moment", datetime, 2027, 3, 27, 9, tzinfo=ZoneInfo("Europe/Paris"))
        lists = await ctx.step("lists", lambda: defaultdict(list, a=[1]))
        mean = await ctx.step("mean", lambda: numpy.mean([1, 2]))
        numbers = await ctx.step("numbers", lambda: numpy.array([1, 2]))
        hero = await ctx.step("hero", lambda: save(Hero(name="Ann")))
        await ctx.ask("?")
        hero.name = "Bo"
        save(hero)
        return [(moment + timedelta(days=1)).isoformat(), lists["b"], mean.item(), (numbers * 2).tolist()]

    assert await (await host(values)).rerun("values") == ["2027-03-28T09:00:00+02:00", [], 1.5, [2, 4]]
    with Session(engine) as db:
        assert [hero.name for hero in db.exec(select(Hero))] == ["Bo"]


def failing(tries, ctx, succeeds_at=None, error=ConnectionError):
    def charge():
        tries.append((ctx.step_key, threading.get_ident()))
        if len(tries) != succeeds_at:
            raise error(len(tries))
        return "paid"

    return charge


async def test_waits_double_and_a_long_one_parks_the_task_with_its_count(host):
    tries = []

    async def pay(ctx: Context) -> int:
        try:
            await ctx.step(Step("charge", attempts=4, backoff=timedelta(hours=1)), failing(tries, ctx))
        except ConnectionError as error:
            return error.args[0]

    served = await host(pay)
    task = await served.client.submit("pay")
    for count, hours in [(1, 1), (2, 2), (3, 4)]:
        await served.parked(task)
        wait = (await served.record(task)).wake - (await served._tasks()).repository.clock.now()
        assert 0.78 * hours < wait / 3600 <= hours
        await served.client.restart()
        await served.client.advance(wait - 60)
        assert (len(tries), await task.status()) == (count, "running")
        await served.client.advance(60)
    assert await task.result() == 4
    assert len({key for key, _ in tries}) == 1


@pytest.mark.parametrize("task", [False, True])
async def test_retries_in_blocking_code_stay_on_its_thread(task):
    tries = []

    @skill(task=task)
    def pay(ctx: SyncContext) -> list:
        paid = ctx.step(Step("charge", attempts=3, backoff=0), failing(tries, ctx, succeeds_at=3))
        with pytest.raises(StopIteration):
            ctx.step(Step("next", attempts=2, backoff=0), next, iter(()))
        with pytest.raises(KeyError):
            ctx.step(
                Step("other", attempts=3, backoff=0, retry_on=OSError), failing(tries, ctx, error=KeyError)
            )
        return [paid, len(tries), {thread for _, thread in tries} == {threading.get_ident()}]

    async with TestClient(pay) as client:
        assert await client.call("pay") == ["paid", 4, True]


@pytest.mark.parametrize("task", [False, True])
@pytest.mark.parametrize("code", ["async", "thread", "blocking skill"])
async def test_a_step_times_out_and_is_tried_again(task, code, stack):
    tries, never = [], threading.Event()
    stack.callback(never.set)
    step = Step("think", attempts=2, timeout=100)

    async def hang():
        tries.append(1)
        await asyncio.Event().wait()

    def block():
        tries.append(1)
        never.wait(60)

    async def think(ctx: Context) -> None:
        await ctx.step(step, hang if code == "async" else block)

    def think_sync(ctx: SyncContext) -> None:
        ctx.step(step, block)

    chosen = skill(think_sync if code == "blocking skill" else think, id="think", task=task, timeout=None)
    client = await stack.enter_async_context(TestClient(chosen))
    call = asyncio.ensure_future(client.call("think"))
    await until(lambda: tries)
    await client.advance(101)
    await until(lambda: len(tries) == 2)
    await client.advance(101)
    with pytest.raises(Problem, match=r"504 timeout: Step 'think' ran into its timeout of 100 s"):
        await call


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"attempts": 0}, "attempts is a whole number"),
        ({"backoff": -1}, "backoff is a number of seconds or a timedelta"),
        ({"timeout": "1s"}, "timeout is a number of seconds or a timedelta"),
        ({"timeout": 0}, "timeout is longer than zero"),
        ({"retry_on": OSError()}, "retry_on is an exception class"),
    ],
)
def test_a_bad_option_is_named(options, said):
    with pytest.raises((TypeError, ValueError), match=said):
        Step("charge", **options)


async def test_every_keyword_goes_to_the_function(host):
    keywords = {"name": 1, "key": 2, "timeout": 3, "attempts": 4, "function": 5}

    async def echo(ctx: Context) -> dict:
        return await ctx.step("echo", dict, **keywords)

    assert await (await host(echo)).client.call("echo") == keywords


async def test_a_blocking_skill_s_threads_get_their_outcomes_in_the_first_order(host):
    seen = []

    def pooled(ctx: SyncContext) -> None:
        def work(number):
            time.sleep(0.15 * (2 - number))
            return number

        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            started = [pool.submit(ctx.step, "work", work, number) for number in range(3)]
            seen.append([each.result() for each in concurrent.futures.as_completed(started)])
        ctx.ask("?")

    await (await host(pooled)).rerun("pooled")
    assert seen[0] == seen[1]


async def test_two_thousand_steps_in_a_row_and_side_by_side(host):
    count = itertools.count()

    async def many(ctx: Context) -> int:
        async def work(*_):
            return next(count)

        found = [await ctx.step("row", work) for _ in range(1000)]
        found += await asyncio.gather(*(ctx.step("side", work, numpy.array([n])) for n in range(1000)))
        await ctx.ask("?")
        return found == sorted(found) and len(set(found))

    assert await (await host(many)).rerun("many") == next(count) == 2000


@pytest.mark.parametrize("timer", ["wait_for", "timeout"])
async def test_a_timer_does_not_run_out_while_a_record_waits_for_its_turn(host, timer):
    done, napped = [], asyncio.Event()

    async def pay(ctx: Context) -> None:
        async def other():
            await asyncio.sleep(0.4)
            await ctx.step("other", done.append, "other")
            napped.set()

        async def charge():
            await napped.wait()
            done.append("charge")

        async def branch():
            limit = 0.05 if done else 60  # as if the rerun had come here sooner
            try:
                if timer == "wait_for":
                    return await asyncio.wait_for(ctx.step("charge", charge), limit)
                async with asyncio.timeout(limit):
                    await ctx.step("charge", charge)
            except TimeoutError:
                await ctx.step("invoice", done.append, "invoice")

        await asyncio.gather(other(), branch())
        await ctx.ask("?")

    await (await host(pay)).rerun("pay")
    assert done == ["other", "charge"]


async def test_a_step_that_ended_after_the_skill_stopped_waiting_is_late_again(host):
    sent, gave_up, ended = [], asyncio.Event(), asyncio.Event()

    async def quote(ctx: Context) -> None:
        async def send(value):
            gave_up.set()
            await ended.wait()
            sent.append(value)

        late = asyncio.create_task(ctx.step("late", lambda: gave_up.wait()))
        late.add_done_callback(lambda _: ended.set())
        done, _ = await asyncio.wait([late], timeout=0.1)
        await ctx.step("send", send, "late" if done else "fallback")
        await ctx.ask("?")

    await (await host(quote)).rerun("quote")
    assert sent == ["fallback"]


async def test_a_step_that_was_cut_off_does_not_wait_out_another_branch_s_sleeps(host, monkeypatch):
    monkeypatch.setattr(order, "_SLACK_SECONDS", LONG)  # so that a pause of this process is no missed step
    runs, begun = [], asyncio.Event()

    async def beat(ctx: Context) -> bool:
        async def work():
            runs.append(1)
            if len(runs) == 1:
                await asyncio.Event().wait()
            begun.set()

        async def heart():
            if runs and beats:  # stands for a sleep, which here would last until the other step has begun
                await begun.wait()
            await ctx.step("beat", beats.append, 1)

        await asyncio.gather(heart(), ctx.step("work", work))
        return not ctx._call.journal.order._missed

    beats = []
    served = await host(beat, grace=0.2)
    task = await served.client.submit("beat")
    await until(lambda: runs and beats)
    await served.client.restart()
    assert (await task.result(), beats) == (True, [1])


async def test_changed_arguments_are_logged(host, caplog):
    currency = ["USD"]

    async def pay(ctx: Context) -> bool:
        await ctx.step("charge", str, currency.pop() if currency else "EUR")
        await ctx.ask("?")
        return inspect.iscoroutinefunction(ctx.step)

    assert await (await host(pay)).rerun("pay") is True
    assert "has not come to its step 'charge'" in caplog.text


@pytest.mark.parametrize("jump", [3600, -3600])
async def test_a_step_renews_the_lease_only_when_it_is_due(host, monkeypatch, jump):
    ahead = 0

    async def work(ctx: Context) -> list[float]:
        nonlocal ahead
        attempt = ctx._call.journal.attempt
        first, clock, moved = attempt.task.lease, attempt._clock, []
        monkeypatch.setattr(attempt, "_clock", lambda: clock() + ahead)
        for ahead in (0, jump):
            await ctx.step("one", str, ahead)
            moved.append((await attempt.repository.load(attempt.task.id)).lease - first)
        return moved

    same, renewed = await (await host(work, lease=7200)).client.call("work")
    assert (same, renewed) == (0, pytest.approx(jump, abs=600))
