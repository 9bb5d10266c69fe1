"""Every refusal is counted and audited, once, wherever it is made."""

import asyncio
import json
from urllib.parse import urlsplit

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from agentserve import Agent, Principal
from tests.support.waiting import until
from tests.support.wires.grpc import channel_to
from tests.support.wires.http import http_client

ANN = {"x-api-key": "ann"}


async def by_name(meta):
    return Principal("ann") if meta.get("x-api-key") == "ann" else None


async def wait() -> None:
    await asyncio.Future()


AGENT = Agent("sample", skills=[wait], auth=by_name)


@pytest.fixture
def recorded(tmp_path):
    """Checks that the metrics and the audit log hold just these refusals, each a transport and a code."""

    def audited():
        lines = [
            line for path in (tmp_path / "state/audit").iterdir() for line in path.read_text().splitlines()
        ]
        return [
            (record["transport"], record["code"]) for record in map(json.loads, lines) if "code" in record
        ]

    async def check(server, *expected):
        async with http_client(server) as web:
            families = text_string_to_metric_families((await web.get("/metrics")).text)
        samples = [
            one for family in families for one in family.samples if one.name == "agentserve_calls_total"
        ]
        counted = [
            (one.labels["transport"], one.labels["code"]) for one in samples for _ in range(int(one.value))
        ]
        assert sorted(counted) == sorted(expected)
        await until(lambda: len(audited()) >= len(expected))
        assert audited() == list(expected)

    return check


@pytest.mark.raw_frames
async def test_a_refused_operation(wire_to, recorded):
    wire = await wire_to(AGENT, audit=True)
    await wire.problem(op="task.list", meta={"x-api-key": "wrong"})
    await wire.result(op="task.list", meta=ANN)
    await wire.problem(op="unheard-of")
    await recorded(wire.server, (wire.transport, "unauthenticated"), (wire.transport, "malformed"))


@pytest.mark.raw_frames
@pytest.mark.two_way
async def test_frames_that_start_nothing(wire_to, recorded):
    wire = await wire_to(AGENT, audit=True)
    await wire.send_text(b"{not json", None)
    assert (await wire.strays.next())["code"] == "malformed"
    call = await wire.open("wait", meta=ANN)
    await wire.send({"id": call.id, "skill": "wait", "meta": ANN})
    assert (await call.next())["event"] == "rejected"
    await recorded(wire.server, (wire.transport, "malformed"), (wire.transport, "conflict"))


async def test_http_requests_that_become_no_call(serve, stack, recorded):
    server = await serve(AGENT, audit=True, no_tls=True)
    web = await stack.enter_async_context(http_client(server))
    await web.post("/sample/wait", headers={"origin": "https://elsewhere.example"})
    await web.put("/tasks")
    await web.get("/-/nothing")
    address = urlsplit(server.addresses.http)
    keyless = b"GET /ws HTTP/1.1\r\nhost: localhost\r\nconnection: upgrade\r\nupgrade: websocket"
    for head in (b"not http", keyless):
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        writer.write(head + b"\r\n\r\n")
        assert b" 400 " in await reader.read()
        writer.close()
    await recorded(
        server,
        *(
            ("http", code)
            for code in ("forbidden", "method-not-allowed", "not-found", "malformed", "malformed")
        ),
    )


async def test_a_grpc_message_that_cannot_be_read(serve, recorded):
    server = await serve(AGENT, audit=True)
    async with channel_to(server) as channel:
        with pytest.raises(grpc.aio.AioRpcError):
            await channel.unary_unary("/agentserve.v1.AgentService/Invoke")(b"\xff")
    await recorded(server, ("grpc", "malformed"))


async def test_the_bridges(serve, stack, recorded):
    server = await serve(AGENT, audit=True, mcp=True, a2a=True)
    web = await stack.enter_async_context(http_client(server))

    async def post(path, method, params, headers):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return await web.post(path, json=request, headers=headers)

    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    await post("/mcp", "initialize", hello, {})
    await web.post("/mcp", content=b"{", headers=ANN)
    session = {"mcp-session-id": (await post("/mcp", "initialize", hello, ANN)).headers["mcp-session-id"]}
    await post("/mcp", "tools/call", {"name": "absent"}, ANN | session)
    await post("/mcp", "absent", {}, ANN | session)
    await post("/a2a/sample", "GetTask", {"id": "0"}, {})
    await post("/a2a/sample", "GetTask", {}, ANN)
    await recorded(
        server,
        *(("mcp", code) for code in ("unauthenticated", "invalid-input", "skill-not-found", "not-found")),
        *(("a2a", code) for code in ("unauthenticated", "invalid-input")),
    )
