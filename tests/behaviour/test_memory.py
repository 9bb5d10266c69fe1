"""The budget for bodies, `max_memory`."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

import pytest

from agentserve import Agent, Context, Principal
from agentserve.core import memory
from agentserve.transports.http import requests
from tests.support.a2a_calls import data, message
from tests.support.mcp_clients import request
from tests.support.uploads import begin
from tests.support.waiting import until
from tests.support.wires.http import http_client

TEXT = "x" * 1_500_000
NDJSON = {"content-type": "application/x-ndjson"}


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """However busy the machine is, no body is too slow or waits too long unless its test says so."""
    monkeypatch.setattr(memory, "PACE", 0)
    monkeypatch.setattr(memory, "WAIT_SECONDS", 600)


@pytest.fixture
def agent():
    async def by_name(meta):
        return Principal(meta.get("x-name", "ann"))

    agent = Agent("sample", auth=by_name)
    agent.begun, agent.gate, agent.thread_gate = [], asyncio.Event(), threading.Event()

    @agent.skill
    async def size(text: str, name: str = "") -> int:
        agent.begun += [name] if name else []
        return len(text)

    @agent.skill
    async def hold(text: str) -> int:
        agent.begun.append("hold")
        await agent.gate.wait()
        return len(text)

    @agent.skill
    def hold_thread(text: str) -> None:
        agent.begun.append("hold")
        agent.thread_gate.wait(60)

    @agent.skill
    async def sizes(texts: AsyncIterator[str]) -> list[int]:
        return [len(text) async for text in texts]

    @agent.skill
    async def relay(ctx: Context, text: str, uri: str) -> int:
        return await ctx.call(uri, {"text": text})

    yield agent
    agent.thread_gate.set()


class Tight:
    """A server with room for one large body."""

    def __init__(self, server, agent, stack):
        self.server, self.agent, self.stack = server, agent, stack
        self.budget = server.runtime.dispatcher.resources.memory

    def begin(self, path="/sample/size", body=None, headers=None, **framing):
        address, body = self.server.addresses.http, body or {"text": TEXT}
        return begin(self.stack, address, path, body, headers, ca=self.server.ca, **framing)

    async def fill(self, skill="hold"):
        holder = (await self.begin(f"/sample/{skill}")).send()
        await until(lambda: self.agent.begun == ["hold"])
        return holder

    async def queue(self, *arguments, **framing):
        before = self.budget.waiting
        upload = (await self.begin(*arguments, **framing)).send()
        await until(lambda: self.budget.waiting > before)
        return upload

    async def emptied(self):
        await until(lambda: self.budget.used == self.budget.waiting == 0)


@pytest.fixture
def tight(serve, agent, stack):
    async def start(**options):
        return Tight(await serve(agent, **{"max_memory": 1000, "no_tls": True} | options), agent, stack)

    return start


def is_refusal(problem):
    return (problem["status"], problem["started"], "max_memory" in problem["detail"]) == (503, False, True)


@pytest.mark.large_messages
async def test_a_large_call_waits_for_room_and_small_ones_pass(wire_to, connect, agent):
    wire = await wire_to(agent, max_memory=1000)
    other, budget = await connect(wire.server), wire.server.runtime.dispatcher.resources.memory
    holder = await wire.open("hold", {"text": TEXT})
    await until(lambda: agent.begun)
    waiter = asyncio.create_task(other.result("size", {"text": TEXT, "name": "large"}))
    await until(lambda: budget.waiting)
    assert await wire.result("size", {"text": "x" * 60_000, "name": "small"}) == 60_000
    agent.gate.set()
    assert (await holder.last())["data"] == await waiter == len(TEXT)
    assert agent.begun == ["hold", "small", "large"]
    await until(lambda: budget.used == 0)


@pytest.mark.large_messages
@pytest.mark.raw_frames
async def test_a_call_that_has_waited_too_long_is_refused_alone(wire_to, agent, monkeypatch):
    monkeypatch.setattr(memory, "WAIT_SECONDS", 0.1)
    wire = await wire_to(agent, max_memory=1000)
    holder = await wire.open("hold", {"text": TEXT})
    await until(lambda: agent.begun)
    assert is_refusal(await wire.problem("size", {"text": TEXT}))
    agent.gate.set()
    assert (await holder.last())["data"] == len(TEXT)
    await until(lambda: wire.server.runtime.dispatcher.resources.memory.used == 0)


@pytest.mark.large_messages
@pytest.mark.only_on("http", "websocket", "unix")
async def test_a_message_that_waits_is_left_unread(wire_to, connect, agent):
    wire = await wire_to(agent, max_memory=1000)
    other, budget = await connect(wire.server), wire.server.runtime.dispatcher.resources.memory
    await wire.open("hold", {"text": TEXT})
    await until(lambda: agent.begun)
    before, waiter = budget.used, asyncio.create_task(other.result("size", {"text": TEXT * 8}))
    await until(lambda: budget.waiting)
    assert await wire.result("size", {"text": ""}) == 0
    assert budget.used - before < len(TEXT) * 4
    await wire.disconnect()
    assert await waiter == len(TEXT) * 8


async def test_every_http_route_is_counted(tight, monkeypatch):
    monkeypatch.setattr(memory, "WAIT_SECONDS", 0.05)
    server = await tight(mcp=True, a2a=True)
    await server.fill()
    for path, body in {
        "/sample/size": None,
        "/sample/agent.json/size": None,
        "/agents/sample/invoke?operation=size": None,
        "/agents/search": {"query": TEXT},
        "/-/ops/task.list": {"skill": TEXT},
        "/mcp": request("tools/call", {"name": "size", "arguments": {"text": TEXT}}),
        "/a2a/sample/message:send": {"message": message("size", data(text=TEXT))},
    }.items():
        for chunked in (False, True):
            upload = (await server.begin(path, body, chunked=chunked)).send()
            assert (path, await upload.reply(), upload.headers["retry-after"]) == (path, 503, "1")
            assert "max_memory" in json.dumps(upload.body)


@pytest.mark.parametrize("no_tls", [True, False])
async def test_half_read_bodies_do_not_wait_for_each_other(tight, no_tls):
    server = await tight(no_tls=no_tls)
    uploads = [(await server.begin(chunked=number % 2)).send(1_200_000) for number in range(6)]
    await until(lambda: server.budget.waiting == 5)
    for upload in uploads:
        upload.send()
    assert [await upload.reply() for upload in uploads] == [200] * 6
    await server.emptied()


@pytest.mark.parametrize("no_tls", [True, False])
async def test_a_caller_that_reads_only_after_sending_gets_its_503(tight, no_tls, monkeypatch):
    monkeypatch.setattr(memory, "WAIT_SECONDS", 0.05)
    server = await tight(no_tls=no_tls)
    await server.fill()
    async with http_client(server.server) as http:
        response = await http.post("/sample/size", json={"text": TEXT * 10})
    assert is_refusal(response.json())


async def test_callers_take_turns_and_each_goes_in_order(tight, agent):
    server = await tight()
    await server.fill()
    uploads = [
        await server.queue("/sample/size", {"text": TEXT[:900_000], "name": name}, {"x-name": name[:3]})
        for name in ("ann1", "ann2", "ann3", "bob1")
    ]
    agent.gate.set()
    assert [await upload.reply() for upload in uploads] == [200] * 4
    assert agent.begun == ["hold", "ann1", "bob1", "ann2", "ann3"]


async def test_a_full_queue_refuses_the_caller_with_the_most_in_it(tight, agent, monkeypatch):
    server = await tight()
    await server.fill()
    before = server.budget.used
    first, second = await server.queue(), await server.queue()
    monkeypatch.setattr(memory, "_LEAST_FOR_WAITING", server.budget.used - before)
    (await server.begin(headers={"x-name": "bob"})).send(memory.SMALL + 1)
    assert await second.reply() == 503 and is_refusal(second.body)
    agent.gate.set()
    assert await first.reply() == 200


async def test_waiting_is_not_taken_for_a_slow_body(tight, agent, monkeypatch):
    server = await tight()
    await server.fill()
    with monkeypatch.context() as patch:
        patch.setattr(requests, "READ_SECONDS", 2)
        waiter = await server.queue()
        assert await (await server.begin()).send(1).reply() == 408  # so the waiter's time has passed too
    agent.gate.set()
    assert await waiter.reply() == 200


async def test_a_declared_length_takes_no_room(tight):
    server = await tight()
    for _ in range(5):
        (await server.begin()).send(10_000)
    assert await (await server.begin()).send().reply() == 200
    await server.emptied()


async def test_a_body_that_trickles_gives_way(tight, monkeypatch):
    server = await tight()
    slow = (await server.begin()).send(100_000)
    await until(lambda: server.budget.used)
    monkeypatch.setattr(memory, "PACE", 1 / 16)
    other = await server.queue()
    assert await slow.reply() == 503 and is_refusal(slow.body)
    assert await other.reply() == 200


async def test_a_line_that_trickles_gives_way(tight, stack, monkeypatch):
    server = await tight()
    reader, writer = await asyncio.open_unix_connection(server.server.addresses.unix)
    stack.callback(lambda: writer.transport.abort())
    writer.write(b" " * 300_000)
    await until(lambda: server.budget.used)
    monkeypatch.setattr(memory, "PACE", 1 / 16)
    monkeypatch.setattr(memory, "_SHARED_GRACE_SECONDS", 1)
    other = await server.queue(body={"text": TEXT[:900_000]})
    await until(lambda: not server.budget.waiting)
    monkeypatch.setattr(memory, "PACE", 0)
    assert await other.reply() == 200
    assert await reader.read() == b""


async def test_room_is_given_back_however_a_body_ends(tight, monkeypatch):
    server = await tight(max_message=2_000_000)
    gone = (await server.begin()).send(100_000)
    await until(lambda: server.budget.used)
    gone_waiting = await server.queue()
    for upload in (gone_waiting, gone):
        upload.writer.transport.abort()
    await server.emptied()
    assert await (await server.begin(body={"text": TEXT * 2}, chunked=True)).send().reply() == 413
    assert await (await server.begin(body=b"{" + TEXT.encode())).send().reply() == 400
    monkeypatch.setattr(requests, "READ_SECONDS", 0.2)
    assert await (await server.begin()).send(100_000).reply() == 408
    await server.emptied()


async def test_a_drain_refuses_those_that_wait(tight):
    server = await tight()
    await server.fill()
    waiter = await server.queue()
    await server.server.runtime.dispatcher.drain(0)
    assert (await waiter.reply(), waiter.body["started"]) == (503, False)
    await server.emptied()


async def test_a_thread_keeps_its_room_after_its_caller_has_gone(tight, agent):
    server = await tight()
    (await server.fill("hold_thread")).writer.transport.abort()
    await until(lambda: not server.server.runtime.dispatcher.skills_running())
    waiter = await server.queue()
    agent.thread_gate.set()
    assert await waiter.reply() == 200


async def test_the_lines_of_a_stream_are_counted_one_at_a_time(tight, agent, monkeypatch):
    server = await tight()
    lines = (json.dumps(TEXT).encode() + b"\n") * 3
    await server.fill()
    with monkeypatch.context() as patch:
        patch.setattr(memory, "WAIT_SECONDS", 0.05)
        refused = (await server.begin("/sample/sizes", lines, NDJSON)).send()
        assert await refused.reply() == 503 and "started" not in refused.body
    waiter = await server.queue("/sample/sizes", lines, NDJSON)
    agent.gate.set()
    assert (await waiter.reply(), waiter.body) == (200, [len(TEXT)] * 3)
    await server.emptied()


async def test_a_skill_can_pass_its_large_input_to_its_own_server(tight, stack):
    server = await tight(allow_networks="127.0.0.0/8")

    async def pipe(reader, writer):
        while piece := await reader.read(65536):
            writer.write(piece)
        writer.close()

    async def balancer(reader, writer):
        back = await asyncio.open_connection("127.0.0.1", urlsplit(server.server.addresses.http).port)
        await asyncio.gather(pipe(reader, back[1]), pipe(back[0], writer), return_exceptions=True)

    front = await asyncio.start_server(balancer, "127.0.0.1", 0)
    stack.callback(front.close)
    for uri in ("sample/size", f"agent+http://127.0.0.1:{front.sockets[0].getsockname()[1]}/sample/size"):
        uploads = [(await server.begin("/sample/relay", {"text": TEXT, "uri": uri})).send() for _ in range(3)]
        assert [(await upload.reply(), upload.body) for upload in uploads] == [(200, len(TEXT))] * 3
    await server.emptied()


async def test_a_task_that_has_ended_holds_no_input(tight, store_url):
    server, attempts = await tight(store=store_url), []
    server.server.runtime.dispatcher.observers.append(lambda call, _: call.task_id and attempts.append(call))
    assert await (await server.begin(headers={"prefer": "respond-async"})).send().reply() == 202
    await until(lambda: attempts)
    assert attempts[0].params == {}
    await server.emptied()


def test_many_small_values_cost_more_than_text():
    text = json.dumps('[{"a":1},' * 10_000).encode()
    assert memory.cost_of(text) == 4 * len(text)
    assert memory.cost_of(values := json.dumps([{"a": 1}] * 10_000).encode()) > 16 * len(values)
