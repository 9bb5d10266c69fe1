"""The Unix socket, WebSocket, gRPC and MQTT."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator

from benchmarks import drivers
from benchmarks.drivers import PAIR
from benchmarks.harness import Bench, Row, free_port
from benchmarks.suites.http import FASTAPI

ECHOES = "benchmarks.apps.echoes"


async def measure(bench: Bench) -> AsyncIterator[Row]:
    ours, fastapi = await bench.ours("--no-tls", "--mqtt", "local"), await bench.uvicorn(FASTAPI)
    peer, unix, websocket, session = await bench.compare(
        await drivers.http(bench, fastapi, "/bench/add", PAIR, b"3"),
        await drivers.unix(bench, ours),
        await drivers.websocket(bench, ours),
        await drivers.grpc_session(bench, ours),
    )
    yield Row.of_cpu("Unix socket, 64 in flight", unix, "FastAPI's HTTP call", peer, 0.12)
    yield Row.of_cpu("WebSocket, 64 in flight", websocket, "FastAPI's HTTP call", peer, 0.12)
    yield Row.of_cpu("gRPC `Session`, batches of 64", session, "FastAPI's HTTP call", peer, 0.2)

    port = free_port()
    echo = await bench.start("-m", ECHOES, "grpc", port, port=port)
    own, peer = await bench.compare(
        await drivers.grpc_unary(bench, ours, ours.ports["grpc"], "3"),
        await drivers.grpc_unary(bench, echo, port, json.dumps(PAIR)),
    )
    yield Row.of_cpu("gRPC unary", own, "a grpc.aio echo", peer, 1.25)

    port, broker = free_port(), ours.ports["mqtt"]
    echo = await bench.start("-m", ECHOES, "mqtt", port, broker, port=port)
    own, peer = await bench.compare(
        await drivers.mqtt(bench, ours, broker, "bench", "data", 3),
        await drivers.mqtt(bench, echo, broker, "echo", "params", PAIR),
    )
    yield Row.of_cpu("MQTT, QoS 1", own, "an aiomqtt echo", peer, 1.25)
