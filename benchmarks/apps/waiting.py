import asyncio
import time
from datetime import UTC, datetime

from agentserve import Agent, Context
from benchmarks.apps.queued import identify

agent = Agent("bench", auth=identify)


@agent.skill(task=True, resume=True)
async def sleeper(seconds: float, ctx: Context) -> None:
    await ctx.sleep(seconds)


@agent.skill(task=True, resume=True)
async def lateness(seconds: float, ctx: Context) -> float:
    """From the time that a sleep is to end until the skill's next line."""
    due = await ctx.step("due", lambda: time.time() + seconds)
    await ctx.sleep_until(datetime.fromtimestamp(due, UTC))
    return time.time() - due


@agent.skill(task=True, resume=True)
async def child(number: int) -> int:
    return number


@agent.skill(task=True, resume=True)
async def in_turn(children: int, ctx: Context) -> int:
    handles = [await ctx.submit("child", {"number": number}) for number in range(children)]
    return sum([await handle.result(returns=int) for handle in handles])


@agent.skill(task=True, resume=True)
async def gathered(children: int, ctx: Context) -> int:
    calls = [ctx.call("child", {"number": number}, returns=int) for number in range(children)]
    return sum(await asyncio.gather(*calls))
