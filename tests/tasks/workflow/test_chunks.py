"""A rerun sends no chunk twice, unless its chunks differ: then it says so, and sends them all."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentserve import Agent, Context, Event, Problem, SyncContext, current_context, skill
from agentserve.testing import TestClient
from tests.support.waiting import until

EMITS = {"chunks": str}


async def test_parking_repeats_no_chunk_and_no_progress(host):
    async def count(ctx: Context) -> AsyncIterator[str]:
        yield "one"
        await ctx.progress(1, 3)
        await ctx.emit("two")
        await ctx.ask("More?", bool)
        yield "three"

    served = await host(count)
    task = await served.client.submit("count")
    await served.parked(task)
    await task.answer(True)
    assert await served.log(task) == ["one", "progress", "two", "three"]


@pytest.mark.parametrize("later", [["a", "x", "c"], ["a"], ["b", "a"], ["a", "a", "b"], []], ids=str)
async def test_other_chunks_void_the_earlier_ones(host, later):
    words = ["a", "b"]

    async def speak(ctx: Context) -> None:
        await ctx.step("greet", ctx.emit, "hello")
        for word in words:
            await ctx.emit(word)
        await ctx.ask("?")

    served = await host(speak, options=EMITS)
    task = await served.client.submit("speak")
    await served.parked(task)
    words[:] = later
    await task.answer("")
    assert await served.log(task) == ["hello", "a", "b", "restarted", "hello", *later]


@pytest.mark.parametrize(
    ("again", "rest"),
    [("abcd", ["c", "d"]), ("axy", ["restarted", "plan", "a", "x", "y"])],
    ids=["same", "other"],
)
async def test_a_step_that_is_cut_off_in_mid_sentence(host, again, rest):
    said = []

    async def speak(ctx: Context) -> None:
        async def model():
            said.append(1)
            for token in "ab" if len(said) == 1 else again:
                await ctx.emit(token)
            if len(said) == 1:
                said.append(1)
                await asyncio.Event().wait()

        await ctx.step("plan", ctx.emit, "plan")
        await ctx.step("model", model)
        await ctx.ask("?")

    served = await host(speak, options=EMITS)
    task = await served.client.submit("speak")
    await until(lambda: len(said) == 2)
    await served.client.restart()
    await served.parked(task)
    await task.answer("")
    assert await served.log(task) == ["plan", "a", "b", *rest]


async def test_a_truncated_log_stays_as_it_is(host):
    async def flood(ctx: Context) -> str:
        async def model():
            for number in range(100):
                await ctx.emit(f"{number:34}")

        await ctx.step("model", model)
        await ctx.emit(await ctx.ask("?"))
        return "done"

    served = await host(flood, options=EMITS, max_task_log=300)
    task = await served.client.submit("flood")
    await served.parked(task)
    await task.answer("more")
    assert await served.log(task) == [f"{number:34}" for number in range(3)] + ["truncated"]
    assert await task.result() == "done"


async def test_a_recorded_chunk_passes_middleware_again(host):
    def loud(handler):
        async def handle(call, emit):
            return await handler(call, lambda event: emit(Event(event.kind, event.data.upper())))

        return handle

    def speak(ctx: SyncContext) -> None:
        ctx.step("model", lambda: ctx.emit("hi"))
        ctx.emit(ctx.ask("?"))

    served = await host(speak, options=EMITS, middleware=[loud])
    task = await served.client.submit("speak")
    await served.parked(task)
    await task.answer("there")
    assert await served.log(task) == ["HI", "THERE"]


async def test_a_blocking_step_of_an_async_skill_emits_through_the_current_context(host):
    async def speak(ctx: Context) -> None:
        await ctx.step("model", lambda: current_context(SyncContext).emit("hi"))
        await ctx.ask("?")

    served = await host(speak, options=EMITS)
    task = await served.client.submit("speak")
    await served.parked(task)
    await task.answer("")
    assert await served.log(task) == ["hi"]


@pytest.mark.parametrize(
    ("options", "said"), [({}, "as in chunks=str"), ({"chunks": int}, "does not fit its type")]
)
async def test_a_chunk_is_checked(options, said):
    async def speak(ctx: Context) -> None:
        await ctx.emit("word")

    async with TestClient(Agent("sample", skills=[skill(speak, **options)])) as client:
        with pytest.raises(Problem, match="internal") as raised:
            await client.call("speak")
    assert said in str(raised.value.__cause__)


async def test_a_chunk_from_a_step_s_own_thread_is_in_its_record(host):
    def speak(ctx: SyncContext) -> None:
        def model():
            with ThreadPoolExecutor(1) as pool:
                list(pool.map(ctx.emit, ["Hello ", "world"]))

        ctx.step("model", model)
        ctx.emit(ctx.ask("?"))

    served = await host(speak, options=EMITS)
    task = await served.client.submit("speak")
    await served.parked(task)
    await task.answer("!")
    assert await served.log(task) == ["Hello ", "world", "!"]


async def test_new_progress_that_reads_as_earlier_progress_is_logged(host):
    async def phases(ctx: Context) -> None:
        await ctx.step("phase", ctx.progress, 1, 1)
        await ctx.ask("?")
        await ctx.step("phase", ctx.progress, 1, 1)

    served = await host(phases)
    task = await served.client.submit("phases")
    await served.parked(task)
    await task.answer("")
    assert await served.log(task) == ["progress"] * 2
