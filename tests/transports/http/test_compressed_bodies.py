"""Request bodies with a Content-Encoding, and the other ways in that could be compressed."""

import asyncio
import gzip
import json
import random
import resource
import zlib
from collections.abc import AsyncIterator

import grpc
import httpx
import psutil
import pytest
import websockets

from agentserve import Agent, APIKeys
from agentserve.core import memory
from agentserve.transports.grpc import agent_pb2_grpc
from agentserve.transports.http.content_coding import Inflater
from tests.security.auth.test_before_the_body import CALLS, KEY, OPERATIONS
from tests.support import grpc_calls
from tests.support.fixtures.registry import ANN, record
from tests.support.processes import FREE_PORTS, ServerProcess
from tests.support.uploads import begin
from tests.support.waiting import until

GZIP = {"content-encoding": "gzip"}
NDJSON = {"content-type": "application/x-ndjson"}
BODY = b'{"text":"abc"}'
PACKED = gzip.compress(BODY)
EMPTY_BLOCK = b"\x00\x00\x00\xff\xff"
LIMIT = 500_000


def packed(body):
    return gzip.compress(body if isinstance(body, bytes) else json.dumps(body).encode())


def bomb(megabytes, fill=b"0"):
    """One member, never ended. After a full flush each megabyte is compressed alike."""
    packer = zlib.compressobj(wbits=31)
    first, other = (packer.compress(fill * 2**20) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + other * (megabytes - 1)


@pytest.fixture
def agent():
    agent = Agent("sample", version="1.0.0")
    agent.seen = []

    @agent.skill
    async def size(text: str = "") -> int:
        agent.seen.append(len(text))
        return len(text)

    @agent.skill
    async def sizes(texts: AsyncIterator[str]) -> list[int]:
        async for text in texts:
            agent.seen.append(len(text))
        return agent.seen

    return agent


@pytest.fixture
def start(serve, stack, agent):
    async def started(**options):
        server = await serve(agent, no_tls=True, mcp=True, a2a=True, **{"max_message": LIMIT} | options)

        def upload(path, body, *headers, **framing):
            fields = {name: text for some in headers for name, text in some.items()}
            return begin(stack, server.addresses.http, path, body, fields, **framing)

        async def post(*request, **framing):
            sent = (await upload(*request, **framing)).send()
            return await sent.reply(), sent.body

        post.upload, post.server = upload, server
        return post

    return started


async def test_every_route_reads_gzip_within_the_limit(start):
    post = await start(auth=APIKeys({"secret": "ann"}))
    for name, (path, body, headers) in (CALLS | OPERATIONS).items():
        headers = headers | KEY
        for chunked in (False, True):
            status, reply = await post(path, packed(body), headers, GZIP, chunked=chunked)
            assert (name, status) == (name, 404 if name == "answer" else 200)
            assert name in OPERATIONS or "400000" in json.dumps(reply)
        for sent, status, cause in [(bomb(1), 413, "max_message"), (PACKED[:-1], 400, "cut short")]:
            reply = await post(path, sent, headers, GZIP)
            assert (name, reply[0], cause in json.dumps(reply[1])) == (name, status, True)
        if name in OPERATIONS:
            reply = await post(path, body, headers, {"content-encoding": "utf-8"})
            assert (name, reply[0]) == (name, 404 if name == "answer" else 200)
        for coding in () if name in OPERATIONS else ("br", "gzip, gzip"):
            sent = (await post.upload(path, PACKED, headers, {"content-encoding": coding})).send()
            status = await sent.reply()
            assert (name, status, sent.headers.get("accept-encoding")) == (name, 415, "gzip, deflate")
    assert post.server.runtime.dispatcher.resources.memory.used == 0


async def test_codings(start):
    post = await start()
    members = packed(BODY[:5]) + packed(b"") + packed(BODY[5:])
    for coding, body, size in [
        ("GZip", PACKED, 3),
        ("x-gzip", members, 3),
        ("identity, gzip", PACKED, 3),
        ("Deflate", zlib.compress(BODY), 3),
        ("IDENTITY", BODY, 3),
        ("gzip", packed(b""), 0),
        ("gzip", b"", 0),
        ("br", b"", 0),
    ]:
        assert await post("/sample/size", body, {"content-encoding": coding}) == (200, size), coding


async def test_damaged_data_is_refused_with_its_cause(start, agent):
    post = await start()
    for coding, body, cause in [
        ("gzip", BODY, "incorrect header check"),
        ("gzip", zlib.compress(BODY), "incorrect header check"),
        ("gzip", PACKED[:-8] + bytes(4) + PACKED[-4:], "incorrect data check"),
        ("gzip", PACKED + b"more", "incorrect header check"),
        ("gzip", PACKED + PACKED[:12], "cut short"),
        ("gzip", PACKED[:10] + EMPTY_BLOCK * 50_000, "hold no data"),
        ("gzip", packed(b"") * 10_000, "hold no data"),
        ("deflate", PACKED[10:-8], "zlib format"),
        ("deflate", zlib.compress(BODY) * 2, "follows its end"),
    ]:
        status, problem = await post("/sample/size", body, {"content-encoding": coding}, chunked=True)
        assert (status, cause in problem["detail"]) == (400, True), problem
    assert not agent.seen


async def test_the_limit_is_exact_and_bounds_what_is_sent_too(start):
    post = await start()
    body = b'{"text":"%b"}' % (b"x" * (LIMIT - 11))
    assert await post("/sample/size", gzip.compress(body, 0), GZIP) == (200, LIMIT - 11)
    assert (await post("/sample/size", packed(body + b" "), GZIP))[0] == 413
    padded = (packed(b" ") + packed(b"") * 100) * 400
    for chunked in (False, True):
        assert (await post("/sample/size", padded, GZIP, chunked=chunked))[0] == 413


@pytest.mark.parametrize("seed", range(20))
async def test_any_cutting_gives_the_same_bytes(seed):
    dice = random.Random(seed)
    parts = [dice.randbytes(dice.choice([0, 1, 300])) * dice.choice([1, 70]) for _ in range(4)]
    rest, got = b"".join(map(packed, parts)), b""

    async def receive():
        nonlocal rest
        cut = dice.choice([0, 1, 7, 5000])
        piece, rest = rest[:cut], rest[cut:]
        return {"type": "http.request", "body": piece, "more_body": bool(rest)}

    inflater = Inflater(["gzip"], receive, None)
    while (message := await inflater.receive(most := dice.choice([1, 70, 300, 9000]))).get("more_body"):
        assert len(message["body"]) <= most
        got += message["body"]
    assert got == b"".join(parts)


async def test_an_input_stream_is_inflated_as_it_comes_and_limited_by_line(start, agent):
    post = await start()
    first, line = packed(b'"a"\n'), b'"%b"\n' % (b"x" * 400_000)
    sent = await post.upload("/sample/sizes", first + packed(line * 3 + b'"ab"'), GZIP, NDJSON, chunked=True)
    sent.send(len(first))
    await until(lambda: agent.seen == [1])
    assert (await sent.send().reply(), sent.body) == (200, [1, 400_000, 400_000, 400_000, 2])
    agent.seen.clear()
    status, problem = await post("/sample/sizes", packed(b'"a"\n"b"')[:-1], GZIP, NDJSON)
    assert (status, agent.seen, "started" in problem) == (400, [1], False)
    for fill in (b"0", b"\n"):
        assert (await post("/sample/sizes", bomb(100, fill), GZIP, NDJSON))[0] == 413
    assert (await post("/sample/sizes", PACKED[:10] + EMPTY_BLOCK * 50_000, GZIP, NDJSON))[0] == 400
    assert (await post("/sample/sizes", PACKED, {"content-encoding": "br"}, NDJSON))[0] == 415


async def test_a_strangers_body_is_never_inflated(start, monkeypatch):
    post = await start(auth=APIKeys({"secret": "ann"}))
    monkeypatch.setattr(Inflater, "receive", None)
    for name, (path, body, headers) in (CALLS | OPERATIONS).items():
        assert (name, (await post(path, packed(body), headers, GZIP))[0]) == (name, 401)
    assert (await post("/sample/sizes", PACKED, GZIP, NDJSON))[0] == 401
    monkeypatch.undo()
    assert await post("/sample/size", PACKED, GZIP, KEY) == (200, 3)


async def test_a_small_body_waits_for_room_to_be_inflated_in(start, agent, monkeypatch):
    monkeypatch.setattr(memory, "WAIT_SECONDS", 600)
    gate = asyncio.Event()

    @agent.skill
    async def hold(text: str) -> None:
        agent.seen.append("hold")
        await gate.wait()

    post = await start(max_message=2_000_000, max_memory=8_000_000)
    budget, body = post.server.runtime.dispatcher.resources.memory, packed({"text": "x" * 1_900_000})
    first = (await post.upload("/sample/hold", body, GZIP)).send()
    await until(lambda: agent.seen)
    second = (await post.upload("/sample/size", body, GZIP)).send()
    await until(lambda: budget.waiting)
    assert await post("/sample/size", PACKED, GZIP) == (200, 3)
    gate.set()
    assert (await first.reply(), await second.reply(), second.body) == (200, 200, 1_900_000)


async def test_an_idempotency_key_matches_however_the_body_is_sent(start, agent):
    post, key = await start(), {"idempotency-key": "k"}
    assert await post("/sample/size", PACKED, GZIP, key) == await post("/sample/size", BODY, key) == (200, 3)
    assert agent.seen == [3]


async def test_the_other_transports_hold_compression_to_the_limit(start, agent):
    addresses = (await start()).server.addresses
    async with websockets.connect(f"ws{addresses.http[4:]}/ws", compression="deflate", proxy=None) as socket:
        assert "sec-websocket-extensions" not in socket.response.headers
    target = addresses.grpc.partition("//")[2]
    async with grpc.aio.insecure_channel(target, compression=grpc.Compression.Gzip) as channel:
        invoke = agent_pb2_grpc.AgentServiceStub(channel).Invoke
        assert await grpc_calls.result(invoke(grpc_calls.call("size", text="abc"))) == 3
        for size, words in [(LIMIT, "max_message"), (20_000_000, "Decompressed")]:
            with pytest.raises(grpc.RpcError, match=words):
                await invoke(grpc_calls.call("size", text="x" * size))
    assert agent.seen == [3]


async def test_bombs_are_refused_by_a_server_under_a_memory_cap(tmp_path, stack):
    (tmp_path / "app.py").write_text(
        "import agentserve\n@agentserve.skill\nasync def size(text: str): return 3"
    )
    flags = ["--no-tls", "--mqtt", "off", "--max-message", 4_000_000, *FREE_PORTS]
    server = ServerProcess(["run", "app", *flags], tmp_path)
    stack.callback(server.kill)
    process = psutil.Process(server.ready().process.pid)
    cap = process.memory_info().data + 512 * 2**20
    process.rlimit(resource.RLIMIT_DATA, (cap, cap))
    body = bomb(1024)
    sent = [(await begin(stack, server.addresses.http, "/app/size", body, GZIP)).send() for _ in range(30)]
    assert [await each.reply() for each in sent] == [413] * 30
    async with httpx.AsyncClient(timeout=60) as http:
        assert (
            await http.post(f"{server.addresses.http}/app/size", content=PACKED, headers=GZIP)
        ).json() == 3


async def test_a_task_may_be_compressed(start, agent):
    post = await start()
    assert (await post("/sample/size", PACKED, GZIP, {"prefer": "respond-async"}))[0] == 202
    await until(lambda: agent.seen == [3])


async def test_a_registry_entry_may_be_compressed(registry):
    http, body = await registry(keys=True), packed(record())
    assert (await http.post("/agents", content=body, headers=GZIP)).status_code == 401
    assert (await http.post("/agents", content=body, headers=GZIP | ANN)).status_code == 201
    assert (await http.put("/agents/translator", content=body, headers=GZIP | ANN)).status_code == 200
