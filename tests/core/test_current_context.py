"""`current_context` finds the running skill's context from any code that the skill calls."""

import asyncio

import pytest

from agentserve import Context, Problem, SyncContext, current_context, skill
from agentserve.testing import TestClient


def subject():
    return current_context().principal.subject


@pytest.mark.parametrize("task", [False, True])
async def test_callers_at_the_same_time_each_have_their_own(task):
    together = asyncio.Barrier(2)

    @skill(task=task)
    async def who() -> list[str]:
        await together.wait()
        context = current_context(Context)
        await context.progress(1)
        await asyncio.to_thread(lambda: current_context(SyncContext).progress(2))
        return [subject(), await asyncio.to_thread(subject), await context.step("who", subject)]

    async with TestClient(who) as client:
        heard = []
        calls = (client.call("who", principal=name, on_progress=heard.append) for name in ("ann", "bob"))
        assert await asyncio.gather(*calls) == [["ann"] * 3, ["bob"] * 3]
    assert sorted(progress.done for progress in heard) == [1, 1, 2, 2]


async def test_it_is_the_one_that_the_skill_was_given_and_never_its_caller_s():
    @skill
    def inner(ctx: SyncContext) -> list:
        return [current_context() is ctx, ctx.transport]

    @skill
    async def outer(ctx: Context) -> list:
        return [await ctx.call("inner"), current_context() is ctx]

    async with TestClient([inner, outer]) as client:
        assert await client.call("outer") == [[True, "inprocess"], True]


async def test_a_wrong_use_says_why():
    @skill
    def blocking() -> None:
        current_context(Context)

    with pytest.raises(RuntimeError, match="No skill is running"):
        current_context()
    async with TestClient(blocking) as client:
        with pytest.raises(Problem) as raised:
            await client.call("blocking")
    assert "is a SyncContext on a thread" in str(raised.value.__cause__)
