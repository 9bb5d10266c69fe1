"""An agent for the MCP tests, in this process or another."""

import asyncio
import enum
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from typing import Any

from pydantic import BaseModel

from agentserve import Agent, Context, Problem, SyncContext
from agentserve.core.values.attachments import File, Image


class Tone(enum.Enum):
    FORMAL = "formal"
    RUDE = "rude"


class Point(BaseModel):
    x: int
    label: str | None = None


class Figure(BaseModel):
    caption: str
    image: Image


def make_agent(name="desk", **options):
    agent = Agent(name, **options)
    counts = agent.counts = Counter()
    release = asyncio.Event()

    @agent.skill(read_only=True)
    async def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    @agent.skill(destructive=True)
    async def move(point: Point) -> Point:
        return Point(x=point.x + 1)

    @agent.skill
    async def untyped(value: Any = None):
        return value

    @agent.skill
    async def count(name: str) -> int:
        return counts[name]

    @agent.skill
    async def go_on() -> None:
        release.set()

    @agent.skill
    async def total(points: AsyncIterator[Point]) -> int:
        return sum([point.x async for point in points])

    async def words(ctx: Context, fail: bool = False) -> AsyncIterator[str]:
        await ctx.progress(1, 2, "begun")
        yield "one "
        await release.wait()
        if fail:
            raise Problem(409, "No more words.", code="speechless")
        yield "two"

    async def review(ctx: Context, timeout: float | None = None) -> str:
        counts["reviews"] += 1
        tone = await ctx.ask("Which tone?", Tone, timeout=timeout)
        return f"{tone.value} {await ctx.ask('How many?', int)}"

    async def hang() -> None:
        counts["hanging"] += 1
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)  # clean-up that awaits must run to its end
            counts["cleaned"] += 1

    for function in (words, review, hang):
        agent.skill(function)
        agent.skill(id=f"{function.__name__}_task", task=True)(function)

    @agent.skill
    def blocking(ctx: SyncContext) -> Iterator[int]:
        yield 1
        yield ctx.ask("How many?", int)

    @agent.skill
    async def refuse() -> None:
        raise Problem(409, "That tone is not offered.", code="tone-refused", offered=["formal"])

    @agent.skill
    async def crash() -> None:
        raise RuntimeError("a secret")

    @agent.skill
    async def draw(source: File) -> Figure:
        return Figure(caption=source.name, image=Image(data=source.data[::-1], media_type="image/png"))

    @agent.skill
    async def files() -> AsyncIterator[File]:
        yield File(data="é".encode(), media_type="text/plain", name="a b.txt")
        yield File(data=b"\xff", media_type="text/plain")

    @agent.skill
    async def facts(ctx: Context) -> dict[str, Any]:
        return {
            "by": ctx.transport,
            "session": ctx.session_id,
            "who": ctx.principal and ctx.principal.subject,
        }

    return agent
