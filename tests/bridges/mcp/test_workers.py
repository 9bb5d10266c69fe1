"""An answer or a cancel that comes to another worker than its call did."""

import asyncio
import json
import socket
import tempfile

import pytest

from agentserve import Agent, Context, Server
from agentserve.server.shared import Shared
from tests.bridges.mcp.app import make_agent
from tests.bridges.mcp.test_access import as_, by_name
from tests.bridges.mcp.test_official_client import User, value
from tests.bridges.mcp.test_waiting import answering
from tests.support.mcp_clients import NEW, OLD, accept, begin_session, official, request, send
from tests.support.waiting import until
from tests.support.wires.http import http_client


@pytest.fixture
def workers(stack, tmp_path):
    """Two of three workers, each on a port of its own so that a test can choose. The third is down."""
    folder = stack.enter_context(tempfile.TemporaryDirectory())

    async def start(agent, **options):
        clients = []
        for index in (1, 2):
            settings = {"no_grpc": True, "no_unix": True, "no_tls": True, "mqtt": "off", "grace": 0}
            server = Server(agent, mcp=True, workers=3, state_dir=tmp_path, **settings, **options)
            server.shared = Shared(index, folder, socket.create_server(("127.0.0.1", 0)).detach(), None, 0)
            await stack.enter_async_context(server)
            clients.append(await stack.enter_async_context(http_client(server)))
        return clients

    return start


async def test_a_session_is_answered_cancelled_and_ended_through_any_worker(workers):
    agent = make_agent()
    one, other = await workers(agent)
    session, answers = await begin_session(other), ["formal", 3]
    call = request("tools/call", {"name": "review"})
    async with one.stream("POST", "/mcp", json=call, headers=session) as response:
        async for line in response.aiter_lines():
            if line.startswith("data: ") and "method" in (message := json.loads(line[6:])):
                answer = {"jsonrpc": "2.0", "id": message["id"], "result": accept(answers.pop(0))}
                await other.post("/mcp", json=answer, headers=session)
    assert message["result"]["structuredContent"] == {"result": "formal 3"}

    call = request("tools/call", {"name": "hang"})
    hanging = asyncio.create_task(one.post("/mcp", json=call, headers=session))
    await until(lambda: agent.counts["hanging"])
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
    await other.post("/mcp", json=cancel, headers=session)
    assert (await hanging).json()["result"]["isError"] and agent.counts["cleaned"]
    await other.delete("/mcp", headers=session)
    assert (await one.post("/mcp", json=request("ping"), headers=session)).status_code == 404


async def test_a_waiting_call_goes_on_through_any_worker_for_its_caller_alone(workers):
    agent = make_agent()
    one, other = await workers(agent, auth=by_name)
    ann = as_("ann")
    retry = answering(await send(one, "tools/call", {"name": "review"}, headers=ann), "rude")
    assert (await send(other, "tools/call", retry, headers=as_("bob")))["code"] == -32602
    assert (await send(other, "tools/call", retry | {"name": "add"}, headers=ann))["code"] == -32602
    last = answering(await send(other, "tools/call", retry, headers=ann), 4)
    assert (await send(other, "tools/call", last, headers=ann))["structuredContent"] == {"result": "rude 4"}
    assert "not run again" in (await send(other, "tools/call", last, headers=ann))["message"]
    assert agent.counts["reviews"] == 1


async def test_progress_and_a_closed_response_cross_workers(workers):
    ended = asyncio.Event()

    async def review(ctx: Context) -> None:
        await ctx.progress(await ctx.ask("How far?", int))
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    one, other = await workers(Agent("a", skills=[review]))
    meta = {
        "io.modelcontextprotocol/protocolVersion": NEW,
        "io.modelcontextprotocol/clientCapabilities": {"elicitation": {}},
        "progressToken": "p",
    }
    call = request("tools/call", answering(await send(one, "tools/call", {"name": "review"}), 7, _meta=meta))
    headers = {"mcp-protocol-version": NEW, "mcp-method": "tools/call", "mcp-name": "review"}
    async with other.stream("POST", "/mcp", json=call, headers=headers) as response:
        assert '"progressToken":"p","progress":7' in await anext(response.aiter_text())
    await until(ended.is_set)


@pytest.mark.slow
async def test_the_official_client_is_asked_by_real_workers(run):
    server = run("tests.bridges.mcp.app:make_agent", "--mcp", "--workers", "2", "--no-grpc").ready()
    for revision in (OLD, NEW):
        user = User()
        headers = {"connection": "close"}  # so that each request may meet either worker
        async with official(server, revision, headers=headers, elicitation_callback=user) as client:
            for name in ["review", "review_task"] * 8:
                user.answers = ["formal", 3]
                assert await value(client, name) == "formal 3"
