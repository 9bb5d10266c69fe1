"""An agent for draft -01's callers."""

import asyncio
from collections.abc import AsyncIterator

from agentserve import Agent, Context, Problem, SyncContext

BEHAVIOUR = {"isDeterministic": False, "expectedOutputVariability": "medium", "confidenceEstimation": True}


def planner(name="planner", **options):
    agent = Agent(name, **({"version": "1.2.0"} | options))

    @agent.skill(default=True, tags=["travel"], extensions=BEHAVIOUR)
    async def plan(ctx: Context, city: str = "Rio", stops: list[str] = (), cheap: bool = False) -> dict:
        await ctx.progress(1, 2)
        await ctx.confidence(0.75)
        return {"city": city, "stops": stops, "cheap": cheap, "session": ctx.session_id}

    @agent.skill
    async def own(session_id: str, ctx: Context) -> list:
        return [session_id, ctx.session_id]

    @agent.skill
    async def count(to: int, pause: float = 0) -> AsyncIterator[int]:
        for number in range(to):
            yield number
            await asyncio.sleep(pause)

    @agent.skill(task=True)
    async def later(ctx: Context) -> list:
        return [ctx.session_id, ctx.delegation_chain]

    @agent.skill
    def who(ctx: SyncContext) -> dict:
        ctx.confidence(1)
        return {"claimed": ctx.delegation_chain, "actors": ctx.principal and ctx.principal.actors}

    @agent.skill(status="deprecated")
    async def refuse(ctx: Context, ask: bool = False) -> str:
        if ask:
            return await ctx.ask("Well?")
        raise Problem(409, "No seats are left.", code="sold-out")

    return agent
