"""A task's calls to other agents are recorded, and its children outlive its suspensions."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Iterator

import pytest

from agentserve import Agent, Context, Problem, SyncContext, skill
from agentserve.client.calls import following, invocation
from agentserve.testing import TestClient
from tests.support.fixtures.client import address_of
from tests.support.waiting import LONG, until


@pytest.fixture
def children():
    """A child that waits to be let go, with the id of each one that has begun."""

    @skill(task=True, resume=True)
    async def child(ctx: Context) -> str:
        await ctx.step("begin", child.ids.append, ctx.task_id)
        await child.go.wait()
        return "done"

    child.ids, child.go = [], asyncio.Event()
    return child


async def status_of(served, child_id):
    return await served.client.task("child", child_id).status()


@pytest.mark.parametrize("way", ["call", "stream", "submit", "submit in a step"])
@pytest.mark.parametrize("restarts", [False, True])
async def test_only_a_real_cancel_cancels_a_child(host, children, way, restarts):
    async def parent(ctx: Context) -> None:
        async def submit():
            await ctx.submit("child")

        if way == "call":
            await ctx.call("child")
        elif way == "stream":
            [_ async for _ in ctx.stream("child")]
        else:
            await (submit() if way == "submit" else ctx.step("outer", submit))
            await ctx.ask("?")

    served = await host(parent, children, park_after=600)
    task = await served.client.submit("parent")
    await until(lambda: children.ids)
    await until(lambda: _is_idle(served, task))
    if restarts:
        await served.client.restart()
        assert await status_of(served, children.ids[0]) in ("queued", "running")
    await task.cancel()
    await served.unwound(task)
    assert [await status_of(served, each) for each in children.ids] == ["cancelled"]


async def _is_idle(served, task):
    return (await served.record(task)).idle


async def test_a_child_is_found_after_its_key_has_expired(host, children):
    async def parent(ctx: Context) -> list:
        told = []
        return [await ctx.call("child", on_task=told.append), told]

    served = await host(parent, children, idempotency_retention=0.001)
    task = await served.client.submit("parent")
    await until(lambda: children.ids)
    await until(lambda: _is_idle(served, task))
    await served.client.restart()
    children.go.set()
    assert await task.result() == ["done", children.ids]


async def test_a_parent_that_waits_leaves_room_for_its_child(host, children):
    async def parent(ctx: Context) -> str:
        return await ctx.call("child")

    children.go.set()
    served = await host(parent, children, task_concurrency=1)
    assert await asyncio.gather(*(served.client.call("parent") for _ in range(3))) == ["done"] * 3


async def test_a_call_that_is_given_up_cancels_its_child_and_a_result_does_not(
    host, children, expire_timers, monkeypatch
):
    submitted_ids = []  # either child may begin first

    def parent(ctx: SyncContext) -> list:
        submitted, codes = ctx.submit("child"), []
        submitted_ids.append(submitted.id)
        for wait in (lambda: submitted.result(timeout=0.2), lambda: ctx.call("child", timeout=LONG)):
            with pytest.raises(Problem) as raised:
                wait()
            codes.append(raised.value.code)
        ctx.ask("?")
        submitted.cancel()
        return codes

    served = await host(parent, children, park_after=600)
    task = await served.client.submit("parent")
    await until(lambda: len(children.ids) == 2)
    for module in (invocation, following):  # which keep the call's deadline
        monkeypatch.setattr(module, "monotonic", lambda: time.monotonic() + LONG)
    expire_timers()
    await served.asked(task)
    in_order = submitted_ids + [each for each in children.ids if each not in submitted_ids]
    assert [await status_of(served, each) for each in in_order] == ["running", "cancelled"]
    await served.client.restart()
    await task.answer("")
    assert await task.result() == ["timeout", "timeout"]
    assert [await status_of(served, each) for each in children.ids] == ["cancelled"] * 2


async def test_a_child_s_questions_keep_their_own_answers(host):
    async def child(ctx: Context) -> list[str]:
        return [await ctx.ask("Your move?") for _ in range(2)]

    async def parent(ctx: Context) -> list[str]:
        return await ctx.call("child", on_ask=lambda question: ctx.ask(question.text), returns=list[str])

    async def second_question():
        return ((await task.get())["question"] or {}).get("id") == "q2"

    served = await host(parent, child)
    task = await served.client.submit("parent")
    await served.asked(task)
    await task.answer("e4")
    await until(second_question)
    await served.client.restart()
    assert await task.result(answers=["d4"]) == ["e4", "d4"]


async def test_a_stream_is_recorded_as_far_as_it_was_read(host):
    calls = []

    @skill
    async def numbers() -> AsyncIterator[int]:
        calls.append(1)
        for number in itertools.count(100 * len(calls)):
            yield number
            await asyncio.sleep(0.001)

    async def reader(ctx: Context) -> list[int]:
        read = []
        async for number in ctx.stream("numbers"):
            if len(read := [*read, number]) == 3:
                break
        await ctx.ask("?")
        return read

    assert await (await host(reader, numbers)).rerun("reader") == [100, 101, 102]
    assert calls == [1]


async def test_a_blocking_stream_that_is_dropped_on_the_loop_does_not_block_it():
    left, closed = [], asyncio.Event()

    @skill
    async def endless() -> AsyncIterator[int]:
        try:
            yield 1
            await asyncio.Event().wait()
        finally:
            closed.set()

    @skill
    def reader(ctx: SyncContext) -> int:
        left.append(ctx.stream("endless"))
        return next(left[0])

    async with TestClient([endless, reader]) as client:
        assert await client.call("reader") == 1
        left.clear()
        await closed.wait()


async def test_a_stream_that_is_too_long_to_record_still_arrives(host, caplog):
    @skill
    async def pages() -> AsyncIterator[str]:
        for _ in range(100):
            yield "x" * 100

    async def reader(ctx: Context) -> int:
        size = sum([len(page) async for page in ctx.stream("pages")])
        await ctx.ask("?")
        return size

    assert await (await host(reader, pages, max_message=4096)).rerun("reader") == 10_000
    assert "'pages' is too long to record" in caplog.text


@pytest.mark.parametrize(("live", "calls"), [(True, 2), (False, 1)])
async def test_a_call_with_live_inputs_is_not_recorded(host, live, calls):
    metas = []

    @skill
    def add(numbers: Iterator[int], ctx: SyncContext) -> int:
        metas.append(ctx.meta)
        return sum(numbers)

    async def caller(ctx: Context) -> int:
        found = await ctx.call("add", inputs=iter([1, 2]) if live else [1, 2])
        await ctx.ask("?")
        return found

    assert await (await host(caller, add)).rerun("caller") == 3
    assert ["idempotency-key" in meta for meta in metas] == [False] * calls


async def test_a_child_on_another_server_is_found_again(host, serve, children):
    other = await serve(Agent("other", skills=[children]), no_grpc=True)

    async def parent(ctx: Context) -> str:
        return await ctx.call(f"{address_of(other, 'other')}/child")

    served = await host(parent, ca=other.ca, allow_networks="127.0.0.0/8")
    task = await served.client.submit("parent")
    await until(lambda: children.ids)
    await served.client.restart()
    children.go.set()
    assert (await task.result(), len(children.ids)) == ("done", 1)


async def test_a_direct_call_may_submit(children):
    @skill
    async def start(ctx: Context) -> list[str]:
        child = await ctx.submit("child")
        return [child.id, await child.result(returns=str)]

    children.go.set()
    async with TestClient([start, children]) as client:
        assert await client.call("start") == [*children.ids, "done"]


async def test_streams_that_are_read_at_once_keep_their_order(host):
    merged = []

    @skill
    async def letters(name: str, pause: float) -> AsyncIterator[str]:
        for number in range(4):
            await asyncio.sleep(pause)
            yield f"{name}{number}"

    async def merge(ctx: Context) -> None:
        async def read(name, pause):
            async for item in ctx.stream("letters", {"name": name, "pause": pause}):
                items.append(item)

        merged.append(items := [])
        await asyncio.gather(read("a", 0.03), read("b", 0.011))
        await ctx.ask("?")

    await (await host(merge, letters)).rerun("merge")
    assert merged[0] == merged[1] and len(merged[0]) == 8


@pytest.mark.parametrize("way", ["call", "submit"])
async def test_a_cancel_that_overtakes_a_submit_reaches_the_child(host, children, way):
    async def parent(ctx: Context) -> None:
        await getattr(ctx, way)("child")
        await ctx.ask("?")

    async def cancel_meanwhile(change):
        written = await write(change)
        if change.task.skill == "child" and change.task.revision == 1:
            made.append(change.task.id)
            [attempt] = tasks.worker.attempts.values()
            await served.client.task("parent", attempt.task.id).cancel()
            await until(lambda: attempt.call.stopped)
        return written

    served, made = await host(parent, children), []
    tasks = await served._tasks()
    write, tasks.repository._save = tasks.repository._save, cancel_meanwhile
    await served.unwound(await served.client.submit("parent"))
    assert [await status_of(served, each) for each in made] == ["cancelled"]


async def test_a_child_may_be_left_out_of_its_parent_s_cancel(host, children):
    async def parent(ctx: Context) -> None:
        await ctx.submit("child", cancel_task=False)
        await ctx.ask("?")

    served = await host(parent, children)
    task = await served.client.submit("parent")
    await served.parked(task)
    await task.cancel()
    await served.unwound(task)
    children.go.set()
    await until(lambda: children.ids)
    assert await served.client.task("child", children.ids[0]).result() == "done"
