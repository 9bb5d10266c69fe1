"""The CPU that a client spends on a call. Each runs in this process, against its own kind of server."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator

import psutil

from agentserve import Client
from benchmarks.drivers import PAIR
from benchmarks.harness import Bench, Driver, Lane, Process, Row, expect, free_port
from benchmarks.suites.a2a import PATH, SDK

CALLERS = 4


class _ThisProcess(Process):
    def family(self) -> list[psutil.Process]:
        """Without the servers, which are its children."""
        return [self.process]


async def measure(bench: Bench) -> AsyncIterator[Row]:
    here = _ThisProcess(psutil.Process(), 0)
    drivers = [await start(bench) for start in (_ours, _a2a_sdk, _fastmcp)]
    own, a2a, mcp = await bench.compare(*(Lane(here, [driver] * CALLERS) for driver in drivers))
    yield Row.of_cpu("Client, HTTP `add(a, b)`", own, "a2a-sdk's client", a2a, 1.0)
    yield Row.of_cpu("Client, HTTP `add(a, b)`", own, "fastmcp's client", mcp, 1.0)


async def _ours(bench: Bench) -> Driver:
    server = await bench.ours("--no-tls")
    client = await bench.stack.enter_async_context(Client(allow_networks=["127.0.0.1/32"]))
    uri = f"agent+http://127.0.0.1:{server.port}/bench/add"

    async def call() -> int:
        expect(await client.call(uri, PAIR), 3)
        return 1

    return call


async def _a2a_sdk(bench: Bench) -> Driver:
    from a2a.client import ClientConfig, ClientFactory
    from a2a.helpers import new_data_part
    from a2a.types import AgentCard, AgentInterface, Message, Role, SendMessageRequest

    url = f"http://127.0.0.1:{(await bench.uvicorn(SDK)).port}{PATH}"
    card = AgentCard(
        supported_interfaces=[AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")]
    )
    client = await bench.stack.enter_async_context(ClientFactory(ClientConfig(streaming=False)).create(card))

    async def call() -> int:
        message = Message(
            message_id=os.urandom(16).hex(),
            role=Role.ROLE_USER,
            parts=[new_data_part(PAIR)],
            metadata={"skill": "add"},
        )
        [reply] = [one async for one in client.send_message(SendMessageRequest(message=message))]
        expect(reply.message.parts[0].data.number_value, 3)
        return 1

    return call


async def _fastmcp(bench: Bench) -> Driver:
    import fastmcp

    port = free_port()
    await bench.start("-m", "benchmarks.apps.on_fastmcp", port, port=port)
    client = await bench.stack.enter_async_context(fastmcp.Client(f"http://127.0.0.1:{port}/mcp"))

    async def call() -> int:
        expect((await client.call_tool("add", PAIR)).data, 3)
        return 1

    return call
