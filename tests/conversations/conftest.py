import json

import pytest

from agentserve import Agent, Principal
from agentserve.conversations.record import key_of
from agentserve.core.principals import owner_of
from agentserve.testing import TestClient
from tests.support.waiting import until

ALICE = Principal("alice")


class Talker:
    """Calls skills as Alice in the conversation `c`, unless told otherwise, and looks into the store."""

    def __init__(self, client):
        self.client = client

    def options(self, conversation="c", meta=(), principal=ALICE, **options):
        named = {"x-conversation-id": conversation} if conversation else {}
        return {"principal": principal, "meta": named | dict(meta), **options}

    async def call(self, skill, params=None, **options):
        return await self.client.call(skill, params, **self.options(**options))

    async def submit(self, skill, params=None, **options):
        return await self.client.submit(skill, params, **self.options(**options))

    def stream(self, skill, params=None, **options):
        return self.client.stream(skill, params, **self.options(**options))

    async def runtime(self):
        return await self.client._host.runtime()

    async def repository(self):
        return (await self.runtime()).services["conversations"].repository

    async def stored(self, conversation="c", agent="shop"):
        return await (await self.repository()).load(key_of(owner_of(ALICE), agent, conversation))

    async def state(self):
        return json.loads(await (await self.repository()).state(await self.stored()) or "null")

    async def messages(self):
        stored = await self.stored()
        return stored and await (await self.repository()).history(stored, stored.messages, 10_000)

    async def texts(self):
        return [message.text for message in await self.messages() or ()]

    async def queued(self, number):
        async def has_them():
            return len(stored.queue if (stored := await self.stored()) else ()) == number

        await until(has_them)

    async def parked(self, task):
        async def is_parked():
            record = await (await self.runtime()).tasks.repository.load(task.id)
            if record.idle:
                await self.client.advance(1)
            assert not record.finished, await task.get()
            return record.parked

        await until(is_parked)


@pytest.fixture
def talker(stack, store_url):
    async def start(*skills, others=(), version="0.1.0", **settings):
        agents = [Agent("shop", skills=skills, version=version), *others]
        settings = {"store": store_url, "park_after": 1, **settings}
        return Talker(await stack.enter_async_context(TestClient(agents, **settings)))

    return start
