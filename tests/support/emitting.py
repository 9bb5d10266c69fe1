"""Skills that emit chunks and also return a result."""

import itertools
from collections.abc import AsyncIterator
from typing import Any

from pydantic import BaseModel

from agentserve import Agent, Context, File, Problem, SyncContext

# Parameters for `buy` and its like, with the chunks and the result that they give.
CASES = [
    ({"words": ["a", "", "b"]}, ["a", "", "b"], {"total": 3}),
    ({"words": []}, [], {"total": 0}),
    ({"words": ["a"], "paid": False}, ["a"], None),
    ({"words": [], "paid": False}, [], None),
]
BUYERS = ["buy", "buy_sync", "buy_task"]
LONG = {"words": ["x" * 100] * 30}  # beyond SHORT_LOG
SHORT_LOG = {"max_task_log": 1024}


class Receipt(BaseModel):
    total: int


def shop(**options):
    agent, runs = Agent("shop", **options), itertools.count(1)

    async def buy(words: list[str], ctx: Context, paid: bool = True) -> Receipt | None:
        for word in words:
            await ctx.emit(word)
        return Receipt(total=len(words)) if paid else None

    agent.skill(buy, chunks=str)
    agent.skill(buy, id="buy_task", chunks=str, task=True)
    agent.skill(buy, id="buy_message", chunks=str, extensions={"x-a2a-reply": "message"})

    @agent.skill(chunks=str)
    def buy_sync(words: list[str], ctx: SyncContext, paid: bool = True) -> Receipt | None:
        for word in words:
            ctx.emit(word)
        return Receipt(total=len(words)) if paid else None

    @agent.skill(chunks=int)
    async def run(ctx: Context, fail: bool = False) -> str:
        await ctx.emit(number := next(runs))
        if fail:
            raise Problem(409, "Sold out.", code="sold-out")
        return f"run {number}"

    @agent.skill(chunks=Any)
    async def flood(times: int, ctx: Context) -> None:
        for _ in range(times):
            await ctx.emit("x" * 1000)

    @agent.skill(chunks=int)
    async def total(numbers: AsyncIterator[int], ctx: Context) -> int:
        reached = 0
        async for number in numbers:
            await ctx.emit(reached := reached + number)
        return reached

    @agent.skill(chunks=File)
    async def scan(ctx: Context) -> str:
        await ctx.emit(File(data=b"page", media_type="application/pdf", name="1.pdf"))
        return "scanned"

    @agent.skill
    async def count(to: int) -> AsyncIterator[int]:
        for number in range(to):
            yield number

    return agent
