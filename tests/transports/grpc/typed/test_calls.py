"""Calls to the typed services, by clients that protoc made."""

import asyncio
import functools
import json
import math
import subprocess
import sys
import threading
from collections.abc import AsyncIterator

import grpc
import pytest
from google.protobuf import json_format
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from agentserve import Agent, APIKeys, Context, skill
from agentserve.core.calls import Event
from agentserve.descriptors.proto import types as proto_types
from agentserve.transports.grpc import agent_pb2 as pb
from agentserve.transports.grpc.agent_pb2_grpc import AgentServiceStub
from tests.support.grpc_calls import bare_failure, call, failure, result
from tests.support.varied import Node, Record, varied_agent
from tests.support.waiting import LONG, expire_calls, until

KEY = "k" * 40
WITH_KEY = [("x-api-key", KEY)]

GENERATED_CLIENT = """
import sys, urllib.request
import grpc
from grpc_tools import protoc

with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sys.argv[1]) as response:
    open("agent.proto", "wb").write(response.read())
assert protoc.main(["protoc", "-I.", "--python_out=.", "--grpc_python_out=.", "agent.proto"]) == 0
import agent_pb2, agent_pb2_grpc

with grpc.insecure_channel(sys.argv[2], [("grpc.enable_http_proxy", 0)]) as channel:
    stub = agent_pb2_grpc.VariedStub(channel)
    print(stub.Add(agent_pb2.AddRequest(a=2, b=3)).result)
    print([response.chunk for response in stub.Count(agent_pb2.CountRequest(to=3))])
"""


@pytest.fixture
def typed(serve, typed_client):
    async def start(agent=None, **settings):
        agent = agent or varied_agent()
        server = await serve(agent, **({"no_tls": True} | settings))
        client = await typed_client(server, agent)
        client.server, client.plain = server, AgentServiceStub(client.channel)
        return client, client.types

    return start


async def test_a_client_generated_from_the_published_file_calls_a_unary_and_a_streaming_skill(
    serve, tmp_path
):
    addresses = (await serve(varied_agent(), no_tls=True)).addresses
    targets = [f"{addresses.http}/varied/agent.proto", addresses.grpc.removeprefix("grpc://")]
    command = [sys.executable, "-c", GENERATED_CLIENT, *targets]
    output = await asyncio.to_thread(subprocess.check_output, command, cwd=tmp_path, text=True, timeout=60)
    assert output.splitlines() == ["5", "[0, 1, 2]"]


async def test_the_four_shapes(typed):
    client, t = await typed()
    assert (await client.Add(t.AddRequest(a=1))).result == 11
    assert (await client.Add(t.AddRequest(a=0, b=0))).result == 0
    assert await client.Ping(t.PingRequest()) == t.PingResponse()
    assert [each.chunk async for each in client.Count(t.CountRequest(to=3))] == [0, 1, 2]
    assert [each async for each in client.Count(t.CountRequest(to=0))] == []
    requests = [t.TotalRequest(start=100), t.TotalRequest(numbers=[1, 2]), t.TotalRequest(numbers=[3])]
    assert (await client.Total(iter(requests))).result == 106
    assert (await client.Total(iter([]))).result == 0
    both = client.Shout()
    for request, expected in [
        (t.ShoutRequest(suffix="!", lines=["a"]), "A!"),
        (t.ShoutRequest(lines=["b"]), "B!"),
    ]:
        await both.write(request)
        assert (await both.read()).chunk == expected
    await both.done_writing()
    assert await both.code() is grpc.StatusCode.OK


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({}, {}),
        ({"count": 0, "ratio": 0, "on": False, "text": ""}, ...),
        ({"count": -(2**63), "unsigned": 2**64 - 1, "ratio": 1e300, "text": "é\u2028\0"}, ...),
        ({"blob": "AP/+", "tone": "TONE_VERY_CASUAL"}, {"blob": b"\0\xff\xfe", "tone": "very casual"}),
        (
            {"limit_null": True, "tags_empty": True, "maybe_empty": True},
            {"limit": None, "tags": [], "maybe": []},
        ),
        (
            {"limit": 0, "note": "", "tags": ["a"], "maybe": [0], "scores": {"": 1.5}, "day": "2030-01-31"},
            ...,
        ),
        ({"grid": [{"value": [1]}, {}], "gaps": [{}, {"value": 0}]}, {"grid": [[1], []], "gaps": [None, 0]}),
        ({"groups": {"a": {"value": ["TONE_FORMAL"]}, "b": {}}}, {"groups": {"a": ["formal"], "b": []}}),
        ({"tree": {"name": "a", "children": [{"name": "b", "parent": {"name": ""}}]}}, ...),
        ({"trees": {"oak": {"name": "a"}}}, ...),
        ({"loose": {"known": 1, "extra_json": '{"x":[1]}'}}, {"loose": {"known": 1, "x": [1]}}),
        ({"huge_json": str(2**70 + 1), "either_json": '"5"'}, {"huge": 2**70 + 1, "either": "5"}),
        ({"pet_json": '{"kind":"dog"}', "pair_json": '[1,"a"]'}, {"pet": {"kind": "dog"}, "pair": (1, "a")}),
    ],
)
async def test_a_value_means_what_it_does_in_json_and_comes_back_the_same(typed, sent, meant):
    seen = []

    @skill
    async def echo(record: Record) -> Record:
        seen.append(record)
        return record

    client, t = await typed(Agent("a", skills=[echo]))
    returned = (await client.Echo(json_format.ParseDict({"record": sent}, t.EchoRequest()))).result
    await client.Echo(t.EchoRequest(record=returned))
    assert seen == [Record(**(sent if meant is ... else meant))] * 2


async def test_null_and_empty_results_differ_and_further_parameters_travel(typed):
    client, t = await typed()
    assert await client.Find(t.FindRequest(query="")) == t.FindResponse()
    assert (await client.Find(t.FindRequest(query="", tags_empty=True))).result_empty
    assert dict((await client.Wipe(t.WipeRequest(extra_json='{"x": 1}'))).result) == {"x": 1}


async def test_a_decimal_is_a_string_and_keeps_every_digit(typed):
    client, t = await typed()
    assert (
        await client.Price(t.PriceRequest(amount="0.100000000000000000010"))
    ).result == "0.100000000000000000010"


async def test_bad_input_is_refused_by_its_pointer(typed):
    client, t = await typed()
    for record, pointer in [
        ({"ratio": math.nan}, "/record/ratio"),
        ({"tone": 0}, "/record/tone"),
        ({"groups": {"a": {"value": [5]}}}, "/record/groups/a/0"),
        ({"anything_json": '1, "count": 2'}, "/record/anything"),
        ({"limit": 1, "limit_null": True}, "/record/limit"),
        ({"loose": {"extra_json": '{"known": 1}'}}, "/record/loose"),
        ({"tree": {}}, "/record/tree/name"),
    ]:
        code, problem = await failure(client.Echo(t.EchoRequest(record=record)))
        assert (code, problem["errors"][0]["pointer"]) == ("INVALID_ARGUMENT", pointer)
    raw = client.channel.unary_unary(f"/{client.service}/Add")
    assert (await failure(raw(b"\xff")))[1]["code"] == "malformed"
    assert (
        "no field 1" in (await failure(raw(t.AddRequest(a=1).SerializeToString() + b"\x08\x01")))[1]["detail"]
    )
    late = client.Total(iter([t.TotalRequest(), t.TotalRequest(start=1)]))
    assert "Only the first message" in (await failure(late))[1]["detail"]
    missing = client.channel.unary_unary(f"/{client.service}/Ad")(b"")
    assert "Did you mean 'Add'?" in (await failure(missing))[1]["detail"]
    assert (
        await bare_failure(client.channel.unary_unary("/agents.other.v1.Other/Add")(b"")) == "UNIMPLEMENTED"
    )


async def test_problems_are_those_of_the_plain_service(typed):
    client, t = await typed(max_message=2000)
    ours, theirs = await failure(client.Add(t.AddRequest())), await failure(client.plain.Invoke(call("add")))
    assert (ours[0], ours[1] | {"instance": ""}) == (theirs[0], theirs[1] | {"instance": ""})
    assert (await failure(client.Flip(t.FlipRequest(image=b"x" * 3000))))[1]["code"] == "too-large"
    stream = client.Count(t.CountRequest(to=2, fail=True))
    assert [(await stream.read()).chunk for _ in range(2)] == [0, 1]
    assert (await failure(stream))[1]["code"] == "broke"


async def test_an_integer_beyond_int64_is_refused_and_never_wrapped(typed):
    client, t = await typed()
    assert (await client.Add(t.AddRequest(a=2**63 - 2, b=1))).result == 2**63 - 1
    code, problem = await failure(client.Add(t.AddRequest(a=2**63 - 1, b=1)))
    assert code == "INTERNAL" and "does not fit int64" in problem["detail"]


async def test_metadata_deadlines_and_trailers(typed):
    begun, ended = [], []

    @skill(rate_limit="100/minute")
    async def look(ctx: Context, hang: bool = False) -> str:
        begun.append(hang)
        try:
            await (asyncio.Event().wait() if hang else asyncio.sleep(0))
        finally:
            ended.append(hang)
        return f"{ctx.transport} {ctx.meta['x-note']} {ctx.deadline is not None}"

    client, t = await typed(Agent("a", skills=[look]))
    rpc = client.Look(t.LookRequest(), metadata=[("x-note", "hi")], timeout=60)
    assert (await rpc).result == "grpc hi True"
    assert "ratelimit" in await rpc.trailing_metadata()
    rpc = client.Look(t.LookRequest(hang=True), timeout=LONG)
    await until(lambda: begun == [False, True])
    expire_calls(client.server, LONG + 10)  # gRPC rounds a timeout up
    assert await bare_failure(rpc) == "DEADLINE_EXCEEDED"
    await until(lambda: ended == [False, True])


async def test_a_cancel_does_not_pass_for_the_end_of_the_input(typed):
    begun, ended, completed = [], [], []

    @skill
    async def relay(items: AsyncIterator[int], reply: bool) -> AsyncIterator[int]:
        try:
            async for item in items:
                begun.append(item)
                if reply:
                    yield item
            completed.append(reply)
        finally:
            ended.append(reply)

    client, t = await typed(Agent("a", skills=[relay]))

    async def cancel_calls(first):
        for turn in range(first, first + 40):
            rpc, reply = client.Relay(), turn % 8 > 0  # before its first reply, a call has sent no headers
            await rpc.write(t.RelayRequest(items=[turn], reply=reply))
            await (rpc.read() if reply else until(lambda turn=turn: turn in begun))
            rpc.cancel()

    await asyncio.gather(*map(cancel_calls, range(0, 320, 40)))
    await until(lambda: len(ended) == 320)
    assert completed == []


async def test_a_skill_that_stops_reading_is_answered_and_leaves_nothing_running(typed):
    @skill
    async def first(items: AsyncIterator[int]) -> int:
        return await anext(items)

    client, t = await typed(Agent("a", skills=[first]))
    for _ in range(20):
        rpc = client.First()
        await rpc.write(t.FirstRequest(items=[4, 5]))
        assert (await rpc).result == 4
    await until(lambda: not any("TypedCall" in repr(task.get_coro()) for task in asyncio.all_tasks()))


async def test_a_reader_that_stalls_is_dropped(typed):
    closed = []

    @skill
    async def flood() -> AsyncIterator[str]:
        try:
            while True:
                yield "x" * 500_000
        finally:
            closed.append(True)

    client, t = await typed(Agent("a", skills=[flood]), stall_timeout=0.3)
    rpc = client.Flood(t.FloodRequest())
    await until(lambda: closed)
    with pytest.raises(grpc.RpcError):
        [each async for each in rpc]
    assert await rpc.code() is grpc.StatusCode.DEADLINE_EXCEEDED


async def test_a_task_is_followed_to_its_typed_result_through_a_question(typed):
    client, t = await typed(varied_agent(auth=APIKeys({KEY: "owner", "o" * 40: "other"})))
    assert (await client.Review(t.ReviewRequest(text="x"), metadata=WITH_KEY)).result.name == "x"
    rpc = client.Review(t.ReviewRequest(text="ask me"), metadata=WITH_KEY)
    task = (await rpc.initial_metadata())["task-id"]
    _, problem = await failure(rpc)
    assert (problem["code"], problem["task"]) == ("input-required", task)
    answer = json.dumps({"question": problem["question"]["id"], "data": "formal"})
    await client.plain.Invoke(pb.Call(op="task.answer", task=task, params_json=answer), metadata=WITH_KEY)
    again = [*WITH_KEY, ("task-id", task)]
    assert (await client.Review(t.ReviewRequest(), metadata=again)).result.name == "formal"
    assert (await failure(client.Add(t.AddRequest(), metadata=again)))[1]["code"] == "task-not-found"
    stranger = client.Review(t.ReviewRequest(), metadata=[("x-api-key", "o" * 40), ("task-id", task)])
    assert (await failure(stranger))[1]["code"] == "task-not-found"


async def test_a_stream_runs_as_a_task_on_request_and_outlives_its_caller(typed):
    go_on = asyncio.Event()

    @skill
    async def slow() -> AsyncIterator[int]:
        yield 1
        await go_on.wait()
        yield 2

    client, t = await typed(Agent("a", skills=[slow]))
    rpc = client.Slow(t.SlowRequest(), metadata=[("prefer", "respond-async")])
    task = (await rpc.initial_metadata())["task-id"]
    rpc.cancel()
    go_on.set()
    assert [each.chunk async for each in client.Slow(t.SlowRequest(), metadata=[("task-id", task)])] == [1, 2]
    assert (await result(client.plain.Invoke(pb.Call(op="task.get", task=task))))["status"] == "succeeded"


async def test_a_restart_is_marked_on_the_next_message(typed):
    def restarting(handler):
        async def handle(call, emit):
            for _ in range(2):
                outcome = await handler(call, emit)
                await emit(Event("restarted"))
            return outcome

        return handle

    @skill(idempotent=True)
    async def one() -> AsyncIterator[int]:
        yield 1

    client, t = await typed(Agent("a", skills=[one], middleware=[restarting]))
    responses = [(each.chunk, each.restarted) async for each in client.One(t.OneRequest())]
    assert responses == [(1, False), (1, True), (0, True)]


async def test_a_question_outside_a_task_needs_one(typed):
    @skill
    async def curious(ctx: Context) -> str:
        return await ctx.ask("Why?", str)

    client, t = await typed(Agent("a", skills=[curious]))
    assert "respond-async" in (await failure(client.Curious(t.CuriousRequest())))[1]["detail"]


async def test_each_version_has_its_own_service(serve, typed_client):
    def versioned(version):
        async def which() -> str:
            return version

        return Agent("a", version=version, skills=[which])

    agents = [versioned(version) for version in ("1.0.0", "1.1.0", "2.0.0")]
    client = await typed_client(await serve(agents, no_tls=True), agents[0])
    for package, expected in [("v1", "1.1.0"), ("v1_0_0", "1.0.0"), ("v2_0_0", "2.0.0"), ("v2", "2.0.0")]:
        rpc = client.channel.unary_unary(f"/agents.a.{package}.A/Which")(
            b"", metadata=[("x-agent-version", "2")]
        )
        assert client.types.WhichResponse.FromString(await rpc).result == expected


@pytest.mark.parametrize("first", ["call", "reflection", "proto"])
async def test_other_calls_are_served_while_a_typed_service_is_built_once(typed, monkeypatch, first):
    client, types = await typed()
    reflection = reflection_pb2_grpc.ServerReflectionStub(client.channel).ServerReflectionInfo
    symbol = reflection_pb2.ServerReflectionRequest(file_containing_symbol=client.service)
    builder, builds, may_end = proto_types._Builder, [], threading.Event()

    def slow_builder(agent):
        builds.append(threading.current_thread())
        assert builds[-1] is not threading.main_thread()
        may_end.wait()
        return builder(agent)

    async def ask():
        if first == "call":
            return (await client.Add(types.AddRequest(a=2, b=3))).result == 5
        if first == "reflection":
            return (await reflection(iter([symbol])).read()).HasField("file_descriptor_response")
        return "rpc Add(" in (await client.plain.Invoke(pb.Call(op="proto"))).result_json

    monkeypatch.setattr(proto_types, "_Builder", slow_builder)
    impatient, *patient = (asyncio.create_task(ask()) for _ in range(3))
    try:
        await until(lambda: builds)
        assert await result(client.plain.Invoke(call("add", a=1, b=2))) == 3
        assert not any(asking.done() for asking in patient)
        if first == "call":
            impatient.cancel()
    finally:
        may_end.set()
    assert await asyncio.gather(*patient) == [True, True]
    await asyncio.wait([impatient])
    assert len(builds) == 1


async def test_a_private_agent_answers_only_its_callers_and_is_not_in_reflection(serve, typed_client):
    async def add(a: int) -> int:
        return a

    secret = Agent("secret", private=True, auth=APIKeys({KEY: "owner"}), skills=[add])
    server = await serve(
        [secret, varied_agent(), Agent("own", tenant="acme", auth=secret.auth, skills=[add])], no_tls=True
    )
    seen = []
    server.runtime.dispatcher.observers.append(
        lambda call, event: seen.append(event.problem and event.problem.code)
    )
    client = await typed_client(server, secret)
    assert (await client.Add(client.types.AddRequest(a=4), metadata=WITH_KEY)).result == 4
    for method, body in [("Add", b""), ("Add", b"\xff"), ("Ad", b"")]:
        refused = client.channel.unary_unary(f"/{client.service}/{method}")(body)
        assert (await failure(refused))[0] == "UNAUTHENTICATED"
    assert seen == [None, *["unauthenticated"] * 3], "the audit log and the metrics would miss a refusal"

    async def reflect(**request):
        stub = reflection_pb2_grpc.ServerReflectionStub(client.channel)
        return await stub.ServerReflectionInfo(
            iter([reflection_pb2.ServerReflectionRequest(**request)])
        ).read()

    listed = [each.name for each in (await reflect(list_services="")).list_services_response.service]
    assert [name for name in listed if name.startswith(("agents.", "tenants."))] == [
        "agents.varied.v1.Varied"
    ]
    for request, found in [
        ({"file_containing_symbol": client.service}, False),
        ({"file_by_filename": "agents/secret/v0/agent.proto"}, False),
        ({"file_by_filename": "agents/varied/v1/agent.proto"}, True),
        ({"file_containing_symbol": "tenants.acme.own.v0.Own"}, True),
    ]:
        assert (await reflect(**request)).HasField("file_descriptor_response") == found, request
    check = health_pb2_grpc.HealthStub(client.channel).Check
    assert (await check(health_pb2.HealthCheckRequest(service="agents.varied.v1.Varied"))).status == 1
    assert await bare_failure(check(health_pb2.HealthCheckRequest(service=client.service))) == "NOT_FOUND"
    assert (await failure(AgentServiceStub(client.channel).Invoke(pb.Call(op="proto", agent="secret"))))[
        0
    ] == ("UNAUTHENTICATED")


async def test_a_collision_stops_only_the_typed_service(grpc_to, monkeypatch):
    monkeypatch.setattr("agentserve.descriptors.proto.names.field_number", lambda name: 20_000)
    served = await grpc_to(varied_agent())
    _, problem = await failure(served.channel.unary_unary("/agents.varied.v1.Varied/Add")(b""))
    assert problem["code"] == "proto-number-collision"
    assert await result(served.stub.Invoke(call("add", a=1))) == 11


async def test_an_output_too_deep_to_convert_is_not_blamed_on_the_caller(typed):
    @skill
    async def deep() -> Node:
        return functools.reduce(lambda node, _: Node(name="", parent=node), range(220), None)

    client, t = await typed(Agent("a", skills=[deep]))
    code, problem = await failure(client.Deep(t.DeepRequest()))
    assert code == "INTERNAL" and "nested too deeply" in problem["detail"]
