"""The agent whose half-done tasks are in `format-1/half-done.*`. Its steps and their arguments never change."""

import asyncio
import contextlib
import sqlite3
from collections.abc import AsyncIterator

import numpy

from agentserve import Agent, Context, SyncContext


class Basket:
    def __init__(self, *items):
        self.items = items


def half_done_agent(ran):
    """`ran` is told of each step that runs, with its key. Until `agent.open` is set, some never end."""
    agent = Agent("shop")
    agent.open = asyncio.Event()

    def doing(ctx, what, value=None):
        ran.append((what, ctx.step_key))
        return value

    @agent.skill(task=True, resume=True)
    async def parked(ctx: Context) -> AsyncIterator[str]:
        yield await ctx.step("hold", lambda seat: doing(ctx, "hold", f"held {seat}"), "12A")
        for _ in range(2):
            yield await ctx.ask("Which?")
        yield await ctx.step("buy", lambda: doing(ctx, "buy", "bought"))

    @agent.skill(task=True, resume=True)
    def blocking(ctx: SyncContext) -> list:
        with contextlib.closing(sqlite3.connect(":memory:")) as db:
            total = ctx.step("read", lambda db: doing(ctx, "read", db.execute("SELECT 40").fetchone()[0]), db)
        return [total, ctx.ask("More?", int)]

    @agent.skill(task=True, resume=True)
    async def half_run(ctx: Context) -> list:
        async def flaky():
            doing(ctx, "flaky")
            if len([what for what, _ in ran if what == "flaky"]) == 1:
                raise ConnectionError
            return "sent"

        async def add(values):
            total = int(sum(getattr(values, "items", values)))
            doing(ctx, f"add {total}")
            if total == 30:
                await agent.open.wait()
            return total

        while True:
            with contextlib.suppress(ConnectionError):
                sent = await ctx.step("send", flaky)
                break
        ticks = [await ctx.step("tick", lambda: doing(ctx, "tick", len(ran))) for _ in range(2)]
        arrays = [await ctx.step("array", add, numpy.array(items)) for items in ([1], [2])]
        baskets = [Basket(1, 2), Basket(10, 20), Basket(100, 200)]
        return [
            sent,
            ticks,
            arrays,
            await asyncio.gather(*(ctx.step("basket", add, each) for each in baskets)),
        ]

    return agent
