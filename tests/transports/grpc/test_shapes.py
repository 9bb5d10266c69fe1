"""The three single-call shapes, and what only a Session has. The behaviour suite covers the rest of it."""

import asyncio
import json
from collections.abc import AsyncIterator

import grpc
import pytest

from agentserve import Agent, Problem, Unreachable, skill
from agentserve.core.calls import Event
from agentserve.transports.grpc import agent_pb2 as pb
from agentserve.transports.grpc import codec
from tests.support import refunds
from tests.support.grpc_calls import bare_failure, call, failure, result
from tests.support.waiting import until
from tests.support.wires.grpc import channel_to, event_frame, field


def with_input(skill, items, meta=None, **params):
    return [pb.Request(call=call(skill, meta, **params)), *(pb.Request(input_json=item) for item in items)]


async def test_invoke_returns_the_last_event(grpc_to):
    stub = (await grpc_to()).stub
    assert await result(stub.Invoke(call("add", a=2**70, b=1))) == 2**70 + 1
    assert await result(stub.Invoke(pb.Call(agent="sample", skill="work"))) == "done"
    assert await result(stub.Invoke(call("count", to=3))) is None


@pytest.mark.parametrize(
    ("given", "status", "code"),
    [
        (call("ad"), "NOT_FOUND", "skill-not-found"),
        (call("add", a="x"), "INVALID_ARGUMENT", "invalid-input"),
        (pb.Call(skill="add", params_json="{"), "INVALID_ARGUMENT", "malformed"),
        (pb.Call(op="describe", params_json="[]"), "INVALID_ARGUMENT", "malformed"),
        (pb.Call(op="describe", params_json='{"agent":"other"}'), "NOT_FOUND", "agent-not-found"),
        (pb.Call(op="descibe"), "INVALID_ARGUMENT", "malformed"),
        (call("greet"), "FAILED_PRECONDITION", "input-required"),
        (call("misbehave", how="refuse"), "FAILED_PRECONDITION", "name-taken"),
        (call("misbehave", how="crash"), "INTERNAL", "internal"),
        (call("hasty"), "DEADLINE_EXCEEDED", "timeout"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_problem_is_a_status_in_each_single_call_shape(grpc_to, given, status, code):
    stub = (await grpc_to()).stub
    stream = stub.InvokeStream(given)
    assert (await stream.read()).error.code == code
    for rpc in (stream, stub.Invoke(given), stub.InvokeWithInput([pb.Request(call=given)])):
        name, problem = await failure(rpc)
        assert (name, problem["code"], problem["detail"]) == (status, code, await rpc.details())


async def test_a_huge_problem_keeps_its_status_and_comes_whole_in_a_stream(grpc_to):
    errors = [{"pointer": f"/{number}", "detail": "é" * 50} for number in range(500)]

    @skill
    async def refuse() -> None:
        raise Problem(409, "é\n" * 20_000, code="wordy", errors=errors, retry_after=3, essay="x" * 9000)

    def noisy(handler):
        async def handle(call, emit):
            call.reply_meta = {f"x-{number}": "é" * 30 for number in range(100)}
            return await handler(call, emit)

        return handle

    strict = {"options": [("grpc.absolute_max_metadata_size", 8192)]}
    stub = (await grpc_to(Agent("a", skills=[refuse], middleware=[noisy]), client=strict)).stub
    name, problem = await failure(stub.Invoke(call("refuse")))
    assert (name, problem["code"], problem["retry_after"]) == ("FAILED_PRECONDITION", "wordy", 3)
    assert problem["truncated"] and problem["errors"][0] == errors[0]
    assert event_frame(await stub.InvokeStream(call("refuse")).read())["errors"] == errors


async def test_response_headers_become_safe_trailers(grpc_to, declare):
    async def stamped(call, emit):
        call.reply_meta = {"X-Note": "a\r\né", "grpc-status": "5", "bad name": "x", "x-bin": "x"}
        return Event("result", b"1")

    declare("stamped", stamped)
    served = await grpc_to()
    rpc = served.stub.Invoke(pb.Call(op="stamped"))
    assert await result(rpc) == 1
    assert list(await rpc.trailing_metadata()) == [("x-note", "a%0D%0A%C3%A9")]


async def test_a_stream_arrives_as_it_is_made(grpc_to):
    served = await grpc_to()
    stream = served.stub.InvokeStream(call("trickle"))
    assert (await stream.read()).chunk_json == '"first"'
    served.probe.release.set()
    assert await stream.read() == pb.Event(chunk_json='"second"')
    assert await stream.read() == pb.Event(result_json="null")
    assert await stream.code() is grpc.StatusCode.OK


async def test_input_ends_with_end_or_a_half_close(grpc_to):
    stub = (await grpc_to()).stub
    many = with_input("total", map(str, range(300)), {"window": "2"}, start=1)
    assert await result(stub.InvokeWithInput(many)) == 1 + sum(range(300))
    assert await result(stub.InvokeWithInput(with_input("total_sync", []))) == 0
    assert await result(stub.InvokeWithInput(with_input("shout", ['"a"'] * 5, {"window": "1"}))) is None
    rpc = stub.InvokeWithInput()
    for request in [*with_input("total", ["7"]), pb.Request(end=True)]:
        await rpc.write(request)
    assert await result(rpc) == 7


@pytest.mark.parametrize(
    ("requests", "words"),
    [
        ([], "before its first request"),
        ([pb.Request(input_json="1")], "first request is the call"),
        (with_input("total", []) * 2, "only the first"),
        (with_input("wait", ["1"]), "reads no input stream"),
        (with_input("total", ["1", "{"]), "Item 2"),
        ([*with_input("total", []), pb.Request()], "sets one of"),
    ],
)
async def test_a_bad_input_stream_fails_its_call(grpc_to, requests, words):
    name, problem = await failure((await grpc_to()).stub.InvokeWithInput(iter(requests)))
    assert name == "INVALID_ARGUMENT" and words in problem["detail"]


async def test_an_answer_that_crosses_the_half_close_is_not_lost(grpc_to):
    stub = (await grpc_to()).stub
    for name in ("work", "facts", "greet_sync") * 40:
        rpc = stub.InvokeWithInput(with_input(name, []), timeout=20)
        assert (await rpc.code()).name == ("FAILED_PRECONDITION" if name == "greet_sync" else "OK")


async def test_a_cancelled_input_stream_never_passes_for_a_complete_one(grpc_to):
    log = []

    @skill
    async def save(lines: AsyncIterator[int]) -> None:
        try:
            async for line in lines:
                log.append(line)
            log.append("committed")
        finally:
            log.append("over")

    stub = (await grpc_to(Agent("a", skills=[save]))).stub
    for _ in range(20):
        log.clear()
        rpc = stub.InvokeWithInput()
        for request in with_input("save", ["1"]):
            await rpc.write(request)
        await until(lambda: log)
        rpc.cancel()
        await until(lambda: "over" in log)
        assert log == [1, "over"]


@pytest.mark.parametrize("shape", ["Invoke", "InvokeStream", "InvokeWithInput"])
async def test_a_caller_that_leaves_cancels_its_call(grpc_to, shape):
    served = await grpc_to()
    given = with_input("wait", []) if shape == "InvokeWithInput" else call("wait")
    rpc = getattr(served.stub, shape)(given)
    await until(lambda: served.probe.log)
    rpc.cancel()
    await until(lambda: served.probe.log == ["waiting", "cleaned up"])


async def test_the_deadline_reaches_the_skill_and_ends_it(grpc_to):
    served = await grpc_to()
    assert 50 < (await result(served.stub.Invoke(call("facts"), timeout=100)))["remaining"] < 102
    assert 50 < (await (await served.session(timeout=100)).result("facts"))["remaining"] < 102
    assert await bare_failure(served.stub.Invoke(call("wait"), timeout=0.3)) == "DEADLINE_EXCEEDED"
    await until(lambda: not served.server.runtime.dispatcher.in_flight)


async def test_metadata_gives_the_defaults_for_meta(grpc_to):
    served = await grpc_to()
    metadata = [("baggage", "a=1"), ("baggage", "b=2"), ("x-raw-bin", b"\xff"), ("x-long", "x" * 30_000)]
    facts = await result(served.stub.Invoke(call("facts"), metadata=metadata))
    assert (facts["transport"], facts["baggage"]) == ("grpc", {"a": "1", "b": "2"})
    own = await result(served.stub.Invoke(call("facts", {"Baggage": "c=3"}), metadata=metadata))
    assert own["baggage"] == {"c": "3"}
    assert (await (await served.session(metadata=metadata)).result("facts"))["baggage"] == facts["baggage"]


async def test_any_operation_and_any_event_pass_through(grpc_to, declare):
    async def mirror(call, emit):
        await emit(Event("restarted", b'{"attempt":2}', seq=0))
        await emit(Event("novel", b"[1]"))
        return Event("accepted", call.payload, seq=9)

    declare("mirror", mirror)
    served = await grpc_to()
    expected = [
        {"event": "restarted", "data": {"attempt": 2}, "seq": 0},
        {"event": "novel", "data": [1]},
        {"event": "accepted", "data": {"agent": "sample", "task": "t", "after": 2**70}, "seq": 9},
    ]
    given = pb.Call(op="mirror", agent="sample", task="t", params_json=json.dumps({"after": 2**70}))
    streamed = [event_frame(event) async for event in served.stub.InvokeStream(given)]
    assert streamed == [{"id": None, **frame} for frame in expected]
    opened = await (await served.session()).open(op="mirror", task="t", after=2**70)
    assert await opened.rest() == [{"id": opened.id, **frame} for frame in expected]


async def test_unreadable_messages_name_the_cause(grpc_to):
    served = await grpc_to()
    invoke = served.channel.unary_unary(f"/{codec.SERVICE}/Invoke")
    assert "agentserve.v1.Call" in (await failure(invoke(b"\xff\xff")))[1]["detail"]
    latin = field(2, b"text") + field(3, b'{"value":"\xe9"}')
    assert "UTF-8" in (await failure(invoke(latin)))[1]["detail"]

    wire = await served.session()
    waiting = await wire.open("wait")
    await wire.write(b"\xff\xff")
    assert "agentserve.v1.Requests" in (await wire.strays.next())["detail"]
    await wire.write(pb.Requests(requests=[pb.Request(id=waiting.id, cancel=False)]).SerializeToString())
    assert (await waiting.next())["event"] == "rejected"
    bad, good = wire.expect("bad"), wire.expect("good")
    neighbour = pb.Requests(requests=[pb.Request(id="good", call=call("add", a=1))]).SerializeToString()
    await wire.write(field(1, field(1, b"bad") + field(2, latin)) + neighbour)
    served.probe.release.set()
    assert "UTF-8" in (await bad.last())["detail"]
    assert [(await each.last())["data"] for each in (good, waiting)] == [1, "released"]


async def test_a_batch_is_answered_in_few_messages_even_after_a_half_close(grpc_to):
    stub = (await grpc_to()).stub
    requests = [pb.Request(id=str(number), call=call("add", a=number)) for number in range(1000)]
    requests.append(pb.Request(id="unended", call=call("total")))
    batches = [batch async for batch in stub.Session([pb.Requests(requests=requests)])]
    events = {event.id: event for batch in batches for event in batch.events}
    assert events.pop("unended").error.code == "malformed"
    assert {name: event.result_json for name, event in events.items()} == {
        str(n): str(n) for n in range(1000)
    }
    assert len(batches) < 20


async def test_a_burst_of_rpcs_is_all_answered(grpc_to):
    stub = (await grpc_to()).stub
    answers = await asyncio.gather(*(result(stub.Invoke(call("add", a=number))) for number in range(400)))
    assert answers == list(range(400))


async def test_a_task_is_submitted_read_and_watched_without_a_session(grpc_to):
    stub = (await grpc_to()).stub
    task = json.loads((await stub.Invoke(call("count", {"prefer": "respond-async"}, to=2))).accepted_json)[
        "id"
    ]
    events = [event async for event in stub.InvokeStream(pb.Call(op="task.watch", task=task))]
    chunks = [event for event in events if event.HasField("chunk_json")]
    assert [event.chunk_json for event in chunks] == ["0", "1"]
    resumed = pb.Call(op="task.watch", task=task, params_json=json.dumps({"after": chunks[0].seq}))
    assert await stub.InvokeStream(resumed).read() == chunks[1]
    assert (await result(stub.Invoke(pb.Call(op="task.get", task=task))))["status"] == "succeeded"


async def test_a_signal_and_a_schedule_need_no_session(serve, stack):
    channel = await stack.enter_async_context(channel_to(await serve(refunds.shop())))
    invoke = channel.unary_unary(
        "/agentserve.v1.AgentService/Invoke", pb.Call.SerializeToString, pb.Event.FromString
    )

    def send(who, operands, **fields):
        return invoke(
            pb.Call(meta={"authorization": f"Bearer {who}"}, params_json=json.dumps(operands), **fields)
        )

    task = json.loads((await send("ann", {}, skill="collect")).accepted_json)["id"]
    assert await result(send("bank", {"name": "paid", "data": 5}, op="task.signal", task=task)) is None
    made = await result(
        send("ann", {"params": {"top": 2}, "every": 3600}, op="schedule.create", skill="digest")
    )
    assert await result(send("ann", {"schedule": made["id"]}, op="schedule.get")) == made


async def test_the_client_takes_a_bare_internal_status_for_a_lost_connection(make_client, stack):
    async def reset(requests, context):
        await context.read()
        await context.abort(grpc.StatusCode.INTERNAL, "Received RST_STREAM with error code 2")

    server, methods = grpc.aio.server(), {"Session": grpc.stream_stream_rpc_method_handler(reset)}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("agentserve.v1.AgentService", methods)]
    )
    url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    stack.push_async_callback(server.stop, None)
    skills = [{"id": "work", "name": "Work", "description": "Works."}]
    descriptor = {"name": "a", "version": "1.0.0", "skills": skills, "transport": {"grpc": url}}
    with pytest.raises(Unreachable, match="may have run"):
        await (await make_client(static={"agent://a": descriptor})).call("agent://a/work")
