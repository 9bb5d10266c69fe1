"""The caller's own CPU time per call, beside other clients."""

from __future__ import annotations

import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable

import fastmcp
import httpx2
import psutil
from a2a.client import ClientConfig, ClientFactory
from a2a.helpers import new_data_part
from a2a.types import AgentCard, AgentInterface, Message, Role, SendMessageRequest

from agentserve import Client
from agentserve.client.net.guard import LOOPBACK
from benchmarks.drivers import PAIR
from benchmarks.harness import Bench, Lane, Process, Row, expect, free_port
from benchmarks.suites.a2a import PATH, SDK

IN_FLIGHT = 16


class _ThisProcess(Process):
    def cpu_seconds(self) -> float:
        return time.process_time()


def _lane(call: Callable[[], Awaitable[object]]) -> Lane:
    async def drive() -> int:
        expect(await call(), 3)
        return 1

    return Lane(_ThisProcess(psutil.Process(), 0), [drive] * IN_FLIGHT)


async def measure(bench: Bench) -> AsyncIterator[Row]:
    server, port = await bench.ours("--no-tls", "--mqtt", "off"), free_port()
    await bench.start("-m", "benchmarks.apps.on_fastmcp", port, port=port)
    a2a_url = f"http://127.0.0.1:{(await bench.uvicorn(SDK)).port}{PATH}"
    enter = bench.stack.enter_async_context
    ours = await enter(Client(allow_networks=LOOPBACK))
    mcp = await enter(fastmcp.Client(f"http://127.0.0.1:{port}/mcp"))
    bare = await enter(httpx2.AsyncClient(base_url=f"http://127.0.0.1:{server.port}", trust_env=False))

    interface = AgentInterface(url=a2a_url, protocol_binding="JSONRPC", protocol_version="1.0")
    factory = ClientFactory(ClientConfig(streaming=False))
    a2a = await enter(factory.create(AgentCard(supported_interfaces=[interface])))

    async def by_a2a() -> object:
        parts, named = [new_data_part(PAIR)], {"skill": "add"}
        message = Message(message_id=uuid.uuid4().hex, role=Role.ROLE_USER, parts=parts, metadata=named)
        (reply,) = [reply async for reply in a2a.send_message(SendMessageRequest(message=message))]
        return reply.message.parts[0].data.number_value

    async def by_mcp() -> object:
        return (await mcp.call_tool("add", PAIR)).data

    async def by_httpx() -> object:
        return (await bare.post("/bench/add", json=PAIR)).json()

    def over(binding: str) -> Lane:
        return _lane(lambda: ours.call(f"agent+{binding}://127.0.0.1:{server.port}/bench/add", PAIR))

    lanes = [over("http"), over("ws"), _lane(by_mcp), _lane(by_a2a), _lane(by_httpx)]
    http, websocket, fastmcps, a2as, floor = await bench.compare(*lanes)
    yield Row.of_cpu("`Client` over HTTP", http, "fastmcp's client", fastmcps, 1.0)
    yield Row.of_cpu("`Client` over HTTP", http, "a2a-sdk's client", a2as, 1.0)
    yield Row.of_cpu("`Client` over HTTP", http, "a bare httpx2 POST", floor)
    yield Row.of_cpu("`Client` over WebSocket", websocket, "fastmcp's client", fastmcps, 1.0)
