"""The agent that the A2A tests call, in this process and in a real one."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from agentserve import Agent, Context, Principal, Problem
from agentserve.core.values.attachments import File, Image

PEOPLE = {"ann": ["write"], "bob": []}


class Report(BaseModel):
    pages: int
    cover: Image


def by_name(meta):
    name = meta.get("authorization", "").removeprefix("Bearer ")
    return Principal(name, scopes=PEOPLE[name]) if name in PEOPLE else None


def make(name="desk", **options):
    """`agent.runs` counts what has happened, and `agent.go` lets `hold` finish."""
    agent = Agent(name, **options)
    runs, go = agent.runs, agent.go = Counter(), asyncio.Event()

    @agent.skill(default=True)
    async def greet(name: str, greeting: str = "Hello") -> str:
        runs["greet"] += 1
        return f"{greeting}, {name}!"

    @agent.skill(examples=[{"a": 1, "b": 2}])
    def add(a: int, b: int) -> int:
        return a + b

    @agent.skill
    async def kinds(anything: Any = None, number: float = 0.0, either: int | float = 0) -> str:
        return repr((anything, number, either))

    @agent.skill
    async def power(exponent: int) -> dict[str, list[int]]:
        return {"a/b": [exponent, 2**exponent + 1]}

    @agent.skill
    async def nothing() -> None:
        pass

    @agent.skill
    async def count(to: int, ctx: Context) -> AsyncIterator[str]:
        runs["count"] += 1
        await ctx.progress(0, to, "counting")
        for number in range(to):
            yield f"{number} "

    @agent.skill
    async def total(numbers: AsyncIterator[int]) -> int:
        return sum([number async for number in numbers])

    @agent.skill
    async def order(ctx: Context) -> dict:
        return {"dish": await ctx.ask("Which dish?"), "many": await ctx.ask("How many?", int)}

    @agent.skill(task=True)
    async def hold() -> str:
        runs["hold"] += 1
        try:
            await go.wait()
        finally:
            runs["released"] += 1
        return "done"

    @agent.skill(extensions={"x-a2a-reply": "message"})
    async def session(ctx: Context) -> str:
        return f"{ctx.session_id}|{ctx.baggage.get('team')}|{ctx.transport}"

    @agent.skill(auth=by_name, scopes=["write"])
    async def guarded(text: str) -> str:
        return text

    @agent.skill
    async def refuse(status: int) -> str:
        if status == 500:
            raise RuntimeError("a secret")
        raise Problem(status, "Not today.", code="closed", opens=2**60)

    @agent.skill
    async def flip(file: File, note: str = "") -> File:
        return File(data=file.data[::-1], media_type=file.media_type, name=f"{note}{file.name}")

    @agent.skill
    async def join(files: list[File]) -> bytes:
        return b"".join(file.data for file in files)

    @agent.skill(extensions={"x-a2a-reply": "task"})
    async def report() -> Report:
        return Report(pages=3, cover=Image(data=b"\x89PNG", media_type="image/png"))

    @agent.skill(task=True, resume=True)
    async def survive(folder: str, ctx: Context) -> AsyncIterator[str]:
        def note():
            with Path(folder, "steps").open("a") as steps:
                steps.write("ran\n")

        await ctx.step("note", note)
        yield "first"
        while not Path(folder, "go").exists():
            await asyncio.sleep(0.02)
        yield "second"

    return agent


agent = make()
