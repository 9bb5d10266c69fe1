"""Chat skills and conversations, with the official client."""

import base64
import json
import re

import pytest
from mcp_types import ElicitResult

from agentserve import Context, Conversation
from tests.bridges.mcp.test_stdio import HELLO, converse
from tests.support import talking
from tests.support.mcp_clients import NEW, OLD, TASKS, official, request, send
from tests.support.waiting import until
from tests.support.wires.http import http_client


async def approve(context, params):
    return ElicitResult(action="accept", content={"approved": True})


def handle_in(text):
    found = re.search(r'conversation_?="(.+)"', text)
    return found and found[1]


class Model:
    """Does what a result tells it to, and no more."""

    def __init__(self, client, **arguments):
        self.client, self.arguments = client, arguments

    async def say(self, text):
        self.result = await self.client.call_tool("chat", {"message": text, **self.arguments})
        texts = [block.text for block in self.result.content if block.type == "text"]
        if handle := handle_in(texts[-1]):
            self.arguments = {"conversation": handle}
        return texts[:-1] if handle else texts


def connect(server, revision, name=None):
    headers = {"authorization": f"Bearer {name}"} if name else {}
    return official(server, revision, headers=headers, elicitation_callback=approve)


@pytest.mark.parametrize("task", [False, True])
@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_a_conversation(serve, revision, task):
    server = await serve(talking.make(talking.by_token, task=task), mcp=True, no_tls=True)
    async with connect(server, revision, "ann") as client, connect(server, revision, "bob") as other:
        [tool] = [tool for tool in (await client.list_tools()).tools if tool.name == "chat"]
        assert (tool.input_schema["required"], tool.output_schema) == (["message"], None)
        assert tool.input_schema["properties"]["message"]["type"] == "string"
        assert "$defs" not in tool.input_schema

        ann = Model(client)
        assert await ann.say("refund") == ["One moment.", "Refunded."]
        assert bool(ann.arguments) == (revision == NEW)  # a session needs no help from the model
        assert await ann.say("weather") == ["It rains."]
        assert base64.b64decode(ann.result.content[1].data) == talking.PNG
        error, earlier = await ann.say("fail")
        assert ann.result.is_error and "Out of credit." in error and earlier == "So far"
        assert await ann.say("end") == ["Heard: refund|weather|end"]

        named = {"x-conversation-id": ann.result.meta["agentserve/conversation"]}
        for caller, heard in [(other, "Heard: me"), (client, "Heard: refund|weather|end|me")]:
            result = await caller.call_tool("chat", {"message": "me"}, meta=named)
            assert [block.text for block in result.content] == [heard]

        afresh = Model(client, conversation="new")
        assert [await afresh.say(text) for text in "ab"] == [["Heard: a"], ["Heard: a|b"]]
        assert await Model(other, **afresh.arguments).say("c") == ["Heard: c"]


@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_strangers_share_nothing(serve, revision):
    server = await serve(talking.make(), mcp=True, no_tls=True)
    for _ in "ab":
        async with connect(server, revision) as client:
            assert await Model(client, conversation=None).say("one") == ["Heard: one"]
            for made_up in ("550e8400-e29b-41d4-a716-446655440000", 7):
                [refusal] = await Model(client, conversation=made_up).say("two")
                assert "No result gave that value" in refusal


async def test_a_question_that_the_client_cannot_answer_does_not_trap_it(serve):
    async with official(await serve(talking.make(task=True), mcp=True, no_tls=True), OLD) as client:
        assert "input-required" in (await Model(client).say("refund"))[0]
        blocked = await client.call_tool("chat", {"message": "hello"})
        assert blocked.is_error
        way_out = handle_in(blocked.content[0].text)
        assert await Model(client, conversation=way_out).say("hello") == ["Heard: hello"]


async def test_any_stateful_tool(serve):
    agent = talking.make()

    @agent.skill
    async def file(conversation: str, talk: Conversation, ctx: Context) -> dict[str, str]:
        await ctx.approval("Sure?")
        talk.state[conversation] = "filed"
        return talk.state

    async with connect(await serve(agent, mcp=True, no_tls=True), NEW) as client:
        first = (await client.call_tool("count", {})).structured_content
        handle = first["conversation"]
        second = await client.call_tool("count", {"conversation": handle})
        assert (first["result"], second.structured_content["result"]) == (1, 2)
        assert handle_in(second.content[1].text) == handle
        handle = (await client.call_tool("file", {"conversation": "a"})).structured_content["conversation_"]
        filed = await client.call_tool("file", {"conversation": "b", "conversation_": handle})
        assert filed.structured_content["result"] == {"a": "filed", "b": "filed"}
        assert (await client.call_tool("add", {"a": 1, "b": 2})).structured_content == {"result": 3}


async def test_a_polled_task_names_its_conversation(serve):
    async with http_client(await serve(talking.make(task=True), mcp=True, no_tls=True)) as http:

        async def say(**arguments):
            task = await send(http, "tools/call", {"name": "chat", "arguments": arguments}, offers=TASKS)

            async def outcome():
                return (await send(http, "tasks/get", {"taskId": task["taskId"]}, offers=TASKS)).get("result")

            return [block["text"] for block in (await until(outcome))["content"]]

        _, hint = await say(message="one")
        assert await say(message="two", conversation=handle_in(hint)) == ["Heard: one|two", hint]


def test_stdio_is_one_conversation(tmp_path):
    (tmp_path / "desk.py").write_text("from tests.support.talking import make\nagent = make()")
    calls = [request("tools/call", {"name": "count"}, number) for number in (1, 2)]
    done = converse(tmp_path, [HELLO, *calls], target="desk")
    results = [json.loads(line)["result"] for line in done.stdout.splitlines()[1:]]
    assert [result["structuredContent"] for result in results] == [{"result": 1}, {"result": 2}]
