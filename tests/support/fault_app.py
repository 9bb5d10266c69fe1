"""The agent that the fault runs kill. It notes what it runs in a file, apart from the store under test."""

import asyncio
import os
import time

from agentserve import Agent, Context

STEPS = 3
agent = Agent("faults")


def note(*words):
    # One short append is atomic, and outlives a kill -9 without a flush to disk.
    descriptor = os.open("runs.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, " ".join(map(str, (os.getpid(), time.time(), *words))).encode() + b"\n")
    os.close(descriptor)


@agent.skill(task=True, resume=True)
async def resumable(number: int, pause: float, ctx: Context) -> int:
    async def work(step: int) -> int:
        note("began", number, step, ctx.step_key)
        await asyncio.sleep(pause)
        return number + step

    total = 0
    for step in range(STEPS):
        total += await ctx.step("work", work, step)
        note("finished", number, step, "-")
        await ctx.progress(step + 1, STEPS)
    return total


@agent.skill(task=True)
async def once(number: int, pause: float) -> int:
    note("once", number, 0, "-")
    await asyncio.sleep(STEPS * pause)
    return number


@agent.skill(task=True, resume=True)
async def held(number: int) -> int:
    """Stays in its first process until that dies, and ends at once in any other."""
    first = not os.path.exists(f"held-{number}")
    open(f"held-{number}", "w").close()
    note("held", number, 0, "-")
    if first:
        await asyncio.Event().wait()
    return number
