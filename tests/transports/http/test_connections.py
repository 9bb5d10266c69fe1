"""Callers that misbehave below the level of a request."""

import asyncio
import contextlib
import json
import re
import weakref
from urllib.parse import urlsplit

import pytest
from websockets.frames import Frame, Opcode

from agentserve.transports.http import protocols, requests
from tests.support.waiting import until


@pytest.fixture
async def dial(serve, sample, stack):
    server = await serve(sample, no_tls=True, max_message=1000, stall_timeout=0.2)
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(server.addresses.http).port)
    stack.callback(writer.close)

    async def exchange(*pieces):
        for piece in pieces:
            writer.write(piece)
        return await asyncio.wait_for(reader.readuntil(b"}"), 30)

    return exchange


POST = b"POST /sample/add HTTP/1.1\r\nhost: localhost\r\n"


async def test_a_huge_body_is_refused_from_its_length_alone(dial):
    assert (await dial(POST + b"content-length: 1000000000\r\n\r\n")).startswith(b"HTTP/1.1 413")


async def test_an_endless_chunked_body_is_refused_once_past_the_limit(dial):
    reply = await dial(POST + b"transfer-encoding: chunked\r\n\r\n", (b"200\r\n" + b"x" * 512 + b"\r\n") * 2)
    assert reply.startswith(b"HTTP/1.1 413")


async def test_an_endless_head_is_refused(dial):
    assert (await dial(POST + b"x-long: " + b"x" * 70_000)).startswith(b"HTTP/1.1 431")


async def test_an_endless_trailer_is_refused(dial):
    start = POST + b"transfer-encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\nx-long: "
    assert (await dial(start + b"x" * 400_000)).startswith(b"HTTP/1.1 431")


@pytest.mark.parametrize("start", [POST, POST + b"content-length: 10\r\n\r\n{"], ids=["head", "body"])
async def test_a_request_that_never_finishes_is_refused(dial, monkeypatch, start):
    for module in (protocols, requests):
        monkeypatch.setattr(module, "READ_SECONDS", 0.3)
    assert (await dial(start)).startswith(b"HTTP/1.1 408")


async def test_what_is_not_http_gets_a_problem(dial):
    assert b'"code":"malformed"' in await dial(b"\x16\x03\x01 hello\r\n\r\n")


async def test_pipelined_requests_are_answered_in_order_and_an_idle_connection_is_closed(serve, sample):
    server = await serve(sample, no_tls=True, stall_timeout=0.2, keep_alive=0.1)
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(server.addresses.http).port)
    writer.write(b"".join(POST + b'content-length: 7\r\n\r\n{"a":%d}' % number for number in range(3)))
    first, second, third = (await asyncio.wait_for(reader.read(), 30)).split(b"HTTP/1.1 200 OK")[1:]
    writer.close()
    assert [reply[-1:] for reply in (first, second, third)] == [b"0", b"1", b"2"]
    # The last takes the short path that needs no ASGI, and must look the same.
    assert re.sub(rb"date: .*", b"", third[:-1]) == re.sub(rb"date: .*", b"", first[:-1])


async def whole_reply(server, *pieces):
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(server.addresses.http).port)
    with contextlib.closing(writer):
        for piece in pieces:
            writer.write(piece)
            await asyncio.sleep(0)
        return await asyncio.wait_for(reader.read(), 30)


@pytest.mark.parametrize(
    "body",
    [b'content-length: 7\r\n\r\n{"a":7}', b'transfer-encoding: chunked\r\n\r\n7\r\n{"a":7}\r\n0\r\n\r\n'],
    ids=["sized", "chunked"],
)
@pytest.mark.parametrize("step", [1000, 3])
async def test_a_request_that_offers_http2_keeps_its_body(serve, sample, body, step):
    offer = POST + b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AA\r\n" + body
    sent = offer * 2 + POST + b"connection: close\r\n" + body
    pieces = [sent[start : start + step] for start in range(0, len(sent), step)]
    replies = (await whole_reply(await serve(sample, no_tls=True), *pieces)).split(b"HTTP/1.1 ")[1:]
    assert [(reply[:3], reply[-3:]) for reply in replies] == [(b"200", b"\r\n7")] * 3


async def test_connect_is_refused(dial):
    assert (await dial(b"CONNECT localhost:1 HTTP/1.1\r\n\r\n")).startswith(b"HTTP/1.1 405")


async def test_http_1_0_gets_a_stream_without_chunks_or_an_interim_response(serve, sample):
    request = b'POST /sample/flood HTTP/1.0\r\nexpect: 100-continue\r\ncontent-length: 12\r\n\r\n{"chunks":2}'
    head, _, body = (await whole_reply(await serve(sample, no_tls=True), request)).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200") and b"transfer-encoding" not in head
    assert [json.loads(line)["event"] for line in body.splitlines()] == ["chunk", "chunk", "result"]


async def test_a_trailer_is_not_taken_for_a_header(dial):
    head = b"POST /sample/facts HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n"
    reply = await dial(head + b"2\r\n{}\r\n0\r\nbaggage: late=1\r\n\r\n")
    assert reply.endswith(b'"baggage":{}')


async def test_a_websocket_frees_its_http_protocol_and_reads_a_burst_in_order(serve, sample, stack):
    server = await serve(sample, no_tls=True)
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(server.addresses.http).port)
    stack.callback(writer.close)
    connections = server.runtime.services["http"]._state.connections
    await until(lambda: connections)
    before_upgrade = weakref.ref(*connections)
    writer.write(
        b"GET /sample/add HTTP/1.1\r\nhost: localhost\r\nconnection: upgrade\r\nupgrade: websocket\r\n"
        b"sec-websocket-version: 13\r\nsec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    )
    assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 101")
    assert before_upgrade() is None

    calls = (b'{"id":%d,"params":{"a":%d,"b":1}}' % (n, n) for n in range(50))
    writer.write(b"".join(Frame(Opcode.TEXT, call).serialize(mask=True) for call in calls))
    replies = await reader.readuntil(b'"data":50}')
    assert list(map(int, re.findall(rb'"data":(\d+)', replies))) == list(range(1, 51))
