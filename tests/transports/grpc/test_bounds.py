"""Message sizes, slow readers, and what cancelled streams leave behind."""

import asyncio
import contextlib
import gc
from collections import Counter

import psutil
import pytest

from agentserve.transports.grpc import agent_pb2 as pb
from agentserve.transports.grpc.listener import SLACK
from tests.support.grpc_calls import bare_failure, call, failure, result
from tests.support.waiting import until

# Without this, the client's window grows by itself and hides backpressure behind megabytes of buffer.
SMALL_WINDOW = {"options": [("grpc.http2.bdp_probe", 0)]}


def open_flood(stub, shape, **params):
    if shape == "InvokeStream":
        return stub.InvokeStream(call("flood", **params))
    return stub.Session([pb.Requests(requests=[pb.Request(id="1", call=call("flood", **params))])])


async def test_five_megabytes_pass_both_ways(grpc_to):
    stub, value = (await grpc_to()).stub, "x" * 5_000_000
    assert await result(stub.Invoke(call("text", value=value))) == value


async def test_a_value_of_exactly_the_limit_passes_and_one_more_byte_does_not(grpc_to):
    stub = (await grpc_to(max_message=1000)).stub
    value = "x" * (1000 - len('{"value": ""}'))
    assert await result(stub.Invoke(call("text", value=value))) == value
    for given in (call("text", value=value + "x"), pb.Call(op="describe", params_json=" " * 1001)):
        name, problem = await failure(stub.Invoke(given))
        assert (name, problem["code"]) == ("RESOURCE_EXHAUSTED", "too-large")
    assert await bare_failure(stub.Invoke(call("text", value="x" * 2 * SLACK))) == "RESOURCE_EXHAUSTED"
    assert await result(stub.Invoke(call("add", a=1))) == 1


async def test_a_value_that_is_too_large_spares_the_rest_of_the_session(grpc_to):
    wire, large = await (await grpc_to(max_message=1000)).session(), "x" * 100_000
    asking, shouting = await wire.open("greet"), await wire.open("shout")
    question = (await asking.next())["data"]["id"]
    assert (await wire.problem("text", {"value": large}))["code"] == "too-large"
    await shouting.send("input", data=large)
    await shouting.send("end")
    assert (await shouting.last())["code"] == "too-large"
    await asking.send("answer", question=question, data=large)
    assert (await asking.next()).items() >= {"event": "rejected", "code": "too-large"}.items()
    await asking.send("answer", question=question, data="formal")
    assert (await asking.last())["data"] == "Good day"
    await asking.send("answer", question=question, data=large)
    await shouting.send("input", data=large)
    assert await wire.result("add", {"a": 1}) == 1
    assert asking.queue.empty() and shouting.queue.empty()


async def test_an_input_stream_cut_by_a_huge_message_is_not_taken_as_complete(grpc_to):
    served = await grpc_to(max_message=1000)
    endings = []
    served.server.runtime.dispatcher.observers.append(lambda call, event: endings.append(event.kind))
    rpc = served.stub.InvokeWithInput()
    await rpc.write(pb.Request(call=call("total")))
    await until(lambda: served.server.runtime.dispatcher.in_flight)
    await rpc.write(pb.Request(input_json="1" * 2 * SLACK))
    assert await bare_failure(rpc) == "RESOURCE_EXHAUSTED"
    assert await until(lambda: endings) == ["error"]


@pytest.mark.parametrize("shape", ["InvokeStream", "Session"])
async def test_a_reader_that_stops_holds_back_its_producer_and_is_dropped(grpc_to, shape):
    served = await grpc_to(stall_timeout=0.3, client=SMALL_WINDOW)
    rpc = open_flood(served.stub, shape, size=10_000)
    await until(lambda: "cleaned up" in served.probe.log)
    assert served.probe.produced < 1000
    assert await result(served.stub.Invoke(call("add", a=1))) == 1
    with pytest.raises(Exception, match="DEADLINE_EXCEEDED"):
        async for _ in rpc:
            pass


async def test_a_skill_that_is_not_reading_holds_back_its_caller(grpc_to):
    served, sent = await grpc_to(), 0

    async def requests():
        nonlocal sent
        yield pb.Request(call=call("total_later"))
        for sent in range(1, 401):  # noqa: B007
            yield pb.Request(input_json="1" + " " * 200_000)

    rpc = served.stub.InvokeWithInput(requests())
    await until(lambda: sent > 64)
    for _ in range(100):  # turns enough for the rest to be sent, if nothing held it back
        await served.stub.Invoke(call("add", a=1))
    assert sent < 164
    served.probe.release.set()
    assert await result(rpc) == 400


async def cancel_streams(served, count):
    async def one(number):
        if number % 3 == 2:
            rpc = served.stub.InvokeWithInput()
            await rpc.write(pb.Request(call=call("total")))
            await rpc.write(pb.Request(input_json="1"))
        else:
            rpc = open_flood(served.stub, ("InvokeStream", "Session")[number % 3], size=20_000)
            await rpc.read()
        rpc.cancel()
        if number % 3 == 2:
            # Until it is awaited, a cycle in the client keeps the call, and with it one of the channel's streams.
            with contextlib.suppress(asyncio.CancelledError):
                await rpc

    for start in range(0, count, 30):
        await asyncio.gather(*map(one, range(start, start + 30)))
    await served.stub.Invoke(call("add", a=1))
    await until(lambda: not served.server.runtime.dispatcher.in_flight)
    served.probe.log.clear()


async def test_cancelled_streams_give_their_places_back_without_the_collector(grpc_to, stack):
    served = await grpc_to(max_connection_calls=32, client=SMALL_WINDOW)
    stack.callback(gc.enable)
    gc.disable()
    async with asyncio.timeout(60):
        await cancel_streams(served, 120)
    assert await result(served.stub.Invoke(call("add", a=1))) == 1


def census():
    gc.collect()
    kinds = ("Call", "Connection", "Exchange", "Feed", "Writer", "Task", "RPCState", "_ServicerContext")
    return Counter(name for each in gc.get_objects() if (name := type(each).__name__) in kinds)


# The large run takes about 30 s of CPU, and a busy machine can stretch that tenfold.
@pytest.mark.parametrize(
    "count", [150, pytest.param(10_000, marks=[pytest.mark.slow, pytest.mark.timeout(900)])]
)
async def test_cancelled_streams_leave_nothing_behind(grpc_to, caplog, count):
    served = await grpc_to(client=SMALL_WINDOW)
    await served.stub.Invoke(call("add", a=1))
    before = census()
    await cancel_streams(served, count // 5)
    memory = psutil.Process().memory_info().rss
    await cancel_streams(served, count)
    # gRPC's accept loop keeps the last RPC of each kind until the next arrives.
    await until(lambda: max((census() - before).values(), default=0) <= 3, "the streams' objects to go")
    assert psutil.Process().memory_info().rss - memory < 40 * 2**20
    assert not [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")]
