"""What is particular to frames as lines, on WebSocket and the Unix socket."""

import asyncio
import json
import os
import socket
import stat

import pytest

from agentserve import SetupError
from tests.support.waiting import until

lines = pytest.mark.only_on("websocket", "unix")
pytestmark = pytest.mark.raw_frames


@lines
async def test_many_frames_at_once_as_people_write_them(wire):
    calls = [wire.expect(number) for number in range(1000)]
    frames = (json.dumps({"id": n, "skill": "add", "params": {"a": n}, "unknown": 1}) for n in range(1000))
    await wire.send_text(b"\xef\xbb\xbf" + "\r\n\r\n".join(frames).encode())
    assert [(await call.last())["data"] for call in calls] == list(range(1000))


@lines
async def test_frames_that_cannot_start_a_call(wire):
    for text in (b"[]", b"{}", b'{"id": true}', b'{"id": 1.5}', b'{"id": "%b"}' % (b"x" * 300)):
        await wire.send_text(text)
        assert (await wire.strays.next())["code"] == "malformed"
    for members in (
        {"op": "task.gte"},
        {"op": [1]},
        {"skill": 1},
        {"meta": [1]},
        {"meta": {"a": {}}},
        {"meta": {"window": "0"}},
    ):
        call = wire.expect()
        await wire.send({"id": call.id, **members})
        assert (await call.last())["code"] == "malformed", members


@lines
async def test_a_reader_that_stalls_for_good_is_dropped(wire_to, sample, probe):
    wire = await wire_to(sample, stall_timeout=0.3)
    wire._reading.cancel()
    await wire.open("flood", {"size": 100_000})
    await until(lambda: probe.log == ["cleaned up"])
    assert probe.produced < 1000


@lines
async def test_a_caller_that_leaves_while_its_input_is_paused(wire_to, sample, probe):
    wire = await wire_to(sample, input_queue=1, heartbeat=0.05)
    await wire.open("total_later", inputs=range(20))
    await until(lambda: probe.log)
    await wire.disconnect()
    await until(lambda: wire.server.runtime.dispatcher.in_flight == 0)


@pytest.mark.only_on("websocket")
async def test_the_path_and_the_handshake_give_defaults(serve, connect, sample):
    wire = await connect(
        await serve(sample), path="/sample/facts", additional_headers={"baggage": "session.id=a"}
    )
    assert (await wire.result(agent=None))["session"] == "a"
    assert (await wire.result(agent=None, meta={"Baggage": "session.id=b"}))["session"] == "b"
    assert await wire.result("add", {"a": 1}, agent=None) == 1


@pytest.mark.only_on("websocket")
async def test_an_oversized_message_in_fragments(wire_to, sample):
    wire = await wire_to(sample, max_message=1000)
    await wire.socket.send(["é" * 200] * 10)
    assert (await wire.strays.next())["code"] == "too-large"
    assert await wire.result("add", {"a": 1}) == 1


@pytest.mark.only_on("unix")
async def test_a_caller_that_only_shuts_its_writing_side(wire, probe):
    slow, unfinished, asked = await wire.open("wait"), await wire.open("total"), await wire.open("greet")
    last = wire.expect()
    wire.writer.write(json.dumps({"id": last.id, "skill": "add", "params": {"a": 1}}).encode())
    wire.writer.write_eof()
    assert (await unfinished.last())["code"] == "malformed"
    assert (await asked.last())["code"] == "input-required"
    assert (await last.last())["data"] == 1
    probe.release.set()
    assert (await slow.last())["data"] == "released"
    await asyncio.wait_for(wire._reading, 30)


@pytest.mark.only_on("unix")
async def test_a_caller_that_shuts_its_writing_side_and_later_leaves(wire, probe):
    await wire.open("wait")
    wire.writer.write_eof()
    await until(lambda: probe.log)
    await wire.disconnect()
    await until(lambda: "cleaned up" in probe.log)


async def test_only_a_stale_socket_file_is_replaced(serve, sample, own_environment):
    path = own_environment / "s.sock"
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind(str(path))
    server = await serve(sample, unix=path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with pytest.raises(SetupError, match="Another server"):
        await serve(sample, unix=path)
    assert path.exists()
    await server.__aexit__(None, None, None)
    assert not path.exists()

    path.write_text("notes")
    with pytest.raises(SetupError, match="not a socket"):
        await serve(sample, unix=path)
    assert path.read_text() == "notes"


async def test_two_servers_in_one_process_get_a_socket_each(serve, sample):
    first, second = await serve(sample), await serve(sample)
    assert [os.path.basename(server.addresses.unix) for server in (first, second)] == [
        "sample.sock",
        "sample-2.sock",
    ]
