import pytest

from agentserve import Agent
from agentserve.testing import TestClient
from tests.support.framework_agents import FRAMEWORKS, NO_TELEMETRY, Tools, outline
from tests.support.model_server import ModelServer
from tests.support.waiting import until


class Desk:
    """Talks as Ann, in one conversation."""

    def __init__(self, client):
        self.client = client

    async def begin(self, message, **options):
        return await self.client.submit("chat", {"message": message}, **options)

    async def say(self, message, **options):
        return await (await self.begin(message, **options)).result()

    async def stored(self):
        return [each async for each in self.client.messages("desk", "c")]

    async def reply(self):
        return outline((await self.stored())[-1]["parts"])

    async def parked(self, task):
        """Its question, once it has left memory."""

        async def is_parked():
            record = await (await self.client._host.runtime()).tasks.repository.load(task.id)
            if record.idle:
                await self.client.advance(60)
            assert not record.finished, await task.get()
            return record.parked

        await until(is_parked, "the task to be parked")
        return (await task.get())["question"]


@pytest.fixture
def desk_of(stack):
    async def start(*skills):
        client = TestClient(Agent("desk", skills=skills), principal="ann", conversation="c")
        return Desk(await stack.enter_async_context(client))

    return start


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    """Also for the processes that a test starts."""
    for name, value in NO_TELEMETRY.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def model_server():
    with ModelServer() as server:
        yield server
    assert [each.refusal for each in server.requests if each.refusal] == []


@pytest.fixture
def tools(tmp_path):
    return Tools(tmp_path)


@pytest.fixture
def api():
    """Parametrise it to cover Chat Completions too."""
    return "responses"


@pytest.fixture(params=FRAMEWORKS)
def framework(request, model_server, tools, api):
    return FRAMEWORKS[request.param](model_server.url, tools, api)
