"""The agent that the behaviour suite calls, with a probe that shows what happened inside it."""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterator
from datetime import datetime
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any

from pydantic import BaseModel

from agentserve import Agent, Context, Depends, Problem, SyncContext, skill


class Tone(Enum):
    FORMAL = "formal"
    CASUAL = "casual"


class Parcel(BaseModel):
    label: str
    content: bytes = b""
    weight: float = 0
    count: int = 1


class Probe:
    def __init__(self):
        self.log = []
        self.produced = 0
        self.release = asyncio.Event()
        self.release_thread = threading.Event()


def sample_agent(probe, **options):
    async def session():
        probe.log.append("opened")
        try:
            yield "a session"
        finally:
            probe.log.append("closed")

    @skill(read_only=True)
    async def add(a: int, b: int = 0) -> int:
        return a + b

    @skill
    async def echo(value: Any = None) -> Any:
        return value

    @skill
    async def text(value: str) -> str:
        return value

    @skill
    async def half(value: float) -> float:
        return value / 2

    @skill
    async def maybe(value: int | None) -> int | None:
        return value

    @skill
    async def forward(parcel: Parcel) -> Parcel:
        probe.log.append(parcel)
        return parcel

    @skill
    async def raw() -> bytes:
        return b"\xff\x00"

    @skill
    async def moment() -> tuple[datetime, Decimal]:
        return datetime(2030, 1, 2, 3, 4, 5), Decimal("1E-9")

    @skill
    async def sized(size: int) -> str:
        return "x" * size

    @skill
    async def misbehave(how: str) -> dict[str, float]:
        if how == "crash":
            raise RuntimeError("the secret is hunter2")
        if how == "exit":
            raise SystemExit(3)
        if how == "cancel":
            raise asyncio.CancelledError
        if how == "refuse":
            raise Problem(409, "That is taken.", code="name-taken", suggestions=["other"])
        return {"shape": [1], "nan": {"x": float("nan")}, "object": {"x": object()}}[how]

    @skill
    def multiply(a: int, b: int) -> int:
        return a * b

    @skill
    def block(ctx: SyncContext, held: Annotated[str, Depends(session)]) -> str:
        probe.log.append("blocking")
        probe.release_thread.wait(60)
        probe.log.append(f"cancelled={ctx.cancelled}")
        return "unblocked"

    @skill
    async def wait() -> str:
        probe.log.append("waiting")
        try:
            await probe.release.wait()
        finally:
            await asyncio.sleep(0.01)
            probe.log.append("cleaned up")
        return "released"

    @skill(concurrency=2)
    async def limited(number: int) -> int:
        probe.log.append(number)
        await probe.release.wait()
        return number

    @skill(timeout=0.05)
    async def hasty() -> None:
        await asyncio.Event().wait()

    @skill(read_only=True)
    async def count(to: int, fail: bool = False) -> AsyncIterator[int]:
        for number in range(to):
            yield number
        if fail:
            raise RuntimeError("midway")

    @skill
    def count_sync(to: int) -> Iterator[int]:
        yield from range(to)

    @skill
    async def flood(size: int = 10, chunks: int = 10**9) -> AsyncIterator[tuple[int, str]]:
        try:
            for number in range(chunks):
                probe.produced += 1
                yield number, "x" * size
        finally:
            await asyncio.sleep(0.01)
            probe.log.append("cleaned up")

    @skill
    async def trickle() -> AsyncIterator[str]:
        try:
            yield "first"
            await probe.release.wait()
            yield "second"
        finally:
            await asyncio.sleep(0.01)
            probe.log.append("cleaned up")

    @skill
    async def total(numbers: AsyncIterator[int], start: int = 0) -> int:
        return start + sum([number async for number in numbers])

    @skill
    def total_sync(numbers: Iterator[int]) -> int:
        return sum(numbers)

    @skill
    async def total_later(numbers: AsyncIterator[int]) -> int:
        probe.log.append("waiting")
        await probe.release.wait()
        return sum([number async for number in numbers])

    @skill
    async def shout(lines: AsyncIterator[str]) -> AsyncIterator[str]:
        async for line in lines:
            yield line.upper()

    @skill
    async def work(ctx: Context) -> str:
        await ctx.progress(1, 2, "half")
        return await ctx.step("finish", lambda: "done")

    @skill
    async def greet(ctx: Context) -> str:
        return "Good day" if await ctx.ask("Which tone?", Tone) is Tone.FORMAL else "Hi"

    @skill
    def greet_sync(ctx: SyncContext) -> str:
        ctx.progress(0)
        return ctx.ask("Which tone?", Tone).name

    @skill
    async def facts(ctx: Context, held: Annotated[str, Depends(session)]) -> dict[str, Any]:
        return {
            "transport": ctx.transport,
            "trace": ctx.trace_id,
            "baggage": ctx.baggage,
            "session": ctx.session_id,
            "remaining": ctx.remaining,
            "state": ctx.state,
            "held": held,
            "subject": ctx.principal and ctx.principal.subject,
        }

    async def lifespan():
        yield "the state"

    skills = [value for value in locals().values() if hasattr(value, "__agentserve_skill__")]
    return Agent("sample", **{"skills": skills, "version": "1.0.0", "lifespan": lifespan, **options})
