"""An agent that can use up its process's file descriptors."""

import asyncio
import contextlib
import os

from agentserve import Agent, Context

agent = Agent("sample")
held, leaking = [], []
gate = asyncio.Event()


@agent.skill
async def add(a: int = 1) -> int:
    return a


@agent.skill
async def opens() -> None:
    os.close(os.open(os.devnull, os.O_RDONLY))


async def keep_leaking():
    """Also takes those that the server frees later."""
    while True:
        with contextlib.suppress(OSError):
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        await asyncio.sleep(0.005)


@agent.skill
async def leak() -> None:
    leaking.append(asyncio.create_task(keep_leaking()))
    await asyncio.sleep(0)


@agent.skill
async def free() -> None:
    leaking.pop().cancel()
    while held:
        os.close(held.pop())


@agent.skill
async def go() -> None:
    gate.set()


@agent.skill(task=True)
async def work(ctx: Context) -> int:
    await gate.wait()
    return await ctx.step("one", lambda: 1) + await ctx.call("add", {"a": 1})
