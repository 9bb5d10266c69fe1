"""Load, from clients light enough to leave the server the bottleneck. Every reply is checked."""

from __future__ import annotations

import asyncio
import itertools
import json
import ssl
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import aiomqtt
import grpc
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from websockets.asyncio.client import connect

from agentserve.transports.grpc import agent_pb2, agent_pb2_grpc
from benchmarks.apps.echoes import NO_DELAY
from benchmarks.harness import Bench, Driver, Lane, Process, expect

CONNECTIONS = 16
IN_FLIGHT = 64
PAIR = {"a": 1, "b": 2}


class HttpConnection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, port: int) -> None:
        self.reader, self.writer, self._port = reader, writer, port

    @classmethod
    async def open(cls, bench: Bench, server: Process, tls: ssl.SSLContext | None = None) -> HttpConnection:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port, ssl=tls, limit=2**24)
        bench.stack.callback(writer.transport.abort)
        return cls(reader, writer, server.port)

    def request(self, path: str, body: Any, headers: Mapping[str, str] | None = None) -> bytes:
        content = json.dumps(body, separators=(",", ":")).encode()
        fields = {
            "host": f"127.0.0.1:{self._port}",
            "user-agent": "benchmark",
            "accept": "*/*",
            "content-type": "application/json",
            "content-length": len(content),
            **(headers or {}),
        }
        lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items()), "", ""]
        return "\r\n".join(lines).encode() + content

    async def exchange(self, request: bytes, on_part: Callable[[], None] | None = None) -> bytes:
        """The body of a 200."""
        self.writer.write(request)
        head = (await self.reader.readuntil(b"\r\n\r\n")).lower()
        expect(head[:12], b"http/1.1 200")
        if length := head.partition(b"content-length:")[2].partition(b"\r")[0]:
            return await self.reader.readexactly(int(length))
        parts = []
        while size := int(await self.reader.readline(), 16):
            parts.append((await self.reader.readexactly(size + 2))[:-2])
            if on_part is not None:
                on_part()
        await self.reader.readline()
        return b"".join(parts)


async def http(
    bench: Bench,
    server: Process,
    path: str,
    body: Any,
    reply: bytes | Callable[[bytes], int],
    headers: Mapping[str, str] | None = None,
    tls: ssl.SSLContext | None = None,
    connections: int = CONNECTIONS,
) -> Lane:
    """`reply` is the body to expect, or a function that checks it and says how many calls it counts for."""

    def driver(connection: HttpConnection) -> Driver:
        request = connection.request(path, body, headers)

        async def call() -> int:
            found = await connection.exchange(request)
            if callable(reply):
                return reply(found)
            expect(found, reply)
            return 1

        return call

    return Lane(server, [driver(await HttpConnection.open(bench, server, tls)) for _ in range(connections)])


def _lines(send: Callable[[bytes], Awaitable[Any]], receive: Callable[[], Awaitable[bytes]]) -> Driver:
    frames = (
        {"id": n, "agent": "bench", "skill": "add", "params": {"a": n, "b": 2}} for n in range(IN_FLIGHT)
    )
    batch = "".join(json.dumps(frame) + "\n" for frame in frames).encode()
    wanted = {b'{"id":%d,"event":"result","data":%d}' % (n, n + 2) for n in range(IN_FLIGHT)}

    async def call() -> int:
        await send(batch)
        found = b""
        while found.count(b"\n") < IN_FLIGHT:
            found += await receive()
        expect(set(found.splitlines()), wanted)
        return IN_FLIGHT

    return call


async def unix(bench: Bench, server: Process) -> Lane:
    reader, writer = await asyncio.open_unix_connection(server.unix)
    bench.stack.callback(writer.close)

    async def send(data: bytes) -> None:
        writer.write(data)

    return Lane(server, [_lines(send, lambda: reader.read(65536))])


async def websocket(bench: Bench, server: Process) -> Lane:
    socket = await bench.stack.enter_async_context(connect(f"ws://127.0.0.1:{server.port}/ws", proxy=None))
    return Lane(
        server, [_lines(lambda data: socket.send(data, text=True), lambda: socket.recv(decode=False))]
    )


async def _stub(bench: Bench, port: int) -> agent_pb2_grpc.AgentServiceStub:
    channel = grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
    return agent_pb2_grpc.AgentServiceStub(await bench.stack.enter_async_context(channel))


async def grpc_unary(bench: Bench, server: Process, port: int, reply: str) -> Lane:
    stub = await _stub(bench, port)
    request = agent_pb2.Call(agent="bench", skill="add", params_json=json.dumps(PAIR))

    async def call() -> int:
        expect((await stub.Invoke(request)).result_json, reply)
        return 1

    return Lane(server, [call] * IN_FLIGHT)


async def grpc_session(bench: Bench, server: Process) -> Lane:
    session = (await _stub(bench, server.ports["grpc"])).Session()
    bench.stack.callback(session.cancel)
    batch = agent_pb2.Requests()
    for n in range(IN_FLIGHT):
        batch.requests.add(
            id=str(n), call={"agent": "bench", "skill": "add", "params_json": f'{{"a":{n},"b":2}}'}
        )
    wanted = {str(n): str(n + 2) for n in range(IN_FLIGHT)}

    async def call() -> int:
        await session.write(batch)
        found: dict[str, str] = {}
        while len(found) < IN_FLIGHT:
            found |= {event.id: event.result_json for event in (await session.read()).events}
        expect(found, wanted)
        return IN_FLIGHT

    return Lane(server, [call])


async def mqtt(bench: Bench, server: Process, broker_port: int, agent: str, member: str, value: Any) -> Lane:
    """Expects `member` of each reply to be `value`."""
    client = aiomqtt.Client(
        "127.0.0.1", broker_port, protocol=aiomqtt.ProtocolVersion.V5, socket_options=NO_DELAY
    )
    client.pending_calls_threshold = 10 * IN_FLIGHT
    await bench.stack.enter_async_context(client)
    await client.subscribe(f"replies/{agent}", qos=1)
    payload, numbers = json.dumps({"skill": "add", "params": PAIR}), itertools.count()

    def publish(correlation: bytes) -> Awaitable[None]:
        properties = Properties(PacketTypes.PUBLISH)
        properties.ResponseTopic, properties.CorrelationData = f"replies/{agent}", correlation
        return client.publish(f"agents/{agent}/invoke", payload, qos=1, properties=properties)

    async def call() -> int:
        wanted = {b"%d" % next(numbers): value for _ in range(IN_FLIGHT)}
        await asyncio.gather(*map(publish, wanted))
        replies = [await anext(client.messages) for _ in wanted]
        found = {reply.properties.CorrelationData: json.loads(reply.payload).get(member) for reply in replies}
        expect(found, wanted)
        return IN_FLIGHT

    return Lane(server, [call])
