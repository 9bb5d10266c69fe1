"""An agent to talk to over the bridges, Matrix and a terminal."""

import asyncio
from collections.abc import AsyncIterator

from agentserve import Agent, Context, Conversation, File, Image, Message, Principal, Problem
from agentserve.messages import FilePart, Part, Reasoning, ToolCall, ToolResult

PNG = b"\x89PNG\r\n\x1a\n"


def by_token(given):
    return Principal(given.bearer) if given.bearer else None


async def talk(message: Message, talk: Conversation, ctx: Context) -> AsyncIterator[str | Part]:
    match message.text:
        case "weather":
            yield Reasoning(text="Better ")
            yield Reasoning(text="look.")
            yield (call := ToolCall(name="forecast", arguments={"city": "Oslo"}))
            yield ToolResult(call=call.id, value="rain")
            yield "It "
            yield "rains."
            yield FilePart(file=Image(data=PNG, media_type="image/png", name="map.png"))
        case "refund":
            yield "One moment."
            yield (call := ToolCall(name="refund"))
            approved = await ctx.approval("Refund it?", tool_call=call)
            yield ToolResult(call=call.id, status="succeeded" if approved else "denied")
            yield "Refunded." if approved else "Kept."
        case "fail":
            yield "So far"
            raise Problem(402, "Out of credit.")
        case "hang":
            yield "Once upon"
            await asyncio.Event().wait()
        case "escape":
            yield Reasoning(text="\x1b[2J")
            yield ToolCall(name="\x1b[2J")
            yield "\x1b]0;title\x07\rplain\n\ttext"
        case _:
            files: list[File] = [part.file for part in message.parts if isinstance(part, FilePart)]
            yield "Heard: "
            yield "|".join(each.text for each in [*talk.messages, message] if each.role == "user")
            yield "".join(f" +{file.name}={file.data.decode()}" for file in files)


async def count(talk: Conversation) -> int:
    talk.state["count"] = talk.state.get("count", 0) + 1
    return int(talk.state["count"])


async def add(a: int, b: int) -> int:
    return a + b


def make(auth=None, **options):
    """`options` are the chat skill's."""
    agent = Agent("desk", auth=auth, skills=[count, add])
    agent.skill(id="chat", **options)(talk)
    return agent
