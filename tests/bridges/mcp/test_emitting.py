"""A tool whose skill has both chunks and a result."""

import base64
import json

import pytest
from mcp_types import ElicitResult

from agentserve import Context
from tests.support.emitting import BUYERS, CASES, LONG, SHORT_LOG, shop
from tests.support.mcp_clients import NEW, OLD, TASKS, official, send
from tests.support.waiting import until


async def called(client, name, arguments, expected_chunks):
    """The result, and the messages of the progress notifications."""
    messages = []

    async def note(progress, total, message):
        messages.append(message)

    result = await client.call_tool(name, arguments, progress_callback=note)
    await until(lambda: len(messages) >= expected_chunks)
    return result, messages


@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_chunks_are_notifications_and_the_result_is_the_result(serve, revision):
    async with official(await serve(shop(), mcp=True), revision) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools["run"].output_schema["properties"] == {"result": {"type": "string"}}
        for skill in BUYERS:
            for params, chunks, value in CASES:
                result, messages = await called(client, skill, params, len(chunks))
                assert (messages, result.structured_content) == (chunks, {"result": value})
                assert [json.loads(block.text) for block in result.content] == [value]
        result, (message,) = await called(client, "scan", {}, 1)
        assert base64.b64decode(json.loads(message)["data"]) == b"page"
        assert [block.text for block in result.content] == ["scanned"]
        result, messages = await called(client, "run", {"fail": True}, 1)
        assert (result.is_error, messages) == (True, ["1"])


@pytest.mark.parametrize("task", [False, True])
@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_chunks_on_both_sides_of_a_question_come_once(serve, revision, task):
    agent = shop()

    @agent.skill(chunks=str, task=task)
    async def confirm(ctx: Context) -> str:
        await ctx.emit("before")
        answer = await ctx.ask("Which?", str)
        await ctx.emit("after")
        return answer

    async def user(context, params):
        return ElicitResult(action="accept", content={"answer": "this"})

    async with official(await serve(agent, mcp=True), revision, elicitation_callback=user) as client:
        result, messages = await called(client, "confirm", {}, 2)
    assert (messages, result.structured_content) == (["before", "after"], {"result": "this"})


async def test_many_chunks_do_not_cost_the_result(web):
    http = await web(shop(), mcp=True, max_message=20_000, **SHORT_LOG)
    flooded = await send(http, "tools/call", {"name": "flood", "arguments": {"times": 30}})
    assert flooded["structuredContent"] == {"result": None}
    followed = await send(http, "tools/call", {"name": "buy_task", "arguments": LONG})
    assert followed["structuredContent"] == {"result": {"total": 30}}


async def test_a_task_of_the_extension_holds_the_result(web):
    http = await web(shop(), mcp=True)
    for params, _, value in CASES:
        created = await send(http, "tools/call", {"name": "buy_task", "arguments": params}, offers=TASKS)

        async def result(task=created["taskId"]):
            return (await send(http, "tasks/get", {"taskId": task}, offers=TASKS)).get("result")

        assert (await until(result))["structuredContent"] == {"result": value}
