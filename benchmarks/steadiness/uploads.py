"""Far more large bodies at once than a worker has room for."""

from __future__ import annotations

import asyncio
import json
import ssl
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from urllib.parse import urlsplit

from agentserve.core.limits import Limits
from agentserve.security.auth.api_keys import digest
from benchmarks.harness import expect
from benchmarks.steadiness.rig import Finding, connected, megabytes, serving
from tests.support.processes import ServerProcess
from tests.support.redis_server import RedisServer

_SIZE = 15_000_000
_CALLERS = 200
_STRANGERS = 30
_FRAME_CALLERS = 60
_MARGIN = 50  # MB
_PIECE = 256 * 1024
_BUDGETS = (Limits().max_memory, 100_000_000)


async def run(minutes: float) -> AsyncIterator[Finding]:
    text = json.dumps({"data": "x" * _SIZE}).encode()
    yield await _strangers(text)
    for budget in _BUDGETS:
        yield await _crowd("to a plain skill", "measure", text, budget, "--no-tls")
        yield await _crowd("to a plain skill over TLS", "measure", text, budget)
        yield await _crowd("to a task on SQLite", "measure_later", text, budget, "--no-tls")
        with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder), appendfsync="no") as redis:
            store = ("--store", f"{redis.url}?durability=unchecked")
            yield await _crowd("to a task on Redis", "measure_later", text, budget, "--no-tls", *store)
    records = json.dumps({"data": [{"id": 1000, "count": 1000, "rank": 1000}] * (_SIZE // 43)}).encode()
    yield await _crowd("of small records", "measure", records, _BUDGETS[0], "--no-tls")
    for transport in ("websocket", "unix"):
        yield await _frames(transport, text, _BUDGETS[0])


async def _frames(transport: str, params: bytes, budget: int) -> Finding:
    """Fewer callers, since each of these clients keeps its own copies."""
    with serving("--max-memory", budget, "--no-tls") as server:

        async def call() -> int:
            async with connected(server, transport) as wire:
                status: int = (await wire.call("measure", params)).get("status", 200)
                return status

        before = megabytes(server)
        statuses = Counter(await asyncio.gather(*(call() for _ in range(_FRAME_CALLERS))))
        growth = megabytes(server, "VmHWM") - before
    return Finding(
        f"{_FRAME_CALLERS} calls of 15 MB over {transport}, with a budget of {budget / 1e6:.0f} MB",
        f"Grew by {growth:.0f} MB; {statuses[200]} served and {statuses[503]} given 503",
        growth <= budget / 1e6 + _MARGIN and statuses[200] + statuses[503] == _FRAME_CALLERS,
    )


async def _crowd(what: str, skill: str, body: bytes, budget: int, *flags: str) -> Finding:
    with serving("--max-memory", budget, *flags) as server:
        await _upload(server, skill, b'{"data":""}')
        before, began = megabytes(server), time.monotonic()
        statuses = Counter(await asyncio.gather(*(_upload(server, skill, body) for _ in range(_CALLERS))))
        seconds, growth = time.monotonic() - began, megabytes(server, "VmHWM") - before
    served = statuses[200] + statuses[202]
    return Finding(
        f"{_CALLERS} uploads of 15 MB {what}, with a budget of {budget / 1e6:.0f} MB",
        f"Grew by {growth:.0f} MB; {served} served and {statuses[503]} given 503 in {seconds:.0f} s",
        growth <= budget / 1e6 + _MARGIN and served > 0 and served + statuses[503] == _CALLERS,
    )


async def _strangers(body: bytes) -> Finding:
    with tempfile.TemporaryDirectory() as folder:
        keys = Path(folder, "keys.json")
        keys.write_text(json.dumps({"keys": [{"subject": "ann", "sha256": digest("secret")}]}))
        with serving("--no-tls", "--api-keys", keys) as server:
            before, all_sent = megabytes(server), asyncio.Barrier(_STRANGERS)
            statuses = await asyncio.gather(
                *(_upload(server, "measure", body, before_last=all_sent.wait) for _ in range(_STRANGERS))
            )
            growth = megabytes(server, "VmHWM") - before
            with_key = await _upload(server, "measure", body, b"x-api-key: secret\r\n")
    return Finding(
        f"{_STRANGERS} uploads of 15 MB with no key, each holding back its last byte",
        f"Grew by {growth:.0f} MB; {statuses.count(401)} given 401, and one with a key {with_key}",
        growth < 100 and set(statuses) == {401} and with_key == 200,
    )


async def _upload(
    server: ServerProcess,
    skill: str,
    body: bytes,
    headers: bytes = b"",
    before_last: Callable[[], Awaitable[object]] | None = None,
) -> int:
    """The status. Like most clients, it reads nothing until it has sent everything."""
    tls = ssl.create_default_context(cafile=server.ca) if server.ca else None
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(server.addresses.http).port, ssl=tls)
    try:
        head = b"POST /sample/%b HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n%b\r\n"
        writer.write(head % (skill.encode(), len(body), headers))
        most = memoryview(body)[:-1]
        for start in range(0, len(most), _PIECE):
            writer.write(most[start : start + _PIECE])
            await writer.drain()
            await asyncio.sleep(0)
        if before_last is not None:
            await before_last()
        writer.write(body[-1:])
        reply = await reader.readuntil(b"\r\n\r\n")
        expect(b"retry-after:" in reply or reply[9:12] != b"503", True)
        return int(reply[9:12])
    finally:
        writer.close()
