"""`client.tools`."""

import asyncio

import pytest

from agentserve import Problem, SyncClient
from agentserve.client.net.guard import LOOPBACK
from agentserve.testing import TestClient
from tests.support import a2a_app
from tests.support.manual import defined, examples
from tests.support.sdk_servers import Calculator, Poet


def by_name(tools):
    return {tool.name: tool for tool in tools}


async def test_an_agents_skills_are_callables(client_to):
    client, uri = await client_to(a2a_app.make("sample"))
    tools = by_name(await client.tools(uri, token="ann"))
    assert tools["add"].schema["required"] == ["a", "b"]
    assert [await tools["add"](a=1, b=2), await tools["add"]({"a": 1, "b": 2}, b=3)] == [3, 4]
    assert await tools["count"](to=2) == ["0 ", "1 "]
    assert await tools["guarded"](text="x") == "x"
    with pytest.raises(Problem, match="invalid-input"):
        await tools["add"](a=1, b=2, timeout=3)  # a keyword is never an option


async def test_tools_of_other_protocols(host, make_client):
    client, calculator, poet = await make_client(), await Calculator().start(host), await Poet().start(host)
    tools = by_name(await client.tools(calculator.uri, on_ask=lambda _: 2))
    add = tools["add"]
    assert (add.__name__, add.description, add.schema["required"]) == ("add", "Adds two numbers.", ["a", "b"])
    add.name = "calculator_add"
    add.schema.clear()
    assert await asyncio.gather(*(add(a=n, b=n) for n in range(20))) == list(range(0, 40, 2))
    assert await tools["book"]() == "2 seats"
    (only,) = await client.tools(f"{calculator.uri}?skill=add")
    assert only.schema["required"] == ["a", "b"]

    verse, prose = await client.tools(poet.uri)
    assert (verse.description, list(verse.schema["properties"])) == ("Recites a verse.", ["text"])
    assert await prose(text="hello") == "Hello from prose."

    def blocking():
        with SyncClient(allow_networks=LOOPBACK) as client:
            return by_name(client.tools(calculator.uri, on_ask=lambda _: 5))["book"]()

    assert await asyncio.to_thread(blocking) == "5 seats"


async def test_the_manuals_agent_serves_another_servers_tools(host):
    [code] = examples("other-agents.md", __file__)
    calculator = await Calculator().start(host)
    agent = await asyncio.to_thread(defined(code).relay, calculator.uri, LOOPBACK)
    async with TestClient(agent, allow_networks=LOOPBACK) as client:
        tools = by_name(await client.tools("relay"))
        assert [name for name, tool in tools.items() if tool.read_only] == ["weather"]
        assert await tools["add"](a=1, b=2) == 3
        with pytest.raises(Problem, match="invalid-input"):
            await tools["add"](a=1)
        with pytest.raises(Problem, match=r"tool-error.*Closed on Mondays"):
            await tools["refuse"]()


async def test_what_tools_refuses(site, make_client):
    async with TestClient(a2a_app.make()) as client:
        assert await by_name(await client.tools("desk"))["add"](a=1, b=1) == 2
        assert [tool.name for tool in await client.tools("desk/add")] == ["add"]
        with pytest.raises(Problem, match="'add'"):
            await client.tools("desk/ad")
        with pytest.raises(TypeError, match="one call"):
            await client.tools("desk", idempotency_key="k")
    with pytest.raises(Problem, match="no descriptor"):
        await (await make_client()).tools(f"agent+{site.url}/bot")
