"""The clients and the command line, with a skill that has both chunks and a result."""

import asyncio
import threading
from urllib.parse import urlsplit

import pytest

from agentserve import Context, Problem, SyncClient
from agentserve.client.net.guard import LOOPBACK
from agentserve.testing import TestClient
from tests.support.emitting import BUYERS, CASES, LONG, SHORT_LOG, Receipt, shop
from tests.support.fixtures.client import address_of


async def listed(chunks):
    return [chunk async for chunk in chunks]


async def test_call_gives_the_result_and_stream_the_chunks(client_to):
    client, uri = await client_to(shop())
    for skill in BUYERS:
        for params, chunks, result in CASES:
            results = []
            assert await client.call(f"{uri}/{skill}", params, on_result=results.append) == result
            assert await listed(client.stream(f"{uri}/{skill}", params, on_result=results.append)) == chunks
            assert results == [result, result]
    assert await client.call(f"{uri}/buy", {"words": ["a"]}, returns=Receipt) == Receipt(total=1)


async def test_any_handle_tells_the_chunks_from_the_result(client_to):
    client, uri = await client_to(shop())
    for params, chunks, result in CASES:
        first = await client.submit(f"{uri}/buy", params)
        for handle in (first, client.task(uri, first.id), client.task(f"{uri}/count", first.id)):
            results = []
            assert await handle.result() == result
            assert await listed(handle.stream(on_result=results.append)) == chunks
            assert results == [result]
    generator = await client.submit(f"{uri}/count", {"to": 2})
    assert await client.task(f"{uri}/buy", generator.id).result() == [0, 1]


async def test_the_result_does_not_depend_on_keeping_the_chunks(serve, make_client):
    server = await serve(shop(), **SHORT_LOG)
    client, uri = await make_client(server, max_message=20_000), address_of(server, "shop")
    assert await client.call(f"{uri}/flood", {"times": 100}) is None
    assert await client.call(f"{uri}/buy_task", LONG) == {"total": 30}
    handle = client.task(uri, (await client.submit(f"{uri}/buy", LONG)).id)
    assert await handle.result() == {"total": 30}
    with pytest.raises(Problem, match="more chunks than its server keeps"):
        await listed(handle.stream())


async def test_without_a_descriptor_a_result_after_chunks_is_not_one_of_them(serve, make_client, shell):
    server = await serve(shop())
    client, uri = await make_client(server), f"agent+grpc://{urlsplit(server.addresses.grpc).netloc}/shop"
    assert (await client.resolve(f"{uri}/buy")).entry is None
    params, chunks, result = CASES[0]
    assert await client.call(f"{uri}/buy", params) == result
    assert await listed(client.stream(f"{uri}/buy", params)) == chunks
    task = await client.submit(f"{uri}/buy", params)
    assert await listed(client.task(uri, task.id).stream()) == chunks
    assert (await shell("call", f"{uri}/run", "--ca", server.ca)).lines == [1, "run 1"]
    assert (await shell("call", f"{uri}/count", "to:=2", "--ca", server.ca)).lines == [0, 1]
    assert (await shell("call", f"{uri}/buy", "words:=[]", "--ca", server.ca)).lines == [{"total": 0}]


async def test_another_servers_stream_still_ends_with_its_result(scripted, make_client):
    other = await scripted()
    other.skill["streaming"] = True
    frames = b'{"event":"chunk","data":1}\n{"event":"result","data":2}\n'
    other.replies.append((200, {"content-type": "application/x-ndjson"}, frames))
    assert await listed((await make_client()).stream(other.uri)) == [1, 2]


async def test_on_result_runs_on_a_sync_callers_thread(serve):
    server, seen = await serve(shop()), []

    def note(result):
        seen.append((result, threading.get_ident()))

    def use():
        with SyncClient(ca=server.ca, allow_networks=LOOPBACK) as client:
            return list(
                client.stream(f"{address_of(server, 'shop')}/run", on_result=note)
            ), threading.get_ident()

    chunks, thread = await asyncio.to_thread(use)
    assert (chunks, seen) == ([1], [("run 1", thread)])


async def test_in_the_same_process():
    agent = shop()

    @agent.skill
    async def relay(ctx: Context) -> list[object]:
        return [await ctx.call("run"), await listed(ctx.stream("run")), await ctx.call("flood", {"times": 1})]

    async with TestClient(agent) as client:
        assert await client.call("relay") == ["run 1", [2], None]
        task = await client.submit("flood", {"times": 1})
        assert await client.task("shop", task.id).result() is None


async def test_the_command_line(serve, shell):
    uri = address_of(await serve(shop()), "shop")
    for skill in ("buy", "buy_task"):
        assert (await shell("call", f"{uri}/{skill}", "words=a")).lines == ["a", {"total": 1}]
        assert (await shell("call", f"{uri}/{skill}", "words:=[]")).lines == [{"total": 0}]
        assert (await shell("call", f"{uri}/{skill}", "words=a", "paid=false")).lines == ["a", None]
    for paid, result in [("true", {"total": 1}), ("false", None)]:
        task = (await shell("call", f"{uri}/buy", "words=a", f"paid={paid}", "--detach")).value["id"]
        assert (await shell("tasks", "result", uri, task)).value == result
        events = (await shell("tasks", "watch", uri, task)).lines
        assert [(one["event"], one["data"]) for one in events[-2:]] == [("chunk", "a"), ("result", result)]
    described = (await shell("describe", uri)).out
    assert "-> stream of string, then Receipt | null" in described
    assert "count(to: integer) -> stream of integer\n" in described
