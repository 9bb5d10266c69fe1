"""HTTP calls and streams, beside FastAPI, Litestar, Robyn and bare ASGI."""

from __future__ import annotations

import json
import signal
import ssl
import statistics
import time
from collections.abc import AsyncIterator

from joserfc import jwt
from joserfc.jwk import ECKey, KeySet

from benchmarks import drivers
from benchmarks.apps.work import AUDIENCE, ISSUER, order
from benchmarks.drivers import PAIR, HttpConnection
from benchmarks.harness import Bench, Process, Row, expect, free_port

FASTAPI = "benchmarks.apps.on_fastapi:app"
CHUNKS = 2000


async def measure(bench: Bench) -> AsyncIterator[Row]:
    env, bearer = _credentials(bench)
    ours, fastapi = await bench.ours("--no-tls", env=env), await bench.uvicorn(FASTAPI, env=env)
    bare = await bench.uvicorn("benchmarks.apps.on_asgi:app", "--lifespan", "off")
    litestar = await bench.uvicorn("benchmarks.apps.on_litestar:app")
    port = free_port()
    robyn = await bench.within(".venv-robyn").start(
        "-m", "benchmarks.apps.on_robyn", port, "--log-level", "ERROR", port=port, stop=signal.SIGKILL
    )  # it outlives SIGTERM

    servers = (ours, fastapi, litestar, robyn, bare)
    own, *peers, floor = await bench.compare(
        *[await drivers.http(bench, server, "/bench/add", PAIR, b"3") for server in servers]
    )
    for name, peer, at_most in zip(("FastAPI", "Litestar", "Robyn"), peers, (0.3, 0.45, 0.55), strict=True):
        yield Row.of_cpu("HTTP `add(a, b)`", own, name, peer, at_most)
    yield Row.of_cpu("HTTP `add(a, b)`, against the floor", own, "bare ASGI", floor)

    model = order()
    for path, skill, body, reply, headers, at_most in [
        ("HTTP, a skill that awaits", "add_later", PAIR, b"3", None, 0.65),
        (
            "HTTP, a 10 kB model in and out",
            "forward",
            {"order": model.model_dump()},
            model.model_dump_json().encode(),
            None,
            0.6,
        ),
        ("HTTP, with a cached JWT", "add_guarded", PAIR, b"3", bearer, 0.65),
    ]:
        lanes = [
            await drivers.http(bench, server, f"/bench/{skill}", body, reply, headers)
            for server in (ours, fastapi)
        ]
        own, peer = await bench.compare(*lanes)
        yield Row.of_cpu(path, own, "FastAPI", peer, at_most)

    yield await _with_tls(bench)
    async for row in _streams(bench, ours, fastapi):
        yield row


async def _with_tls(bench: Bench) -> Row:
    ours = await bench.ours()
    fastapi = await bench.uvicorn(FASTAPI, "--ssl-certfile", ours.state / "server.pem")
    tls = ssl.create_default_context(cafile=ours.state / "ca.pem")
    lanes = [
        await drivers.http(bench, server, "/bench/add", PAIR, b"3", tls=tls) for server in (ours, fastapi)
    ]
    own, peer = await bench.compare(*lanes)
    return Row.of_cpu("HTTPS `add(a, b)`, both with TLS", own, "FastAPI", peer, 0.5)


async def _streams(bench: Bench, *servers: Process) -> AsyncIterator[Row]:
    sse = {"accept": "text/event-stream"}

    def count(body: bytes) -> int:
        expect(body.count(b'"word"'), CHUNKS)
        return CHUNKS

    lanes = [
        await drivers.http(bench, server, "/bench/words", {"count": CHUNKS}, count, sse, connections=1)
        for server in servers
    ]
    own, peer = await bench.compare(*lanes)
    yield Row("SSE chunks", own.rate, "FastAPI", peer.rate, "a second", at_least=2)

    connections = [await HttpConnection.open(bench, server) for server in servers]
    waits = [[await _first_chunk(connection, sse) for connection in connections] for _ in range(bench.rounds)]
    own_wait, peer_wait = map(statistics.median, zip(*waits, strict=True))
    yield Row("SSE, time to the first chunk", own_wait, "FastAPI", peer_wait, "ms", at_most=1)


async def _first_chunk(connection: HttpConnection, headers: dict[str, str]) -> float:
    arrivals: list[float] = []
    request, began = connection.request("/bench/slow_words", {}, headers), time.perf_counter()
    body = await connection.exchange(request, lambda: arrivals.append(time.perf_counter()))
    expect(body.count(b'"word"'), 1)
    return (arrivals[0] - began) * 1e3


def _credentials(bench: Bench) -> tuple[dict[str, str], dict[str, str]]:
    key = ECKey.generate_key("P-256", auto_kid=True)
    jwks = bench.folder / "jwks.json"
    jwks.write_text(json.dumps(KeySet([key]).as_dict(private=False)))
    claims = {"iss": ISSUER, "aud": AUDIENCE, "sub": "ada", "scope": "add", "exp": int(time.time()) + 3600}
    token = jwt.encode({"alg": "ES256", "kid": key.kid}, claims, key)
    return {"BENCH_JWKS": str(jwks)}, {"authorization": f"Bearer {token}"}
