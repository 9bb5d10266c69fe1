"""Chat agents for the front ends' tests. A message's first word says what the reply does.

`slow PATH` waits half way until that file exists, so a test can release a server in another process.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from pathlib import Path

from agentserve import Agent, Context, Conversation, Image, Message, Principal, Problem, skill
from agentserve.messages import FilePart, Part, Reasoning, ToolCall, ToolResult

PICTURE = Image(data=b"\x89PNG\xff\xfe\xfb", media_type="image/png", name="dot.png")
CALLERS = {
    "ann": Principal("ann", ["chat"]),
    "bob": Principal("bob", ["chat"]),
    "meg": Principal("meg", ["refunds:approve"]),
    "tia": Principal("tia", tenant="acme"),
}


async def staff(credentials):
    return CALLERS.get(credentials.bearer)


def describe(message: Message) -> str:
    return f"{message.role}:{message.text}"


async def released(path: str) -> None:
    while not Path(path).exists():
        await asyncio.sleep(0.01)


async def reply(
    message: Message, talk: Conversation, ctx: Context, temperature: float | None = None
) -> AsyncIterator[str | Part]:
    word, _, rest = message.text.partition(" ")
    match word:
        case "history":
            yield " | ".join(map(describe, talk.messages)) or "nothing"
        case "think":
            yield Reasoning(text="Let me ")
            yield Reasoning(text="see.")
            yield "Forty-two."
        case "tool":  # then `failed`, for one that fails
            yield "Looking. "
            yield (call := ToolCall(name="weather", arguments={"city": "Oslo"}))
            if rest == "failed":
                yield ToolResult(call=call.id, status="failed", value="No such city.")
            else:
                yield ToolResult(call=call.id, value={"degrees": 7})
            yield "It is cold."
        case "refund":  # then a scope, for another caller's approval
            yield "Checking. "
            yield (call := ToolCall(name="refund", arguments={"order": 7}))
            if decision := await ctx.approval("Refund order 7?", tool_call=call, scope=rest or None):
                yield ToolResult(call=call.id, value="refunded")
                yield "Done."
            else:
                yield ToolResult(call=call.id, status="denied")
                yield f"Not done: {decision.note}."
        case "both":  # two calls at once, each with an approval
            calls = [ToolCall(name="refund", arguments={"order": order}) for order in (1, 2)]
            for call in calls:
                yield call
            decisions = [await ctx.approval(f"Refund {call.arguments}?", tool_call=call) for call in calls]
            for call, decision in zip(calls, decisions, strict=True):
                yield ToolResult(call=call.id, status="succeeded" if decision else "denied")
        case "quiet":  # nothing follows the approval
            yield (call := ToolCall(name="refund"))
            await ctx.approval("Refund?", tool_call=call)
        case "then":  # as `fickle`, after an approval
            yield "Before. "
            await ctx.approval("Go on?")
            yield f"Process {os.getpid()}. "
            await released(rest)
            yield "Second half."
        case "confirm":
            yield "Yes." if await ctx.approval("Go on?") else "No."
        case "ask":
            yield "One thing. "
            yield f"Seats: {await ctx.ask('How many seats?', int)}."
        case "seats":  # a question, and then an approval
            yield "One thing. "
            await ctx.approval(f"Book {await ctx.ask('How many seats?', int)}?")
        case "files":
            files = [part.file for part in message.parts if isinstance(part, FilePart)]
            yield ", ".join(f"{file.name} {file.media_type} {file.data.hex()}" for file in files)
        case "draw":
            yield "Here."
            yield FilePart(file=PICTURE)
        case "usage":
            ctx.usage(model="small", input_tokens=7, output_tokens=3, cached_tokens=2, reasoning_tokens=1)
            yield "Counted."
        case "temperature":
            yield f"{temperature}"
        case "refuse":
            raise Problem(502, "The model is down.")
        case "break":  # then a path, to wait for first
            yield "So far "
            await released(rest or "/")
            raise Problem(502, "The model broke off.")
        case "slow" | "fickle":  # the second begins otherwise in each process
            yield "First half. " if word == "slow" else f"Process {os.getpid()}. "
            await released(rest)
            yield "Second half."
        case _:
            yield "You said: "
            yield message.text


def agents() -> list[Agent]:
    """`helper` resumes, `direct` is no task by itself, and `guarded` and Acme's take the keys of CALLERS."""
    resumable = skill(id="chat", task=True, resume=True)(reply)
    return [
        Agent("helper", skills=[resumable], default=True),
        Agent("direct", skills=[skill(id="chat")(reply)]),
        Agent("guarded", skills=[resumable], auth=staff, scopes=["chat"]),
        Agent("desk", skills=[resumable], auth=staff, tenant="acme"),
    ]
