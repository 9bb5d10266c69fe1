"""Tasks that kill, stall or outwait their process. Each notes what it does in `notes`, in the working folder."""

import asyncio
import ctypes
import os
import time
from pathlib import Path
from typing import Annotated

from agentserve import Agent, Context, Depends, SyncContext

agent = Agent("strain")
_real_time = time.time


def _stepped_time():
    """The file `clock` holds the seconds by which the time of day has been stepped."""
    return _real_time() + (float(os.readlink("clock")) if os.path.islink("clock") else 0)


if os.environ.get("STEPPED_CLOCK"):
    time.time = _stepped_time


def note(word):
    with open("notes", "a") as file:
        file.write(f"{word}\n")


def is_first(name):
    first = not Path(name).exists()
    Path(name).touch()
    return first


async def gate(name):
    while not os.path.exists(name):
        await asyncio.sleep(0.02)


async def connection():
    note("waits")
    await gate("open")


@agent.skill(task=True)
def blocking(number: int) -> int:
    note(number)
    while not os.path.exists("open"):
        time.sleep(0.02)
    return number


@agent.skill(task=True)
async def dependent(number: int, _: Annotated[None, Depends(connection)]) -> int:
    note(number)
    return number


@agent.skill(task=True)
async def waiting(number: int) -> int:
    note(number)
    await gate("open")
    return number


@agent.skill(task=True, resume=True)
async def innocent(number: int, ctx: Context) -> int:
    async def work():
        note(f"innocent-{os.getpid()}")
        await gate(f"open-{os.getpid()}")

    await ctx.step("work", work)
    return number


@agent.skill(task=True, resume=True)
async def poison(ctx: Context) -> None:
    async def kill():
        note(f"poison-{os.getpid()}")
        await gate(f"kill-{os.getpid()}")
        os._exit(1)

    await ctx.step("kill", kill)


@agent.skill(task=True, resume=True)
async def leak(ctx: Context) -> None:
    """Finishes a new step in each attempt, and then kills its process."""
    await ctx.step("grow", str, os.getpid())
    note(f"leak-{os.getpid()}")
    await gate(f"kill-{os.getpid()}")
    os._exit(1)


def hold_gil(seconds):
    note("begin")
    if is_first("held"):
        ctypes.PyDLL(None).sleep(seconds)
    note("end")


@agent.skill(task=True, resume=True)
def greedy(seconds: int, ctx: SyncContext) -> int:
    ctx.step("hold", hold_gil, seconds)
    return seconds


@agent.skill(idempotent=True)
def greedy_call(seconds: int) -> int:
    hold_gil(seconds)
    return seconds


@agent.skill(task=True, resume=True)
async def forking() -> str:
    """Leaves a forked child behind, as a process pool does."""
    if is_first("forked"):
        if os.fork() == 0:
            time.sleep(120)
            os._exit(0)
        note(os.getpid())
        await asyncio.Event().wait()
    return "again"
