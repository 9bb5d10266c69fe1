"""Skills that raise any kind of exception, from anywhere."""

import asyncio
from collections.abc import AsyncIterator, Iterator

import anyio
import anyio.from_thread

from agentserve import Agent, Context, Depends


class Panic(BaseException):
    pass


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit(4)


ERRORS = {
    kind.__name__: kind
    for kind in (SystemExit, KeyboardInterrupt, GeneratorExit, StopIteration, asyncio.CancelledError, Panic)
} | {"Unprintable": Unprintable}

agent = Agent("raising")


def fail(error):
    raise ERRORS[error](2)


async def tool(error):
    await asyncio.sleep(0)
    fail(error)


async def in_group(ctx, error):
    async with asyncio.TaskGroup() as group:
        group.create_task(asyncio.sleep(0))
        work = group.create_task(tool(error))
    work.result()


async def in_anyio_group(ctx, error):
    async with anyio.create_task_group() as group:
        group.start_soon(tool, error)
    assert error != "CancelledError", "which a group takes for no failure"


PLACES = {
    "skill": lambda ctx, error: tool(error),
    "gather": lambda ctx, error: asyncio.gather(tool(error)),
    "task": lambda ctx, error: asyncio.create_task(tool(error)),
    "wait_for": lambda ctx, error: asyncio.wait_for(tool(error), 200),
    "group": in_group,
    "anyio": in_anyio_group,
    "step": lambda ctx, error: ctx.step("tool", tool, error),
    "sync step": lambda ctx, error: ctx.step("tool", fail, error),
    "gathered step": lambda ctx, error: asyncio.gather(ctx.step("tool", tool, error)),
    "from thread": lambda ctx, error: ctx.step("tool", anyio.from_thread.run, tool, error),
}
SKILLS = ["plain", "blocking", "streaming", "streaming_sync", "cleaning_up"]


@agent.skill
async def somewhere(error: str, place: str, ctx: Context) -> None:
    await PLACES[place](ctx, error)


@agent.skill
async def plain(error: str) -> None:
    await asyncio.gather(tool(error))


@agent.skill
def blocking(error: str) -> None:
    fail(error)


@agent.skill
async def streaming(error: str) -> AsyncIterator[int]:
    yield 1
    fail(error)


@agent.skill
def streaming_sync(error: str) -> Iterator[int]:
    yield 1
    fail(error)


def errors():
    yield (kept := [])
    fail(kept[0])


@agent.skill
def cleaning_up(error: str, kept=Depends(errors)) -> None:  # noqa: B008
    kept.append(error)


@agent.skill
async def unawaited(error: str) -> str:
    await asyncio.wait([work := asyncio.create_task(tool(error))])
    return "cancelled" if work.cancelled() else "failed" if work.exception() else "succeeded"


@agent.skill
async def echo(lines: AsyncIterator[str]) -> AsyncIterator[str]:
    async for line in lines:
        yield line


def requests():
    for error in ERRORS:
        yield from (("somewhere", {"error": error, "place": place}) for place in PLACES)
        yield from ((skill, {"error": error}) for skill in SKILLS)
