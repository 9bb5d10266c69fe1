"""Two replicas on one store, behind a balancer that sends each request to the other one."""

import asyncio
import contextlib
import itertools
import json

import httpx2
import pytest
from mcp.client.streamable_http import streamable_http_client

from agentserve import Agent, Context
from agentserve.bridges.mcp import channel
from agentserve.storage import resource_changes
from agentserve.storage.contract import StoreError
from tests.bridges.mcp import content_app
from tests.bridges.mcp.app import make_agent
from tests.bridges.mcp.test_content import QUICK, Updates, read, removed_in_new, subscribed
from tests.bridges.mcp.test_official_client import User, value
from tests.bridges.mcp.test_waiting import answering
from tests.support.mcp_clients import NEW, OLD, begin_session, connected, official, request, send
from tests.support.waiting import until
from tests.support.wires.http import http_client


class Alternating(httpx2.AsyncHTTPTransport):
    def __init__(self, servers):
        super().__init__()
        self._ports = itertools.cycle(httpx2.URL(server.addresses.http).port for server in servers)

    async def handle_async_request(self, request):
        request.url = request.url.copy_with(port=next(self._ports))
        return await super().handle_async_request(request)


@contextlib.asynccontextmanager
async def balanced(servers, revision, path, **options):
    async with httpx2.AsyncClient(transport=Alternating(servers), timeout=None) as http:
        transport = streamable_http_client(servers[0].addresses.http + path, http_client=http)
        async with connected(transport, revision, **options) as client:
            yield client


@pytest.fixture
def replicas(serve, tmp_path):
    async def start(agents, store=f"sqlite:///{tmp_path}/shared.db"):
        options = {"store": store, "files": str(tmp_path / "files"), **QUICK}
        return [await serve(agents, state_dir=tmp_path / name, **options) for name in "ab"]

    return start


async def test_the_official_client_needs_no_affinity(replicas, store_url):
    desk, user, updates = make_agent(), User(), Updates()
    servers = await replicas([desk, content_app.make_agent()], store_url)
    for revision in (OLD, NEW):
        desk.counts.clear()
        async with balanced(servers, revision, "/mcp/desk", elicitation_callback=user) as client:
            for name in ("review", "review", "review_task"):
                user.answers = ["formal", 3]
                assert await value(client, name) == "formal 3"
                if name == "review":
                    assert desk.counts.pop("reviews") == 1
            hanging = asyncio.create_task(client.call_tool("hang"))
            await until(lambda: desk.counts["hanging"])
            hanging.cancel()
            await until(lambda: desk.counts["cleaned"])

        options = {"elicitation_callback": user, "message_handler": updates}
        async with balanced(servers, revision, "/mcp/library", **options) as client:
            user.answers = ["cats", "Ada"]
            assert (await client.get_prompt("essay")).messages[1].content.text == "Write on cats."
            assert await read(client, "safe://7") == [("text/plain", "7 opened by Ada")]
            names = {"docs://one": "one", "docs://two": "two", "docs://a%20b": "a b"}
            async with subscribed(client, *names):
                for uri, name in names.items():
                    await client.call_tool("write", {"name": name, "text": "New."})
                    while await updates.get() != uri:  # a notice may come twice
                        pass


async def test_a_sessions_level_cancels_and_end_hold_in_every_replica(replicas, stack, store_url):
    agent = make_agent()
    one, other = [
        await stack.enter_async_context(http_client(each)) for each in await replicas(agent, store_url)
    ]
    session = await begin_session(one)

    def call(name):
        return other.post("/mcp", json=request("tools/call", {"name": name}), headers=session)

    assert "notifications/message" in (await call("files")).text
    await one.post("/mcp", json=request("logging/setLevel", {"level": "error"}), headers=session)
    assert "notifications/message" not in (await call("files")).text

    # A cancel that came too late does not stop a later request with that id.
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
    await one.post("/mcp", json=cancel, headers=session)
    words = asyncio.create_task(call("words"))
    await one.post("/mcp", json=request("logging/setLevel", {"level": "error"}), headers=session)
    await send(other, "tools/call", {"name": "go_on"})
    assert (await words).json()["result"]["structuredContent"] == {"result": ["one ", "two"]}

    hanging = asyncio.create_task(call("hang"))
    await until(lambda: agent.counts["hanging"])
    assert (await one.delete("/mcp", headers=session)).status_code == 204
    assert (await other.post("/mcp", json=request("ping", request_id=2), headers=session)).status_code == 404
    assert (await hanging).json()["result"]["isError"]


async def test_a_long_stream_crosses_whole_and_in_order_and_leaves_nothing_stored(replicas):
    async def count(ctx: Context) -> str:
        for done in range(await ctx.ask("How far?", int)):
            await ctx.progress(done, message=f"{done} " + "x" * 20_000)
        return "done"

    servers, user, seen = await replicas(Agent("a", skills=[count])), User(), []

    async def note(done, total, message):
        seen.append(int(message.split()[0]))

    user.answers = [500]
    async with balanced(servers, NEW, "/mcp", elicitation_callback=user) as client:
        assert (await client.call_tool("count", progress_callback=note)).content[0].text == "done"
    assert seen == list(range(500))
    assert max([len(one.body) async for one in servers[0].runtime.store.scan(channel.KIND)], default=0) <= 4


async def test_a_draining_replica_finishes_its_call_and_a_stopped_one_is_given_up(
    replicas, stack, monkeypatch
):
    agent = make_agent()
    servers = await replicas(agent)
    one, other = [await stack.enter_async_context(http_client(each)) for each in servers]
    first, second = [answering(await send(one, "tools/call", {"name": "review"}), "rude") for _ in range(2)]
    drain = asyncio.create_task(servers[0].runtime.dispatcher.drain(3600))
    last = answering(await send(other, "tools/call", first), 4)
    assert (await send(other, "tools/call", last))["structuredContent"] == {"result": "rude 4"}
    drain.cancel()
    await servers[0].__aexit__(None, None, None)
    monkeypatch.setattr(channel, "_CONNECT_POLLS", 1)
    assert "not run again" in (await send(other, "tools/call", second))["message"]
    assert agent.counts["reviews"] == 2


async def test_calls_go_on_while_the_store_is_away_and_an_answer_can_be_sent_again(
    replicas, stack, monkeypatch
):
    servers = await replicas(make_agent())
    one, other = [await stack.enter_async_context(http_client(each)) for each in servers]
    retry, session = (
        answering(await send(one, "tools/call", {"name": "review"}), "rude"),
        await begin_session(one),
    )

    async def fail(*arguments):
        raise StoreError("away")

    with monkeypatch.context() as patch:
        for method in ("get", "write"):
            patch.setattr(servers[1].runtime.store, method, fail)
        add = request("tools/call", {"name": "add", "arguments": {"a": 1, "b": 2}})
        assert (await other.post("/mcp", json=add, headers=session)).json()["result"]["content"][0][
            "text"
        ] == "3"
        assert (await other.delete("/mcp", headers=session)).status_code == 503
        assert (await send(other, "tools/call", retry))["data"]["status"] == 503
    assert "How many?" in json.dumps(await send(other, "tools/call", retry))


async def test_a_change_whose_word_was_lost_is_found_and_none_follows_an_unsubscribe(replicas):
    servers, updates = await replicas(content_app.make_agent()), Updates()
    store = servers[0].runtime.store
    async with (
        official(servers[0], OLD, message_handler=updates) as client,
        official(servers[1], NEW) as writer,
    ):
        for name in ("one", "two", "three"):
            await removed_in_new(client.subscribe_resource, f"docs://{name}")
        await removed_in_new(client.unsubscribe_resource, "docs://two")
        await client.call_tool("write", {"name": "three", "text": ""})
        assert await updates.get() == "docs://three"
        tell = store.watchers.pop(resource_changes.KIND)
        for name in ("two", "one"):
            await writer.call_tool("write", {"name": name, "text": ""})
        tell(None)
        assert await updates.get() == "docs://one" and updates.empty()


async def test_a_replica_that_goes_silent_in_a_call_is_reported_as_lost(replicas, stack, monkeypatch):
    working = asyncio.Event()

    async def review(ctx: Context) -> None:
        await ctx.ask("How far?", int)
        working.set()
        await asyncio.Event().wait()

    async def lose(*writes):
        return True

    monkeypatch.setattr(channel, "_POLL_SECONDS", 0.2)
    servers = await replicas(Agent("a", skills=[review]))
    one, other = [await stack.enter_async_context(http_client(each)) for each in servers]
    retry = answering(await send(one, "tools/call", {"name": "review"}), 7)
    resumed = asyncio.create_task(send(other, "tools/call", retry))
    await working.wait()
    monkeypatch.setattr(servers[0].runtime.store, "write", lose)
    assert (await resumed)["_meta"]["agentserve/problem"]["code"] == "interrupted"
