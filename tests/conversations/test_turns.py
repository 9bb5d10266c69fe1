"""State, and turns that run one at a time."""

import asyncio
import threading
import uuid
from dataclasses import dataclass, field
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, Secret, SecretStr, model_validator

from agentserve import (
    Agent,
    Context,
    Conversation,
    DefinitionError,
    Depends,
    Message,
    Principal,
    Problem,
    Schedule,
    SyncContext,
    skill,
)
from agentserve.storage.contract import StoreError
from agentserve.testing import TestClient
from tests.support.waiting import until

DAY = 24 * 3600
EITHER_WAY = pytest.mark.parametrize("task", [False, True], ids=["direct", "task"])


class Cart(BaseModel):
    items: list[str] = []


@skill
async def add(item: str, talk: Conversation[Cart]) -> list[str]:
    before = [*talk.state.items]
    await asyncio.sleep(0)
    talk.state.items = [*before, item]
    if item == "bad":
        raise Problem(422, "No.")
    return talk.state.items


def holding(**options):
    """A skill that adds an item once the test lets it."""
    begun, release = asyncio.Event(), asyncio.Event()

    @skill(**options)
    async def hold(talk: Conversation[Cart]) -> None:
        talk.state.items.append("held")
        begun.set()
        await release.wait()

    return hold, begun, release


async def refusal(call):
    with pytest.raises(Problem) as caught:
        await call
    return caught.value


@EITHER_WAY
async def test_state_is_saved_with_a_success_and_only_then(talker, task):
    shop = await talker(skill(add, task=task))
    assert (await refusal(shop.call("add", {"item": "bad"}))).status == 422
    await shop.queued(0)
    assert await shop.stored() is None
    assert await shop.call("add", {"item": "tea"}) == ["tea"]
    assert await shop.state() == {"items": ["tea"]}
    await refusal(shop.call("add", {"item": "bad"}))
    await shop.client.restart()
    assert await shop.call("add", {"item": "milk"}) == ["tea", "milk"]
    assert (await shop.stored()).turns == 2


@EITHER_WAY
async def test_callers_agents_and_ids_each_have_their_own(talker, task):
    shop = await talker(skill(add, task=task), others=[Agent("other", skills=[add])])
    await shop.call("shop/add", {"item": "tea"})
    for who in (Principal("bob"), Principal("alice", tenant="acme"), Principal("alice", issuer="elsewhere")):
        assert await shop.call("shop/add", {"item": "x"}, principal=who) == ["x"]
    assert await shop.call("other/add", {"item": "x"}) == ["x"]
    assert await shop.call("shop/add", {"item": "x"}, conversation="d") == ["x"]
    assert await shop.call("shop/add", {"item": "x"}, conversation=None, meta={"x-session-id": "c"}) == [
        "tea",
        "x",
    ]
    for _ in range(2):
        baggage = {"baggage": "session.id=c"}
        assert await shop.call("shop/add", {"item": "x"}, conversation=None, meta=baggage) == ["x"]


@EITHER_WAY
@pytest.mark.parametrize(
    ("named", "who", "said"),
    [("short", None, "16 characters"), ("x" * 257, Principal("a"), "256"), ("é", Principal("a"), "ASCII")],
)
async def test_an_id_that_cannot_be_used_is_refused(talker, task, named, who, said):
    shop = await talker(skill(add, task=task))
    problem = await refusal(shop.call("add", {"item": "x"}, conversation=named, principal=who))
    assert problem.code == "malformed" and said in problem.detail


async def test_calls_and_tasks_take_their_turns_in_order_of_arrival(talker):
    hold, begun, release = holding()
    shop = await talker(hold, add, skill(add, id="later", task=True), task_concurrency=1)
    turns = [asyncio.ensure_future(shop.call("hold"))]
    await begun.wait()
    for number in range(20):
        turns.append(
            asyncio.ensure_future(shop.call("add" if number % 3 else "later", {"item": str(number)}))
        )
        await shop.queued(number + 2)
    release.set()
    await asyncio.gather(*turns)
    assert (await shop.state())["items"] == ["held", *map(str, range(20))]


async def test_a_task_that_waits_for_its_turn_says_so_and_outlives_a_restart(talker):
    @skill(task=True, resume=True)
    async def nap(talk: Conversation[Cart], ctx: Context) -> None:
        talk.state.items.append("nap")
        await ctx.sleep(DAY)

    shop = await talker(nap, skill(add, task=True))
    first = await shop.submit("nap")
    dropped, kept = await shop.submit("add", {"item": "a"}), await shop.submit("add", {"item": "b"})
    view = await kept.get()
    assert (view["status"], view["waiting"], view["attempt"]) == (
        "running",
        {"for": "turn", "name": None, "until": None},
        0,
    )
    await shop.parked(first)
    await shop.client.restart()
    await dropped.cancel()
    await shop.client.advance(DAY)
    assert await kept.result() == ["nap", "b"]
    assert (await kept.get())["waiting"] is None


@EITHER_WAY
async def test_reject_refuses_and_a_reader_neither_waits_nor_writes(talker, task):
    hold, begun, release = holding(task=task)
    shop = await talker(
        hold, skill(add, busy="reject", task=task), skill(add, id="look", read_only=True, task=task)
    )
    await shop.call("add", {"item": "tea"})
    held = asyncio.ensure_future(shop.call("hold"))
    await begun.wait()
    assert (await refusal(shop.call("add", {"item": "x"}))).status == 409
    assert await shop.call("look", {"item": "x"}) == ["tea", "x"]
    release.set()
    await held
    assert await shop.state() == {"items": ["tea", "held"]}


@EITHER_WAY
async def test_interrupt_stops_the_turns_ahead(talker, task):
    hold, begun, _ = holding(task=task)
    shop = await talker(hold, skill(add, busy="interrupt", task=task))
    ahead = [asyncio.ensure_future(refusal(shop.call("hold"))) for _ in range(3)]
    await begun.wait()
    await shop.queued(3)
    assert await shop.call("add", {"item": "x"}) == ["x"]
    assert [problem.code for problem in await asyncio.gather(*ahead)] == ["cancelled"] * 3


@EITHER_WAY
async def test_nothing_queues_behind_a_question(talker, task):
    asked, answer = asyncio.Event(), asyncio.Event()

    @skill(task=task)
    async def confirm(talk: Conversation[Cart], ctx: Context) -> None:
        talk.state.items.append(await ctx.ask("Which one?"))

    async def on_ask(question):
        asked.set()
        await answer.wait()
        return "that"

    shop = await talker(confirm, add)
    first = asyncio.ensure_future(shop.call("confirm", on_ask=on_ask))
    await asked.wait()
    problem = await refusal(shop.call("add", {"item": "x"}))
    assert problem.status == 409 and "Which one?" in problem.detail
    assert bool(problem.extensions["task"]) == task
    answer.set()
    await first
    assert await shop.call("add", {"item": "x"}) == ["that", "x"]


async def test_a_thread_that_outlasts_its_call_keeps_the_turn(talker):
    begun, release = threading.Event(), threading.Event()

    @skill(timeout=100)
    def slow(talk: Conversation[Cart], ctx: SyncContext) -> None:
        begun.set()
        release.wait(60)
        talk.state.items.append("late")

    shop = await talker(slow, add)
    timed_out = asyncio.ensure_future(refusal(shop.call("slow")))
    await until(begun.is_set)
    await shop.client.advance(100)
    assert (await timed_out).code == "timeout"
    following = asyncio.ensure_future(shop.call("add", {"item": "x"}))
    await shop.queued(2)
    release.set()
    assert await following == ["x"]


async def test_a_cancelled_task_keeps_the_turn_while_it_cleans_up(talker):
    release, seen = asyncio.Event(), []

    @skill(task=True, resume=True)
    async def nap(talk: Conversation[Cart], ctx: Context) -> None:
        try:
            await ctx.sleep(DAY)
        finally:
            seen.append(await ctx.step("undo", release.wait))

    shop = await talker(nap, add)
    await shop.parked(task := await shop.submit("nap"))
    await task.cancel()
    following = asyncio.ensure_future(shop.call("add", {"item": "x"}))
    await shop.queued(2)
    release.set()
    assert (await following, seen) == (["x"], [True])


async def test_deleting_a_task_or_the_conversation_frees_those_that_wait(talker):
    hold, begun, _ = holding(task=True)
    shop = await talker(hold, add)
    task = await shop.submit("hold")
    await begun.wait()
    following = asyncio.ensure_future(shop.call("add", {"item": "x"}))
    await shop.queued(2)
    await task.delete()
    assert await following == ["x"]

    tasks = [await shop.submit("hold") for _ in range(3)]
    await (await shop.runtime()).services["conversations"].erase((await shop.stored()).key)
    assert [await task.status() for task in tasks] == ["cancelled"] * 3
    assert await shop.stored() is None


async def test_a_direct_turn_whose_conversation_is_deleted_does_not_bring_it_back(talker):
    hold, begun, _ = holding()
    shop = await talker(hold)
    held = asyncio.ensure_future(refusal(shop.call("hold")))
    await begun.wait()
    await (await shop.runtime()).services["conversations"].erase((await shop.stored()).key)
    assert "deleted" in (await held).detail
    assert await shop.stored() is None


async def test_a_drain_sends_waiting_calls_away_and_lets_the_turn_finish(talker):
    hold, begun, release = holding()
    shop = await talker(hold, add, grace=60)
    held = asyncio.ensure_future(shop.call("hold"))
    await begun.wait()
    waiting = asyncio.ensure_future(refusal(shop.call("add", {"item": "x"}, retries=0)))
    await shop.queued(2)
    restart = asyncio.ensure_future(shop.client.restart())
    assert (await waiting).status == 503
    release.set()
    await asyncio.gather(held, restart)
    assert await shop.state() == {"items": ["held"]}


@EITHER_WAY
async def test_a_repeated_key_is_one_turn(talker, task):
    shop = await talker(skill(add, task=task))
    for _ in range(2):
        assert await shop.call("add", {"item": "x"}, idempotency_key="k") == ["x"]
    other = await refusal(shop.call("add", {"item": "x"}, idempotency_key="k", conversation="d"))
    assert other.code == "idempotency-mismatch"


@EITHER_WAY
@pytest.mark.parametrize("lands", [False, True])
async def test_a_save_that_is_in_doubt_is_made_once(talker, monkeypatch, task, lands):
    shop = await talker(skill(add, task=task))
    store, faults = (await shop.runtime()).store, []
    write = store.write

    async def failing_once(*writes):
        if not faults and any("state" in each.entries for each in writes):
            faults.append(lands and await write(*writes))
            raise StoreError("the connection broke")
        return await write(*writes)

    monkeypatch.setattr(store, "write", failing_once)
    assert await shop.call("add", {"item": "x"}, idempotency_key="k") == ["x"]
    assert (faults, (await shop.stored()).turns) == ([lands], 1)
    assert await shop.call("add", {"item": "x"}, idempotency_key="k") == ["x"]


async def test_a_turn_that_failed_in_an_outage_frees_its_conversation_afterwards(talker, monkeypatch):
    async def down(*writes):
        raise StoreError("the connection broke")

    async def fail(talk: Conversation[Cart]) -> None:
        monkeypatch.setattr(store, "write", down)
        raise Problem(502, "Not now.")

    shop = await talker(fail, lease=1)
    store = (await shop.runtime()).store
    write = store.write
    await refusal(shop.call("fail"))
    assert len((await shop.stored()).queue) == 1
    monkeypatch.setattr(store, "write", write)
    await shop.queued(0)  # or another replica would see a live holder, and refuse a turn that does not wait


@EITHER_WAY
async def test_a_direct_call_shares_the_turn_and_a_child_task_cannot(talker, task):
    @skill(task=task)
    async def both(talk: Conversation[Cart], ctx: Context) -> list[str]:
        talk.state.items.append("own")
        await ctx.call("add", {"item": "called"})
        await ctx.call("other/back")
        await ctx.call("look", {"item": "unsaved"})
        assert "led to it" in (await refusal(ctx.submit("add", {"item": "child"}))).detail
        assert "409 conflict" in (await refusal(ctx.call("other/back_later"))).detail
        return talk.state.items

    async def back(ctx: Context) -> None:
        await ctx.call("shop/add", {"item": "back"})

    other = Agent("other", skills=[skill(back), skill(back, id="back_later", task=True)])
    shop = await talker(both, add, skill(add, id="look", read_only=True), others=[other])
    assert await shop.call("shop/both") == ["own", "called", "back"]
    assert (await shop.state(), (await shop.stored()).turns) == ({"items": ["own", "called", "back"]}, 1)


@dataclass
class Order:
    number: str = field(default_factory=lambda: uuid.uuid4().hex)
    lines: list[str] = field(default_factory=list)


async def test_a_rerun_has_what_steps_and_calls_did_to_the_conversation(talker):
    runs = []

    async def note(line: str, talk: Conversation[Order]) -> None:
        talk.state.lines.append(line)

    def write(lines, line, number):
        runs.append(line)
        lines.append(line)

    async def echo(line):
        await asyncio.sleep(0)
        return line

    @skill(task=True, resume=True)
    async def build(talk: Conversation[Order], ctx: Context) -> list[str]:
        async def branch(line):
            lines.append(await ctx.step("echo", echo, line))

        lines = talk.state.lines
        lines.append("first")
        await ctx.step("write", write, lines, "step", talk.state.number)
        await ctx.call("note", {"line": "call"})
        await ctx.step("say", lambda: talk.add(Message.of("Said in a step.", role="assistant")))
        await asyncio.gather(*map(branch, "abcde"))
        talk.add(Message.of("Said outside.", role="assistant"))
        lines.append(await ctx.ask("And?"))
        return lines

    shop = await talker(build, note)
    await shop.parked(task := await shop.submit("build"))
    await task.answer("last")
    lines = await task.result()
    assert (lines[:3], sorted(lines[3:-1]), lines[-1]) == (["first", "step", "call"], [*"abcde"], "last")
    assert (runs, (await shop.state())["lines"]) == (["step"], lines)
    assert await shop.texts() == ["Said in a step.", "Said outside."]


async def test_a_reader_that_is_parked_sees_what_it_first_saw(talker):
    @skill(task=True, resume=True, read_only=True)
    async def look(talk: Conversation[Cart], ctx: Context) -> list[str]:
        await ctx.ask("Ready?")
        return talk.state.items

    shop = await talker(look, add)
    await shop.call("add", {"item": "tea"})
    await shop.parked(task := await shop.submit("look"))
    await shop.call("add", {"item": "milk"})
    await task.answer("yes")
    assert await task.result() == ["tea"]


@pytest.mark.parametrize("moved_on", [False, True])
async def test_a_retry_is_a_turn_and_never_overwrites_later_ones(talker, moved_on):
    failures = [Problem(502, "Not now.")]

    def charge():
        if failures:
            raise failures.pop()

    @skill(task=True, resume=True)
    async def buy(talk: Conversation[Cart], ctx: Context) -> list[str]:
        await ctx.step("pick", lambda: talk.state.items.append("picked"))
        await ctx.step("charge", charge)
        return talk.state.items

    shop = await talker(buy, add)
    await refusal((task := await shop.submit("buy")).result())
    if moved_on:
        await shop.call("add", {"item": "tea"})
        assert "has changed" in (await refusal((await task.retry()).result())).detail
    else:
        await (await task.retry()).result()
    assert await shop.state() == {"items": ["tea" if moved_on else "picked"]}


async def test_dependencies_and_sync_skills_share_it_and_a_bare_one_leaves_the_state_alone(talker):
    def cart_of(talk: Conversation[Cart]) -> Cart:
        return talk.state

    def put(cart: Annotated[Cart, Depends(cart_of)], talk: Conversation[Cart]) -> str:
        cart.items.append("put")
        assert talk.state is cart
        return talk.id

    def bare(talk: Conversation) -> list[str]:
        talk.state["other"] = 1
        return talk.state.pop("items")

    shop = await talker(put, bare)
    assert (await shop.call("put"), await shop.call("bare")) == ("c", ["put"])
    assert await shop.state() == {"items": ["put"]}


@EITHER_WAY
async def test_state_that_no_longer_fits_is_a_conflict_and_stays(talker, task):
    class Counted(BaseModel):
        items: int = 0

    @skill(task=task)
    async def count(talk: Conversation[Counted]) -> None:
        talk.state.items = 1

    await (await talker(add)).call("add", {"item": "tea"})
    later = await talker(count)
    problem = await refusal(later.call("count"))
    assert (problem.code, problem.errors[0]["pointer"]) == (
        "conflict",
        "/items",
    ) and "Counted" in problem.detail
    assert await later.state() == {"items": ["tea"]}


def packing(default):
    """One version of a skill that waits, whose `bags` are of the default's type."""

    class Trip(BaseModel):
        id: str = Field(default_factory=lambda: uuid.uuid4().hex)
        bags: type(default) = default

    @skill(task=True, resume=True)
    async def pack(talk: Conversation[Trip], ctx: Context, in_step: bool = False) -> list:
        if in_step:
            await ctx.step("add", lambda: setattr(talk.state, "bags", 1))
        same = await ctx.step("id", lambda: talk.state.id) == talk.state.id
        return [await ctx.ask("Sure?"), same, talk.state.bags]

    return pack


async def test_a_first_turn_that_waits_through_a_deploy_takes_the_new_defaults(talker):
    old = await talker(packing(0))
    await old.parked(task := await old.submit("pack"))
    (await old.runtime()).tasks.scheduler.stopped = True
    await talker(packing([]))
    await task.answer("yes")
    assert await task.result() == ["yes", True, []]


@pytest.mark.parametrize("stored", [True, False], ids=["stored", "recorded"])
async def test_a_waiting_turn_whose_state_does_not_fit_is_left_to_another_build(talker, stored):
    old = await talker(packing(0))
    await old.parked(task := await old.submit("pack", {"in_step": True}))
    if stored:
        await task.answer("yes")
        await task.result()
        await old.parked(task := await old.submit("pack"))
    engine = (await old.runtime()).tasks
    engine.scheduler.stopped = True
    await talker(packing([]), version="0.2.0")
    await task.answer("yes")

    async def tried():
        record = await engine.repository.load(task.id)
        return record.declined or record.finished

    await until(tried)
    engine.scheduler.stopped = False
    assert await task.result() == ["yes", True, 1]


async def test_an_older_version_keeps_the_members_that_it_lacks_but_a_rename_is_done_once(talker):
    class Line(BaseModel):
        name: str

    class Old(BaseModel):
        lines: list[Line] = []

    class Renamed(Old):
        voucher: str = ""

        @model_validator(mode="before")
        @classmethod
        def rename(cls, given):
            return given | {"voucher": given["coupon"]} if "coupon" in given else given

    async def newer(talk: Conversation) -> None:
        talk.state = {"lines": [{"name": "tea", "price": 3}], "coupon": "A"}

    async def older(talk: Conversation[Old]) -> None:
        talk.state.lines.insert(0, Line(name="milk"))

    async def renamed(talk: Conversation[Renamed]) -> None:
        talk.state.voucher += "B"

    await (await talker(newer)).call("newer")
    await (shop := await talker(older)).call("older")
    assert await shop.state() == {"lines": [{"name": "milk"}, {"name": "tea", "price": 3}], "coupon": "A"}
    shop = await talker(renamed)
    await shop.call("renamed"), await shop.call("renamed")
    assert (await shop.state())["voucher"] == "ABB"


@EITHER_WAY
@pytest.mark.parametrize("value", [[1], object(), "x"])
async def test_a_state_that_could_not_be_read_back_fails_its_turn(talker, task, value):
    @skill(task=task)
    async def spoil(talk: Conversation[Cart]) -> None:
        talk.state.items = value

    shop = await talker(add, spoil)
    await shop.call("add", {"item": "tea"})
    problem = await refusal(shop.call("spoil"))
    assert problem.status == 500 and "does not fit Cart" in str(problem.__cause__)
    assert await shop.call("add", {"item": "milk"}) == ["tea", "milk"]


@EITHER_WAY
async def test_the_limits(talker, task):
    hold, begun, release = holding(task=task)
    limits = {"max_conversation": 100, "max_conversations_per_caller": 2, "max_waiting_turns": 1}
    shop = await talker(skill(add, task=task), hold, max_anonymous_conversations=1, **limits)
    await shop.call("add", {"item": "tea"})
    assert "max_conversation)" in (await refusal(shop.call("add", {"item": "x" * 100}))).detail
    await shop.call("add", {"item": "x"}, conversation="d")
    assert (
        "max_conversations_per_caller"
        in (await refusal(shop.call("add", {"item": "x"}, conversation="e"))).detail
    )
    await shop.call("add", {"item": "x"}, conversation="e", principal=Principal("bob"))
    await shop.call("add", {"item": "x"}, conversation=None, principal=None)
    anonymous = await refusal(shop.call("add", {"item": "x"}, conversation=None, principal=None))
    assert "max_anonymous_conversations" in anonymous.detail
    turns = asyncio.gather(shop.call("hold"), shop.call("hold"))
    await begun.wait()
    await shop.queued(2)
    assert "max_waiting_turns" in (await refusal(shop.call("hold", retries=0))).detail
    release.set()
    await turns
    assert await shop.state() == {"items": ["tea", "held", "held"]}


async def test_it_is_kept_for_90_days_after_its_last_turn_and_while_one_waits(talker):
    @skill(task=True, resume=True)
    async def nap(talk: Conversation[Cart], ctx: Context) -> list[str]:
        await ctx.sleep(100 * DAY)
        return talk.state.items

    shop = await talker(add, nap)
    await shop.call("add", {"item": "a"})
    await shop.client.advance(89 * DAY)
    await shop.parked(task := await shop.submit("nap"))
    await shop.client.advance(100 * DAY)
    assert await task.result() == ["a"]
    await shop.client.advance(91 * DAY)
    assert await shop.call("add", {"item": "b"}) == ["b"]


async def test_the_store_itself_drops_one_that_nobody_comes_back_to(talker):
    shop = await talker(add, conversation_retention=0.2)
    await shop.call("add", {"item": "a"})
    store = (await shop.runtime()).store

    async def is_gone():
        return not [record async for record in store.scan("conversation")]

    await until(is_gone)


async def test_a_schedule_keeps_one_conversation(talker):
    counts = []

    @skill(task=True, schedule=Schedule(every=60))
    async def tick(talk: Conversation) -> None:
        counts.append(talk.state.setdefault("ticks", []).append(1) or len(talk.state["ticks"]))

    shop = await talker(tick, max_conversations_per_caller=1)

    async def has_ticked():
        await shop.client.advance(60)
        return len(counts) >= 3

    await until(has_ticked)
    assert counts[:3] == [1, 2, 3]


async def test_tasks_that_wait_for_their_turns_count_against_their_caller(talker):
    hold, begun, release = holding(task=True)
    shop = await talker(hold, max_queued_per_caller=2)
    tasks = [await shop.submit("hold")]
    await begun.wait()
    tasks += [await shop.submit("hold") for _ in range(2)]
    assert "max_queued_per_caller" in (await refusal(shop.submit("hold", retries=0))).detail
    release.set()
    await asyncio.gather(*(task.result() for task in tasks))


async def test_a_turn_behind_a_task_that_has_vanished_is_found_though_looks_grow_rare(talker):
    hold, begun, _ = holding(task=True)
    shop = await talker(hold, skill(add, task=True))
    first = await shop.submit("hold")
    await begun.wait()
    following = await shop.submit("add", {"item": "x"})
    stored = await shop.stored()
    assert [stored.pause(stored.moved + age) for age in (0, 600, 30 * DAY)] == [1, 300, 3600]
    await (await shop.runtime()).tasks.repository.erase(first.id)
    assert await following.result() == ["x"]


class Needy(BaseModel):
    name: str


class Secretive(BaseModel):
    token: SecretStr | None = Field(None)


class Pinned(BaseModel):
    pin: Secret[int] | None = None


def taking(model):
    async def other(talk: Conversation[model]) -> None: ...

    return other


@pytest.mark.parametrize(
    ("skills", "said"),
    [
        ([add, taking(Order)], "have one state"),
        ([taking(Needy)], "every field has a default"),
        ([taking(list[str])], "must be an object"),
        ([taking(Secretive)], "secret"),
        ([taking(Pinned)], "secret"),
        ([skill(lambda: 1, id="plain", busy="reject")], "needs a conversation"),
        ([skill(taking(Cart), busy="wait")], '"queue", "reject" or "interrupt"'),
    ],
)
async def test_mistakes_stop_start_up(skills, said):
    with pytest.raises(DefinitionError, match=said):
        async with TestClient(Agent("shop", skills=skills)):
            pass
