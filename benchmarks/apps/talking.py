import asyncio
from collections.abc import AsyncIterator

from agentserve import Agent, Conversation, Message, skill
from benchmarks.apps.queued import identify

LINE = "A sentence of about the length that people type into a chat, and that a model answers with. "


async def chat(message: Message, talk: Conversation) -> AsyncIterator[str]:
    yield LINE
    yield str(len(talk.messages))


async def fill(talk: Conversation) -> None:
    """One turn of ten messages."""
    for number in range(10):
        talk.add(Message.of(LINE, role="assistant" if number % 2 else "user"))


async def hold(talk: Conversation) -> AsyncIterator[str]:
    yield "begun"
    await asyncio.Event().wait()


agent = Agent(
    "bench",
    auth=identify,
    skills=[
        skill(chat, id="direct"),
        skill(chat, id="task", task=True, resume=True),
        fill,
        skill(hold, id="hold_direct"),
        skill(hold, id="hold_task", task=True),
    ],
)
