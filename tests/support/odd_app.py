"""Skills that hand over lone surrogates and NumPy's values."""

import logging
from collections.abc import AsyncIterator
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from agentserve import Agent, Context, File, Problem, Step, SyncContext

HALF = "a\ud83d-\udcff"  # a cut emoji, and a byte of a file's name that is not UTF-8
SENT = "a\ufffd-\ufffd"
# What a caller gets from `refuse`.
MEMBERS = {"status": 409, "detail": SENT, "code": SENT, "title": SENT, SENT: {SENT: [1, 2]}, "retry_after": 3}

agent = Agent("sample", description=HALF)


@agent.skill
def refuse() -> None:
    members = {HALF: {HALF: np.array([1, 2])}, "retry_after": np.int64(3)}
    raise Problem(np.int64(409), HALF, code=HALF, title=HALF, headers={"x-name": HALF}, **members)


@agent.skill
async def refuse_in_a_step(ctx: Context) -> None:
    await ctx.step(Step(HALF, attempts=np.int64(2), backoff=np.float32(0), timeout=np.int64(600)), refuse)


@agent.skill
def fail() -> None:
    logging.getLogger("odd").warning(
        "%s", HALF, extra={"file": HALF, "count": np.int64(3), "at": np.arange(2)}
    )
    raise OSError(HALF)


@agent.skill
async def report(ctx: Context) -> None:
    await ctx.progress(np.int64(1), np.float32(2.5), HALF)
    await ctx.confidence(np.float32(0.5))


@agent.skill
def report_sync(ctx: SyncContext) -> None:
    ctx.progress(np.uint8(1), np.float64(2.5), np.str_(HALF))


@agent.skill
async def confirm(ctx: Context) -> bool:
    return await ctx.ask(HALF, bool, timeout=np.float32(600))


@agent.skill
async def choose(ctx: Context) -> bool:
    return await ctx.ask("Which file?", Literal[HALF, "b"]) == HALF


@agent.skill
def attach() -> File:
    return File(data=b"a", name=HALF)


class Note(BaseModel):
    text: str = Field(HALF, description=HALF)


def echo(
    text: str = HALF, count: int = 0, scores: list[float] | None = None, note: Note | None = None
) -> dict:
    return {"text": text, "count": count, "scores": scores}


echo.__doc__ = f"{HALF}\n\nArgs:\n    text: {HALF}\n"
agent.skill(echo, tags=[HALF], examples=[{"text": HALF, "count": np.int64(1)}])


@agent.skill
async def relay(ctx: Context) -> Any:
    params = {"text": HALF, "count": np.int64(3), "scores": np.array([0.5])}
    return await ctx.call("echo", params, idempotency_key=HALF, meta={"x-name": HALF}, timeout=np.int64(600))


@agent.skill
async def join(first: str, rest: AsyncIterator[str]) -> str:
    return first + "".join([item async for item in rest])


@agent.skill
async def ask_name(ctx: Context) -> str:
    return await ctx.ask("Which file?")
