"""What the soak of agents serves, on its server and on each device. Every bearer token is a caller of its own."""

import asyncio
import hashlib
import json
import os
from collections.abc import AsyncIterator
from typing import Any

import pydantic_ai
from pydantic_ai.messages import ModelMessage, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, FunctionModel

from agentserve import (
    Agent,
    Blob,
    Context,
    Conversation,
    Credentials,
    Message,
    Principal,
    Problem,
    Schedule,
    Step,
    chat,
)
from benchmarks.steadiness import app


async def by_name(credentials: Credentials) -> Principal | None:
    name = credentials.bearer
    return Principal(name, ["approve"] if name.startswith("manager") else []) if name else None


async def script(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[Any]:
    """Calls a tool, and then says what that returned."""
    if isinstance(last := messages[-1].parts[-1], ToolReturnPart):
        for word in ("It ", "is ", str(last.content)):
            yield word
    else:
        yield {0: DeltaToolCall("look_up", json.dumps({"order": str(len(messages))}))}


async def look_up(order: str) -> str:
    return "shipped"


scripted = pydantic_ai.Agent(FunctionModel(stream_function=script), tools=[look_up])
agent = Agent(os.environ["AGENT_NAME"], auth=by_name, skills=[chat(scripted)])
agents = [agent, app.agent]  # the second tells what the process holds


@agent.skill
async def repeat(message: Message, talk: Conversation, ctx: Context) -> AsyncIterator[str]:
    """Takes its time after the word `wait`, so that it can be stopped."""
    talk.state["turns"] = talk.state.get("turns", 0) + 1
    await ctx.memory.set(message.id, len(talk.messages))
    for word in message.text.split():
        yield word
        if word == "wait":
            await asyncio.sleep(1)
    await ctx.usage(model=message.id, input_tokens=1, output_tokens=2)


async def double(number: int) -> int:
    return 2 * number


@agent.skill(task=True, resume=True, schedulable=True, schedule=Schedule(every=2, params={"number": 1}))
async def child(number: int, ctx: Context) -> int:
    return await ctx.step("double", double, number)


@agent.skill(task=True, resume=True, signals={"paid": int})
async def order(name: str, pause: float, ctx: Context) -> int:
    await ctx.step(Step(name, key=name), double, 1)
    if not await ctx.approval("Go on?", scope="approve", timeout=30):
        return 0
    children = [await ctx.submit("child", {"number": number}) for number in (1, 2)]
    total = sum([await each.result(returns=int) for each in children])
    await ctx.sleep(pause)
    paid: int = await ctx.wait_for("paid", timeout=30)
    await ctx.publish(f"orders/{name}", paid)
    return total + paid


async def refuse() -> None:
    raise Problem(409, "Not today.")


@agent.skill(task=True, resume=True)
async def doomed(ctx: Context) -> None:
    await ctx.step(Step("try", attempts=2, backoff=0.01), refuse)


@agent.skill
async def digest(source: Blob) -> str:
    return hashlib.sha256(await source.read()).hexdigest()


@agent.skill(task=True, resume=True)
async def copy(source: Blob, ctx: Context) -> Blob:
    return await ctx.files.put(aiter(source), name="copy")


@agent.skill
async def where(ctx: Context, pause: float = 0) -> str | None:
    await asyncio.sleep(pause)
    return ctx.device


@agent.skill(on="sensors/{room}/level")
async def level(room: str, value: int, ctx: Context) -> None:
    await ctx.publish(f"heard/{room}", value)


@agent.skill(on="sensors/{room}/alarm", task=True, resume=True)
async def alarm(room: str, value: int, ctx: Context) -> None:
    await ctx.publish(f"heard/{room}", value)
