"""The agent that the fault runs kill. It notes what it runs in a file, apart from the store under test."""

import asyncio
import os
import time

from agentserve import Agent, Context

STEPS = 3
CHILDREN = 2
MINOR = int(os.environ.get("FAULTS_MINOR", "0"))
agent = Agent("faults", version=f"1.{MINOR}.0")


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


for minor in range(1, MINOR + 1):  # each version adds a skill
    agent.skill(id=f"since_{minor}", task=True, resume=True)(resumable)


def children_of(number):
    return [-(CHILDREN * number + child) for child in range(1, CHILDREN + 1)]


@agent.skill(task=True, resume=True)
async def parent(number: int, pause: float, ctx: Context) -> int:
    calls = [ctx.call("resumable", {"number": child, "pause": pause}) for child in children_of(number)]
    return sum(await asyncio.gather(*calls))


@agent.skill(task=True, resume=True)
async def poison(number: int, pause: float) -> None:
    note("poison", number, 0, "-")
    await asyncio.sleep(pause)
    os._exit(1)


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
