import pytest

from tests.support.waiting import until


def events(frames):
    return [(frame["event"], frame.get("data", frame.get("code"))) for frame in frames]


async def test_streams_out(wire):
    for skill in ("count", "count_sync"):
        frames = await (await wire.open(skill, {"to": 300})).rest()
        assert events(frames) == [*(("chunk", number) for number in range(300)), ("result", None)]
    assert events(await (await wire.open("count", {"to": 0})).rest()) == [("result", None)]


async def test_a_chunk_arrives_before_the_next_is_made(wire, probe):
    call = await wire.open("trickle")
    assert (await call.next())["data"] == "first"
    probe.release.set()
    assert events(await call.rest()) == [("chunk", "second"), ("result", None)]


async def test_one_error_ends_a_stream_that_fails(wire):
    frames = await (await wire.open("count", {"to": 1, "fail": True})).rest()
    assert events(frames) == [("chunk", 0), ("error", "internal")]


async def test_streams_in(wire):
    assert await wire.result("total", {"start": 100}, inputs=range(50)) == 100 + sum(range(50))
    assert await wire.result("total_sync", inputs=[1, "2"]) == 3
    assert await wire.result("total", inputs=[]) == 0


async def test_a_list_stands_in_for_an_input_stream(wire):
    assert await wire.result("total", {"numbers": [1, 2, 3]}) == 6


async def test_a_bad_item_is_named(wire):
    problem = await wire.problem("total", inputs=[1, "two", 3])
    assert problem["code"] == "invalid-input"
    assert "Item 2" in problem["detail"]


async def test_streams_both_ways(wire):
    frames = await (await wire.open("shout", inputs=["a", "b"])).rest()
    assert events(frames) == [("chunk", "A"), ("chunk", "B"), ("result", None)]


async def test_progress(wire):
    frames = await (await wire.open("work")).rest()
    assert events(frames) == [("progress", {"done": 1, "total": 2, "message": "half"}), ("result", "done")]


@pytest.mark.only_on("http", "websocket", "unix", "grpc")  # a broker does not say when a caller has gone
@pytest.mark.parametrize("skill", ["wait", "trickle", "flood"])
async def test_a_caller_that_leaves_cancels_its_call(wire, probe, skill):
    call = await wire.open(skill)
    await (until(lambda: probe.log) if skill == "wait" else call.next())
    await wire.disconnect()
    await until(lambda: "cleaned up" in probe.log)
    await until(lambda: wire.server.runtime.dispatcher.in_flight == 0)
