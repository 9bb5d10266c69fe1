"""The official client, over streamable HTTP and stdio, in both revisions."""

import asyncio
import base64
import contextlib
import json
import os
import sys

import pytest
from mcp import Client, StdioServerParameters
from mcp.shared.exceptions import MCPError
from mcp_types import ElicitResult

from tests.bridges.mcp.app import make_agent
from tests.support.mcp_clients import NEW, OLD, official
from tests.support.processes import ROOT
from tests.support.waiting import until


class User:
    def __init__(self):
        self.answers, self.asked = [], []

    async def __call__(self, context, params):
        self.asked.append(params)
        answer = self.answers.pop(0)
        if answer == "decline":
            return ElicitResult(action="decline")
        return ElicitResult(action="accept", content={"answer": answer})


async def value(client, name, /, **arguments):
    result = await client.call_tool(name, arguments)
    assert not result.is_error, result.content
    return result.structured_content["result"]


async def counted(client, name, wanted):
    async def reached():
        return await value(client, "count", name=name) == wanted

    await until(reached, f"{wanted} {name}")


async def calls(client, user):
    result = await client.call_tool("add", {"a": 2**70, "b": "5"})
    assert result.structured_content == {"result": 2**70 + 5}
    assert result.content[0].text == str(2**70 + 5)
    assert (await client.call_tool("move", {"point": {"x": 1}})).structured_content == {"x": 2, "label": None}
    assert (await client.call_tool("untyped", {"value": {"a": 1}})).structured_content == {"a": 1}
    assert await value(client, "untyped") is None
    assert await value(client, "total", points=[{"x": 1}, {"x": 2}]) == 3
    facts = await client.call_tool("facts", meta={"baggage": "session.id=s1"})
    assert facts.structured_content == {"by": "mcp", "session": "s1", "who": None}


async def streams(client, user):
    """The skills cannot finish until the client has seen their first chunks."""
    reports = {"words": [], "words_task": []}

    def call(name):
        async def note(*report):
            reports[name].append(report)

        return asyncio.create_task(client.call_tool(name, progress_callback=note))

    running = [call(name) for name in reports]
    await until(lambda: all(len(seen) == 2 for seen in reports.values()))
    await value(client, "go_on")
    for result, seen in zip(await asyncio.gather(*running), reports.values(), strict=True):
        assert (result.structured_content, result.content[0].text) == ({"result": ["one ", "two"]}, "one two")
        await until(lambda seen=seen: len(seen) == 3)
        assert [message for _, _, message in seen] == ["begun", "one ", "two"]
        assert 1 == seen[0][0] < seen[1][0] < seen[2][0] < seen[0][1] == 2


async def questions(client, user):
    for runs, name in enumerate(("review", "review_task"), 1):
        user.answers, user.asked = ["loud", "formal", 3], []
        assert await value(client, name) == "formal 3"
        assert await value(client, "count", name="reviews") == runs
        first, again, second = user.asked
        assert first.message == "Which tone?"
        assert first.requested_schema["properties"]["answer"]["enum"] == ["formal", "rude"]
        assert "'formal' or 'rude'" in again.message
        assert second.requested_schema["properties"]["answer"]["type"] == "integer"
    for name in ("review", "review_task"):
        user.answers = ["decline"]
        result = await client.call_tool(name)
        assert result.is_error and "The user declined" in result.content[0].text
    user.answers = [7]
    assert await value(client, "blocking") == [1, 7]


async def cancels(client, user):
    for number, name in enumerate(("hang", "hang_task"), 1):
        running = asyncio.create_task(client.call_tool(name))
        await counted(client, "hanging", number)
        running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await running
        await counted(client, "cleaned", number)


async def refusals(client, user):
    result = await client.call_tool("refuse")
    assert result.is_error and result.meta["agentserve/problem"]["code"] == "tone-refused"
    assert "That tone is not offered." in result.content[0].text and "formal" in result.content[0].text
    result = await client.call_tool("add", {"a": "x", "bb": 1})
    assert result.is_error
    assert all(part in result.content[0].text for part in ("/a", "Did you mean 'b'?", "call again"))
    result = await client.call_tool("crash")
    assert result.is_error and "secret" not in result.model_dump_json()
    with pytest.raises(MCPError, match="Did you mean 'add'"):
        await client.call_tool("adds")
    await value(client, "go_on")
    for name in ("words", "words_task"):
        result = await client.call_tool(name, {"fail": True})
        assert result.is_error and "speechless" in result.content[0].text and result.content[1].text == "one "


async def attachments(client, user):
    result = await client.call_tool(
        "draw", {"source": {"data": base64.b64encode(b"\x00\xff").decode(), "name": "n"}}
    )
    assert result.structured_content == {"caption": "n", "image": {"media_type": "image/png", "name": None}}
    assert [block.type for block in result.content] == ["text", "image"]
    assert base64.b64decode(result.content[1].data) == b"\xff\x00"
    text, binary = (block.resource for block in (await client.call_tool("files")).content)
    assert (text.text, text.uri, binary.blob) == ("é", "attachment:///1/a%20b.txt", "/w==")


async def listings(client, user):
    tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    add, move = tools["add"], tools["move"]
    assert (add.description, add.input_schema["required"]) == ("Add two numbers.", ["a", "b"])
    assert add.output_schema["properties"] == {"result": {"type": "integer"}}
    assert (add.annotations.idempotent_hint, add.annotations.destructive_hint) == (True, False)
    assert (move.annotations.idempotent_hint, move.annotations.destructive_hint) == (False, True)
    schema = tools["total"].input_schema
    assert schema["properties"]["points"]["items"]["required"] == ["x"]
    resource = next(one for one in (await client.list_resources()).resources if one.name == "desk/agent.json")
    assert json.loads((await client.read_resource(resource.uri)).contents[0].text)["interactionModel"] == [
        "openapi",
        "mcp",
    ]


SCENES = [calls, streams, questions, cancels, refusals, attachments, listings]


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_over_http(serve, revision, scene):
    server, user = await serve(make_agent(), mcp=True, no_grpc=True, mcp_close_cancels_tasks=True), User()
    async with official(server, revision, "/mcp/desk", elicitation_callback=user) as client:
        await scene(client, user)


@pytest.mark.slow
@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_over_stdio(tmp_path, revision):
    command = StdioServerParameters(
        command=sys.executable,
        args=["-m", "agentserve", "mcp", "tests.bridges.mcp.app:make_agent"],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        cwd=tmp_path,
    )
    user = User()
    mode = "legacy" if revision == OLD else revision  # probing gives up on a server that is slow to start
    async with Client(command, mode=mode, elicitation_callback=user) as client:
        assert client.protocol_version == revision
        for scene in SCENES:
            await scene(client, user)
