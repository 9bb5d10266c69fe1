"""An agent that can use up its process's file descriptors."""

import asyncio
import contextlib
import os

from agentserve import Agent, Context

agent = Agent("sample")
held = []
gate = asyncio.Event()


@agent.skill
async def add(a: int = 1) -> int:
    return a


@agent.skill
async def opens() -> None:
    os.close(os.open(os.devnull, os.O_RDONLY))


@agent.skill
async def leak() -> None:
    with contextlib.suppress(OSError):
        while True:
            held.append(os.open(os.devnull, os.O_RDONLY))


@agent.skill
async def free() -> None:
    while held:
        os.close(held.pop())


@agent.skill
async def go() -> None:
    gate.set()


@agent.skill(task=True)
async def work(ctx: Context) -> int:
    await gate.wait()
    return await ctx.step("one", lambda: 1) + await ctx.call("add", {"a": 1})
