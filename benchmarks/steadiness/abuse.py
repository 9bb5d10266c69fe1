"""Input that is too large, too deep or too slow."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
import zlib
from collections.abc import AsyncIterator, Iterable
from urllib.parse import urlsplit

from websockets.frames import Frame, Opcode

from benchmarks.harness import expect
from benchmarks.steadiness.rig import FIVE, Finding, connected, megabytes, serving
from benchmarks.suites.scale import HANDSHAKE
from tests.support.processes import ServerProcess

_MEGABYTE = b"x" * 2**20
_POST = b"POST /sample/add HTTP/1.1\r\nhost: localhost\r\n"
# A message of the largest size may be held, and copied as it grows.
_MOST_GROWTH_MB = 3 * 17


async def run(minutes: float) -> AsyncIterator[Finding]:
    def gigabyte(start: bytes, piece: bytes = _MEGABYTE) -> Iterable[bytes]:
        return itertools.chain([start], itertools.repeat(piece, 1024))

    def dripped(start: bytes) -> Iterable[bytes]:
        return itertools.chain([start], itertools.repeat(b"x"))

    offer = HANDSHAKE[:-2] + b"sec-websocket-extensions: permessage-deflate\r\n\r\n"
    deflate = zlib.compressobj(wbits=-15)
    bomb = b"".join(deflate.compress(_MEGABYTE) for _ in range(200)) + deflate.flush(zlib.Z_SYNC_FLUSH)[:-4]
    compressed = b"\xc1" + Frame(Opcode.TEXT, bomb).serialize(mask=True)[1:]
    huge_frame = b"\x81\xff" + (2**30).to_bytes(8) + bytes(4)
    chunked = gigabyte(_POST + b"transfer-encoding: chunked\r\n\r\n", b"100000\r\n%b\r\n" % _MEGABYTE)
    cases = [
        ("A 1 GB body", gigabyte(_POST + b"content-length: 1073741824\r\n\r\n"), b"413", 0),
        ("A 1 GB chunked body", chunked, b"413", 0),
        ("A header that never ends", gigabyte(_POST + b"x-long: "), b"431", 0),
        ("A line that never ends, on the Unix socket", gigabyte(b""), b"too-large", 0),
        ("A 1 GB WebSocket message", itertools.chain([HANDSHAKE], gigabyte(huge_frame)), b"too-large", 0),
        ("A WebSocket message that would inflate to 200 MB", [offer, compressed], b"\x03\xea", 0),
        ("Headers, a byte at a time", dripped(_POST + b"x-slow: "), b"408", 0.2),
        ("A body, a byte at a time", dripped(_POST + b"content-length: 100000\r\n\r\n"), b"408", 0.2),
    ]
    with serving("--no-tls") as server:
        before = megabytes(server)
        for name, pieces, refusal, gap in cases:
            seconds = await _until_refused(server, "Unix" in name, pieces, refusal, gap)
            yield Finding(name, f"refused after {seconds:.2f} s", seconds < (12 if gap else 1))
        began = time.monotonic()
        for transport in FIVE:
            async with connected(server, transport) as wire:
                call = await wire.open("add", b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}")
                while call.queue.empty() and wire.strays.queue.empty():
                    await asyncio.sleep(0.001)
                expect((await (wire.strays if call.queue.empty() else call).next())["code"], "malformed")
                expect(await wire.result("add", {"a": 1}), 1)
        seconds = time.monotonic() - began
        yield Finding(
            "JSON 100,000 deep, on each transport", f"all refused within {seconds:.2f} s", seconds < 2
        )
        after, peak = megabytes(server), megabytes(server, "VmHWM")
    seen = f"{before:.0f} MB before, {peak:.0f} at most, {after:.0f} after"
    yield Finding("Memory through all of these", seen, peak - before < _MOST_GROWTH_MB)


async def _until_refused(
    server: ServerProcess, unix: bool, pieces: Iterable[bytes], refusal: bytes, gap: float
) -> float:
    """It goes on sending after the refusal, for as long as the server takes it."""
    if unix:
        reader, writer = await asyncio.open_unix_connection(server.addresses.unix)
    else:
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(server.addresses.http).port)
    began = time.monotonic()

    async def listen() -> float:
        await reader.readuntil(refusal)
        return time.monotonic() - began

    async with asyncio.timeout(60):
        listening = asyncio.create_task(listen())
        with contextlib.suppress(ConnectionError, RuntimeError):
            for number, piece in enumerate(pieces):
                writer.write(piece)
                await writer.drain()
                await asyncio.sleep(gap or (0.05 if number == 0 else 0))  # the first may be a handshake
        seconds = await listening
    writer.transport.abort()
    return seconds
