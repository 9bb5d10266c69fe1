"""A lone surrogate in a caller's JSON, as JavaScript writes for a string cut inside an emoji, is U+FFFD."""

import json
from collections.abc import AsyncIterator

import pytest

from agentserve import Agent, Context
from tests.support import a2a_calls, mcp_clients

SENT = {"k\udc00": ["a\ud83d", "\\ud83d", "😀"]}
# As the skill sees it, so that nothing on the way back can mend it.
SEEN = ascii({"k\ufffd": ["a\ufffd", "\\ud83d", "😀"]})
Words = dict[str, list[str]]


@pytest.fixture
def agent():
    async def show(words: Words) -> str:
        return ascii(words)

    async def first(items: AsyncIterator[Words]) -> str:
        return ascii(await anext(items))

    async def ask(ctx: Context) -> str:
        return ascii(await ctx.ask("Which?", Words))

    return Agent("sample", skills=[show, first, ask])


async def test_in_parameters_items_and_tasks(wire_to, agent):
    wire = await wire_to(agent)
    assert await wire.result("show", {"words": SENT}) == SEEN
    assert await wire.result("show", {"words": json.dumps(SENT)}) == SEEN
    assert await wire.result("first", inputs=[SENT]) == SEEN
    assert await wire.result("show", {"words": SENT}, meta={"prefer": "respond-async, wait=20"}) == SEEN
    assert (await wire.problem("show", {"words": {"\ud83d": 1}}))["errors"][0]["pointer"] == "/words/\ufffd"


@pytest.mark.two_way
async def test_in_an_answer(wire_to, agent):
    call = await (await wire_to(agent)).open("ask")
    await call.send("answer", question=(await call.next())["data"]["id"], data=SENT)
    assert (await call.last())["data"] == SEEN


class Escaping:
    """Writes JSON as JavaScript does, where httpx would fail to encode it."""

    def __init__(self, http):
        self._http = http

    def post(self, path, headers, **body):
        headers = headers | {"content-type": "application/json"}
        return self._http.post(path, content=json.dumps(body["json"]), headers=headers)


async def test_over_mcp_and_a2a(web, agent):
    http = Escaping(await web(agent, mcp=True, a2a=True))
    result = await mcp_clients.send(http, "tools/call", {"name": "show", "arguments": {"words": SENT}})
    assert result["structuredContent"] == {"result": SEEN}
    message = a2a_calls.message("show", a2a_calls.data(words=SENT))
    assert a2a_calls.texts(await a2a_calls.send(http, message, path="/a2a/sample")) == [SEEN]
