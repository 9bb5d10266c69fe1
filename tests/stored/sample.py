"""The agent that wrote the stored tasks. They name its types and its steps, so those never change."""

import asyncio
import enum
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Literal, NamedTuple
from uuid import UUID

from pydantic import BaseModel, SecretStr

from agentserve import Agent, Context, Principal, Problem


class Tone(enum.Enum):
    DRY = "dry"


class Span(NamedTuple):
    start: int
    end: int


@dataclass
class Note:
    span: Span
    tone: Tone


class Draft(BaseModel):
    title: str
    notes: list[Note]


VALUES = {
    "model": Draft(title="Café \U0001fae8", notes=[Note(Span(1, 2), Tone.DRY)]),
    "plain": [None, True, 2**70, 0.1, b"\xff", (1, "a"), {3}, frozenset({4}), Counter("aab"), {5: 6}],
    "standard": [datetime(2020, 1, 2, tzinfo=UTC), date(2020, 1, 2), Decimal("1E-9"), UUID(int=7), Path("a")],
    "secret": SecretStr("hush"),
    "ours": Principal("ann", ["read"]),
}


def sample_agent(ran, **options):
    """`ran` is told of all work that is done, as opposed to recalled."""
    agent = Agent("desk", **options)
    agent.release = asyncio.Event()

    @agent.skill(rate_limit="2 per 30 years")
    async def order(item: str) -> str:
        ran.append("order")
        return f"one {item}"

    @agent.skill
    async def spell(word: str) -> AsyncIterator[str]:
        ran.append("spell")
        for letter in word:
            yield letter

    @agent.skill(task=True)
    async def count(to: int, ctx: Context) -> AsyncIterator[int]:
        ran.append("count")
        await ctx.progress(1, to, "begun")
        for number in range(to):
            yield 2**70 + number

    @agent.skill(task=True)
    async def refuse(text: str) -> None:
        raise Problem(409, "No.", code="refused")

    @agent.skill(task=True, resume=True, scopes=["read"])
    async def review(ctx: Context) -> list:
        async def draft(*arguments) -> dict:
            ran.append("draft")
            return VALUES

        recalled = await ctx.step("draft", draft, VALUES["model"], VALUES["plain"], VALUES["standard"])
        tone = await ctx.ask("Which tone?", Literal["dry", "warm"])
        return [recalled == VALUES, tone, await ctx.ask("For whom?"), ctx.principal.subject]

    @agent.skill(task=True, resume=True, concurrency=1)
    async def hold() -> str:
        await agent.release.wait()
        return "released"

    @agent.skill(task=True)
    async def fragile() -> None:
        ran.append("fragile")
        await agent.release.wait()

    return agent
