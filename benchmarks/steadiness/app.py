import asyncio
import functools
import gc
import sys
from collections.abc import AsyncIterator

import orjson
import pydantic_core

from agentserve import Agent, Context

_CACHE = type(functools.lru_cache(len))

agent = Agent("sample")


@agent.skill
async def add(a: int, b: int = 0) -> int:
    return a + b


@agent.skill
def add_sync(a: int) -> int:
    return a


@agent.skill
async def pause(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "done"


@agent.skill
async def flood(size: int, chunks: int) -> AsyncIterator[str]:
    for _ in range(chunks):
        yield "x" * size


@agent.skill
async def total(numbers: AsyncIterator[int]) -> int:
    return sum([number async for number in numbers])


@agent.skill
async def confirm(ctx: Context) -> bool:
    return await ctx.ask("Sure?", bool)


@agent.skill(task=True, resume=True)
async def job(ctx: Context) -> int:
    await ctx.progress(1)
    return await ctx.step("add", add, 1, 2)


@agent.skill
async def asyncio_tasks() -> int:
    return len(asyncio.all_tasks())


@agent.skill
async def live_blocks() -> int:
    """Resident memory wanders with the allocator; this shows a leak of even one object a call.

    A cache with a limit takes hours to fill, and would hide a leak until then. So each is emptied, or else filled.
    """
    gc.unfreeze()
    for found in gc.get_objects():
        if type(found) is _CACHE and found.cache_info().maxsize is not None:
            found.cache_clear()
    for parse in (orjson.loads, pydantic_core.from_json):  # both keep the strings that they have seen
        for start in range(0, 200_000, 2000):
            parse(orjson.dumps({f"key {number}": None for number in range(start, start + 2000)}))
    gc.collect()
    return sys.getallocatedblocks()


@agent.skill
async def measure(data: str | list[dict[str, int]]) -> int:
    await asyncio.sleep(0.05)  # or no two would hold their inputs at once
    return len(data)


@agent.skill(task=True)
async def measure_later(data: str) -> int:
    return await measure(data)
