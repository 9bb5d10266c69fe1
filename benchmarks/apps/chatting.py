from collections.abc import AsyncIterator

from agentserve import Agent, Conversation, Message
from benchmarks.apps.work import tokens

agent = Agent("bench")


@agent.skill
async def chat(message: Message, talk: Conversation) -> AsyncIterator[str]:
    async for token in tokens([each.text for each in [*talk.messages, message]]):
        yield token
