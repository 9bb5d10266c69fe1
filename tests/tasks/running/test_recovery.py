"""Servers that share a store, and stop, die or are redeployed. Runs on every store."""

import asyncio
import contextlib
import sqlite3
import threading
import time
from collections.abc import AsyncIterator
from datetime import date
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from agentserve import Context, Principal, Problem, SyncContext, skill
from agentserve.storage.contract import StoreError, StoreFull
from agentserve.tasks import idempotency, lifecycle
from agentserve.tasks.record import Task
from tests.support.waiting import until


class Draft(BaseModel):
    number: int
    day: date
    blob: bytes


def even(number):
    if number % 2:
        raise ValueError("it is odd")
    return number


Even = Annotated[int, AfterValidator(even)]


def hanging(started, **options):
    @skill(task=True, **options)
    async def hang(n: int = 0) -> None:
        started.append(n)
        await asyncio.Event().wait()

    return hang


async def test_steps_come_back_typed_after_a_hand_back_that_costs_no_attempt(node, caplog):
    ran, keys = [], []

    async def draft(number):
        ran.append(number)
        await asyncio.sleep(0.01 * (3 - number))
        return Draft(number=number, day=date(2026, 1, 2), blob=b"\xff")

    async def flaky():
        ran.append("flaky")
        if ran.count("flaky") == 1:
            raise ConnectionError
        return "sent"

    @skill(task=True, resume=True)
    async def review(ctx: Context) -> AsyncIterator[str]:
        async def last():
            keys.append(ctx.step_key)
            if len(keys) == 1:
                await asyncio.Event().wait()

        order = [0, 1, 2] if not keys else [2, 1, 0]
        drafts = await asyncio.gather(*(ctx.step("draft", draft, number) for number in order))
        assert drafts == [Draft(number=number, day=date(2026, 1, 2), blob=b"\xff") for number in order]
        loop = [await ctx.step("tick", lambda: (ran.append("tick"), len(ran))) for _ in range(2)]
        assert loop == [(None, 4), (None, 5)]
        while True:
            with contextlib.suppress(ConnectionError):
                yield await ctx.step("send", flaky)
                break
        await ctx.step("last", last)

    first = await node(review, task_attempts=1)
    task = await first.submit("review")
    await until(lambda: keys)
    await first.stop()
    second = await node(review, task_attempts=1)
    assert (await second.settled(task))["status"] == "succeeded"
    assert ran == [0, 1, 2, "tick", "tick", "flaky", "flaky"]
    assert keys[0] == keys[1] is not None
    assert f"Task {task} (sample/review) outlasted --grace" in caplog.text
    assert await second.kinds(task) == ["chunk", "result"]


async def test_a_sync_skill_steps_on_its_own_thread_and_is_replayed_after_parking(node):
    ran = []

    @skill(task=True, resume=True)
    def sums(ctx: SyncContext) -> int:
        db = sqlite3.connect(":memory:")
        with contextlib.closing(db):
            base = ctx.step("read", lambda: ran.append(ctx.step_key) or db.execute("SELECT 40").fetchone()[0])
        with contextlib.suppress(ZeroDivisionError):
            ctx.step("fail", lambda: 1 / 0)
        return base + ctx.ask("More?", Even)

    one = await node(sums, park_after=0.02)
    task = await one.submit("sums")
    await until(lambda: one.parked(task))
    assert (await one.send("task.answer", task=task, question="q1", data="x"))["code"] == "invalid-input"
    await one.send("task.answer", task=task, question="q1", data="3")  # only the type itself can refuse this
    assert (await one.settled(task))["question"]["id"] == "q2"
    await one.send("task.answer", task=task, question="q2", data=2)
    assert (await one.settled(task))["result"] == 42
    assert len(ran) == 1 and ran[0]


async def test_a_result_that_cannot_be_recorded_fails_and_says_why(node, caplog):
    @skill(task=True)
    async def locks(ctx: Context) -> None:
        await ctx.step("lock", threading.Lock)

    one = await node(locks)
    error = (await one.settled(await one.submit("locks")))["error"]
    assert error["code"] == "internal" and error["detail"] in caplog.text
    assert "step 'lock' cannot be recorded" in error["detail"]


async def test_any_server_can_watch_answer_and_cancel(node):
    started = []

    @skill(task=True)
    async def pick(ctx: Context) -> int:
        return await ctx.ask("Which?", Even)

    one = await node(pick, hanging(started))
    task, hung = await one.submit("pick"), await one.submit("hang")
    await one.settled(task)
    await until(lambda: started)
    other = await node(pick, hanging(started))
    watch = asyncio.create_task(other.send("task.watch", task=task))
    assert "it is odd" in (await other.send("task.answer", task=task, question="q1", data=3))["detail"]
    await other.send("task.answer", task=task, question="q1", data=4)
    assert await watch == 4
    assert (await other.send("task.cancel", task=hung))["status"] == "cancelled"
    await until(lambda: not one.engine.worker.attempts)


@pytest.mark.parametrize("park_after", [0.02, 60])
async def test_a_question_expires(node, park_after):
    @skill(task=True, resume=True)
    async def patient(ctx: Context) -> str:
        try:
            return await ctx.ask("There?", timeout=0.2)
        except Problem as problem:
            return problem.code

    one = await node(patient, park_after=park_after)
    task = await one.submit("patient")
    assert await one.send("task.watch", task=task) == "timeout"
    assert (await one.send("task.answer", task=task, question="q1", data="late"))["code"] == "conflict"


async def test_a_changed_question_inherits_no_answer(node):
    def asking(text):
        @skill(task=True, resume=True)
        async def pay(ctx: Context) -> bool:
            return await ctx.ask(text, bool)

        return pay

    old = await node(asking("Pay 5?"))
    task = await old.submit("pay")
    await old.settled(task)
    await old.stop()
    new = await node(asking("Pay 500?"))
    await new.send("task.answer", task=task, question="q1", data=True)
    assert (await new.settled(task))["question"]["text"] == "Pay 500?"


async def test_a_dead_servers_task_is_taken_over_and_its_late_writes_are_fenced(node):
    gates = []

    @skill(task=True, resume=True)
    async def work() -> int:
        gates.append(gate := asyncio.Event())
        await gate.wait()
        return gates.index(gate)

    dead = await node(work, lease=0.3)
    task = await dead.submit("work")
    await until(lambda: gates)
    await dead.cut_off()
    gates[0].set()
    heir = await node(work)
    await until(lambda: len(gates) == 2)
    dead.reconnect()
    await until(lambda: not dead.engine.worker.attempts)
    gates[1].set()
    assert (await heir.settled(task))["result"] == 1
    assert await heir.kinds(task) == ["restarted", "result"]


@pytest.mark.parametrize(
    ("options", "end", "named"),
    [({}, "dies", "resume=True"), ({}, "drains", "resume=True"), ({"resume": True}, "dies", "task_attempts")],
)
async def test_work_that_may_not_run_again_is_interrupted(node, options, end, named):
    started = []
    first = await node(hanging(started, **options), lease=0.3)
    task = await first.submit("hang")
    await until(lambda: started)
    await (first.cut_off() if end == "dies" else first.stop())
    error = (await (await node(hanging(started, **options), task_attempts=1)).settled(task))["error"]
    assert error["code"] == "interrupted" and named in error["detail"]
    assert started == [0]


async def test_the_queue_is_capped_and_unstarted_work_outlives_the_server(node):
    started = []

    @skill(task=True)
    async def quick() -> str:
        return "done"

    first = await node(hanging(started, concurrency=1), quick, max_queued_tasks=2)
    await first.submit("hang", n=0)
    await until(lambda: started)
    await first.submit("hang", n=1)
    assert (await first.settled(await first.submit("quick")))["result"] == "done"
    await first.submit("hang", n=2)
    refusal = await first.send("hang", n=3)
    assert refusal["status"] == 503 and "max_queued_tasks" in refusal["detail"]
    await first.stop()
    await node(hanging(started))
    await until(lambda: sorted(started) == [0, 1, 2])


@pytest.mark.parametrize(
    ("deploy", "code"),
    [("removed", "gone"), ("major", "gone"), ("changed", "conflict"), ("unsafe", "interrupted")],
)
async def test_a_deploy_that_breaks_a_task_fails_it_clearly(node, deploy, code, monkeypatch, caplog):
    monkeypatch.setattr("agentserve.tasks.running.builds._STARTING_SECONDS", 0.05)
    started = []
    old = await node(hanging(started, resume=True), lease=0.5)
    task = await old.submit("hang", n=1)
    await until(lambda: started)
    await old.stop()

    @skill(id="other" if deploy == "removed" else "hang", task=True, resume=deploy != "unsafe")
    async def changed(text: str) -> None: ...

    new = await node(changed, version="2.0.0" if deploy == "major" else "1.1.0")
    assert (await new.settled(task))["error"]["code"] == code
    await until(lambda: f"Task {task} cannot run, nor clean up" in caplog.text)


async def test_the_log_is_capped_and_finished_tasks_expire(node):
    @skill(task=True)
    async def flood() -> AsyncIterator[str]:
        for _ in range(600):
            yield "x" * 134

    one = await node(flood, max_task_log=1000)
    task = await one.submit("flood")
    await one.settled(task)
    assert await one.kinds(task) == ["chunk"] * 5 + ["truncated", "result"]
    kept = await one.engine.repository.load(task)
    assert kept.keep_until == pytest.approx(time.time() + 7 * 24 * 3600, abs=60)
    await one.engine.repository.update(task, lambda change: setattr(change.task, "keep_until", 1.0))

    async def erased():
        return await one.engine.repository.entry(task, lifecycle.PARAMETERS) is None

    await until(erased)
    assert (await one.settled(task))["code"] == "task-not-found"


async def test_a_task_keeps_its_principal_and_labels_but_no_credential(node):
    async def auth(meta):
        return Principal("ann", "read", {"raw": meta.bearer, "plan": "pro"})

    @skill(task=True)
    async def who(ctx: Context) -> list:
        return [ctx.principal.claims["plan"], ctx.session_id, ctx.transport, sorted(ctx.meta)]

    one = await node(who, auth=auth)
    task = await one.submit(
        "who", {"authorization": "Bearer s3cret", "cookie": "s3cret", "baggage": "session.id=7"}
    )
    await one.submit("who")
    assert (await one.settled(task))["result"] == ["pro", "7", "test", ["baggage"]]
    assert b"s3cret" not in (await one.engine.repository.load(task)).encode()
    assert [found["id"] for found in (await one.send("task.list", labels={"session.id": "7"}))["tasks"]] == [
        task
    ]


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_key_is_held_until_a_cancelled_thread_returns(node, idempotent):
    go, runs = threading.Event(), []

    @skill(idempotent=idempotent)
    def charge() -> int:
        runs.append(1)
        go.wait(30)
        return len(runs)

    one, key = await node(charge), {"idempotency-key": "k"}
    first = asyncio.create_task(one.send("charge", key))
    await until(lambda: runs)
    one.call.cancel()
    assert (await first)["code"] == "cancelled"
    assert (await one.send("charge", key))["code"] == "conflict"
    go.set()
    await until(lambda: not one.dispatcher.in_flight)
    repeat = await one.send("charge", key)
    assert repeat == 2 if idempotent else repeat["code"] == "interrupted"


@pytest.mark.parametrize("as_task", [False, True])
@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_repeat_that_meets_the_end_of_a_dead_holders_lease(node, monkeypatch, idempotent, as_task):
    runs = []

    @skill(idempotent=idempotent)
    async def charge() -> int:
        runs.append(1)
        if len(runs) == 1:
            await asyncio.Event().wait()
        return len(runs)

    one, key = await node(charge), {"idempotency-key": "k"}
    first = asyncio.create_task(one.send("charge", key))
    await until(lambda: runs)
    holder, held = one.call, iter([True])

    async def held_at_first(*_):
        return next(held, False)

    monkeypatch.setattr(idempotency, "_is_held", held_at_first)
    repeat = key | {"prefer": "respond-async"} if as_task else key
    assert (await one.send("charge", repeat))["code"] == "conflict"
    answer = await one.send("charge", repeat)
    if not idempotent:
        assert answer["code"] == "interrupted"
    else:
        assert ((await one.settled(answer["id"]))["result"] if as_task else answer) == 2
        assert await one.send("charge", repeat) and len(runs) == 2
    holder.cancel()
    await first


async def test_a_key_is_free_after_bad_input_and_after_its_time(node):
    runs = []

    @skill
    async def add(n: int) -> int:
        runs.append(n)
        return len(runs)

    one, key = await node(add, idempotency_retention=0.2), {"idempotency-key": "k"}
    assert (await one.send("add", {"idempotency-key": '"open'}, n=1))["code"] == "malformed"
    assert (await one.send("add", key, n="x"))["code"] == "invalid-input"

    async def runs_again():
        return await one.send("add", key, n=1) == 2

    await until(runs_again)


@pytest.mark.parametrize("status", [400, 429, 503])
@pytest.mark.parametrize(
    ("options", "members", "count"), [({}, {}, 1), ({"idempotent": True}, {}, 2), ({}, {"started": False}, 2)]
)
async def test_a_skills_own_refusal_frees_its_key_only_if_a_rerun_is_safe(
    node, status, options, members, count
):
    runs = []

    @skill(**options)
    async def charge() -> None:
        runs.append(1)
        raise Problem(status, "Charged, but no receipt was sent.", **members)

    one = await node(charge)
    assert [(await one.send("charge", {"idempotency-key": "k"}))["status"] for _ in range(2)] == [status] * 2
    assert len(runs) == count


async def test_a_change_that_cannot_be_stored_fails_the_task_at_once(node, caplog, monkeypatch):
    encode = Task.encode
    monkeypatch.setattr(Task, "encode", lambda task: int("unwritable") if task.question else encode(task))

    @skill(resume=True)
    async def confirm(ctx: Context) -> bool:
        return await ctx.ask("Delete it?", bool)

    one = await node(confirm, lease=600)
    assert (await one.send("confirm", {"prefer": "respond-async, wait=20"}))["code"] == "internal"
    assert "unwritable" in caplog.text


def family(gate):
    @skill(task=True)
    async def child() -> str:
        return "done"

    @skill(task=True)
    async def parent(ctx: Context) -> str:
        await gate.wait()
        return await ctx.call("child")

    return parent, child


async def test_a_parent_waits_out_an_outage_to_start_its_child(node):
    gate, refused = asyncio.Event(), []
    one = await node(*family(gate), timeout=1)
    task, write = await one.submit("parent"), one.engine.store.write

    async def fail_for_new_tasks(*writes):
        if len(writes) > 1 and len(refused) < 8:  # for longer than the timeout, and than a client retries
            refused.append(writes)
            raise StoreError("down")
        return await write(*writes)

    one.engine.store.write = fail_for_new_tasks
    gate.set()
    assert await one.send("task.watch", task=task) == "done" and len(refused) == 8


async def test_a_rerun_keeps_its_order_though_the_loop_is_held_up(node, caplog):
    attempts = []

    @skill(task=True, resume=True)
    async def race(ctx: Context) -> list[str]:
        attempts.append(order := [])

        async def first():
            if len(attempts) > 1:
                await asyncio.sleep(0.01)
                time.sleep(1.5)  # as another task's step would, by holding the GIL
            await asyncio.sleep(0.01)
            order.append(await ctx.step("first", str, "first"))
            done.set()

        async def second():
            if len(attempts) == 1:
                await done.wait()
            order.append(await ctx.step("second", str, "second"))

        done = asyncio.Event()
        await asyncio.gather(first(), second())
        await ctx.ask("Go on?")
        return order

    one = await node(race, park_after=0.01)
    task = await one.submit("race")
    await until(lambda: one.parked(task))
    await one.send("task.answer", task=task, question="q1", data="yes")
    assert (await one.settled(task))["result"] == ["first", "second"]
    assert "has not come to" not in caplog.text


async def test_a_parent_holds_no_slot_while_a_full_store_refuses_its_child(node):
    gate = asyncio.Event()
    one = await node(*family(gate), task_concurrency=1)
    waiting, accepted, write = await one.submit("parent"), await one.submit("child"), one.engine.store.write

    async def refuse_new_tasks(*writes):
        if len(writes) > 1:
            raise StoreFull("full")
        return await write(*writes)

    one.engine.store.write = refuse_new_tasks
    gate.set()
    assert (await one.settled(accepted))["result"] == "done"
    one.reconnect()
    assert (await one.settled(waiting))["result"] == "done"


async def test_a_claim_that_is_stored_but_not_confirmed_starts_nothing(node):
    ran = []

    @skill(task=True)
    async def once() -> None:
        ran.append(1)

    one = await node(once, lease=600)
    write = one.engine.store.write

    async def lose_the_reply(*writes):
        written = await write(*writes)
        if "leased" in writes[0].record.indexes:
            one.reconnect()
            raise StoreError("no reply")
        return written

    one.engine.store.write = lose_the_reply
    assert (await one.settled(await one.submit("once")))["status"] == "succeeded"
    assert ran == [1] and "write" not in vars(one.engine.store)
