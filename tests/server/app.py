"""An application for tests of whole processes. It tells what happens through files in the working folder."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path

from agentserve import Agent, Context


def note(text):
    with Path("notes.txt").open("a") as notes:
        print(text, file=notes)


async def lifespan():
    if Path("refuse").exists():
        raise RuntimeError("the index is missing")
    yield
    note("torn down")


agent = Agent("sample", lifespan=lifespan)


@agent.skill(read_only=True)
async def pid() -> int:
    return os.getpid()


@agent.skill
async def hold() -> AsyncIterator[str]:
    yield "holding"
    while not Path("release").exists():
        await asyncio.sleep(0.01)
    yield "released"


@agent.skill
def stuck() -> None:
    note("stuck")
    time.sleep(600)


@agent.skill(task=True)
async def confirm(ctx: Context) -> str:
    return await ctx.ask("Sure?")
