"""Workflows for a `Fleet` to kill and deploy. Their steps are noted as those of `fault_app` are."""

import asyncio
import contextlib
import os
import signal
import time
from pathlib import Path

from agentserve import Agent, APIKeys, Context, Principal
from agentserve.tasks.repository import TaskRepository
from tests.support.fault_app import MINOR, note

CHILDREN = 4
keys = APIKeys({"ann": "ann", "meg": Principal("meg", ["approve"])})
agent = Agent("faults", version=f"1.{MINOR}.0", auth=keys)


async def effect(ctx, number, step, *arguments):
    """Returns when it ran. With other arguments on a rerun, it would have another `step_key`."""

    async def work(*identity):
        note("began", number, step, ctx.step_key)
        await asyncio.sleep(0.02)
        return time.time()

    ran = await ctx.step("work", work, step, *arguments)
    note("finished", number, step, "-")
    return ran


async def begin(ctx, number):
    if MINOR:
        await ctx.step("added by a deploy", lambda: None)
    return await effect(ctx, number, 0)


@agent.skill(task=True, resume=True)
async def sleeper(number: int, sleeps: list[float], ctx: Context) -> dict:
    times = [await begin(ctx, number)]
    for step, seconds in enumerate(sleeps, 1):
        await ctx.sleep(seconds)
        times.append(await effect(ctx, number, step))
    return {"number": number, "times": times, "minor": MINOR}


@agent.skill(task=True, resume=True, signals={"item": int | None})
async def listener(number: int, ctx: Context) -> dict:
    """None ends the items."""
    await begin(ctx, number)
    items = []
    while (item := await ctx.wait_for("item")) is not None:
        items.append(item)
        await effect(ctx, number, len(items), item)
    return {"items": items, "minor": MINOR}


@agent.skill(task=True, resume=True)
async def approved(number: int, ctx: Context) -> dict:
    await begin(ctx, number)
    decision = await ctx.approval("Go on?", scope="approve")
    await effect(ctx, number, 1)
    return {"by": decision.approved and decision.by.subject, "minor": MINOR}


def children_of(number):
    return [-(CHILDREN * number + child) for child in range(1, CHILDREN + 1)]


@agent.skill(task=True, resume=True)
async def parent(number: int, sleeps: list[float], ctx: Context) -> list:
    """Half of its children are submitted and awaited in turn, and half are called at once."""
    params = [{"number": child, "sleeps": sleeps} for child in children_of(number)]
    handles = [await ctx.submit("sleeper", each) for each in params[: CHILDREN // 2]]
    called = await asyncio.gather(*(ctx.call("sleeper", each) for each in params[CHILDREN // 2 :]))
    return [*[await handle.result() for handle in handles], *called]


@agent.skill
async def skip(seconds: float, ctx: Context) -> None:
    """Moves this server's clock forward."""
    ctx._resources.clock.skip(seconds)


def signals(task, taken):
    return task.signals.get("item", (0, 0))[taken]


# A kill from outside seldom lands just before or after one of these writes. Each is known by its task's change.
WRITES = {
    "child-made": lambda old, new: not old and new.parent,
    "parent-parked": lambda old, new: old and old.listed and not new.listed,
    "parent-enlisted": lambda old, new: old and len(new.waiters) > len(old.waiters),
    "awaited-child-ended": lambda old, new: old and not old.finished and new.finished and new.waiters,
    "parent-woken": lambda old, new: old and old.awaited_tasks and new.runnable,
    "sleeper-parked": lambda old, new: old and not old.wake and new.wake,
    "sleeper-resumed": lambda old, new: old and old.ready and new.lease and new.skill == "sleeper",
    "signal-stored": lambda old, new: old and old.parked and signals(new, False) > signals(old, False),
    "signal-taken": lambda old, new: old and signals(new, True) > signals(old, True),
}


def die_if_first(order):
    with contextlib.suppress(FileNotFoundError):
        order.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def dying(write):
    """A file named `die.WRITE.before` or `die.WRITE.after` kills the first server that comes to that write."""

    async def write_or_die(repository, change):
        for order in Path().glob("die.*"):
            _, name, when = order.name.split(".")
            if WRITES[name](await repository.load(change.task.id), change.task):
                if written := when == "before" or await write(repository, change):
                    die_if_first(order)
                if when == "after":
                    return written
        return await write(repository, change)

    return write_or_die


if "FAULTS_MINOR" in os.environ:  # in a server, and not in the test that imports this
    TaskRepository.write = dying(TaskRepository.write)
