import asyncio
import time
from collections.abc import Mapping

from agentserve import Agent, Context, Principal

CHILDREN = 3


async def identify(meta: Mapping[str, str]) -> Principal:
    return Principal(meta["x-caller"])


agent = Agent("bench", auth=identify)
passes = asyncio.Semaphore(0)


@agent.skill(task=True, resume=True)
async def tree(path: str, levels: int, ctx: Context) -> int:
    """How many tasks there are, with this one."""
    names = [f"{path}.{child}" for child in range(CHILDREN if levels else 0)]
    calls = [ctx.call("tree", {"path": name, "levels": levels - 1}) for name in names]
    return 1 + sum(await asyncio.gather(*calls))


@agent.skill(task=True)
async def hold() -> None:
    await passes.acquire()


@agent.skill(task=True)
async def began() -> float:
    return time.time()


@agent.skill
async def free_a_slot() -> float:
    passes.release()
    return time.time()
