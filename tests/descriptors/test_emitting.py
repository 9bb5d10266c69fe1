"""A skill that has both chunks and a result, as it is described and as gRPC and HTTP answer it."""

import json
from collections.abc import AsyncIterator
from typing import Any

import jsonschema
import pytest
from openapi_spec_validator import OpenAPIV31SpecValidator

from agentserve import Agent, Context, DefinitionError, skill
from agentserve.core.calls import Event
from agentserve.core.definition.catalog import Catalog
from agentserve.descriptors.reading.validation import validate
from agentserve.transports.grpc import agent_pb2 as pb
from agentserve.transports.grpc.agent_pb2_grpc import AgentServiceStub
from tests.support.emitting import CASES, shop
from tests.support.grpc_calls import call, result


@pytest.fixture
def typed(serve, typed_client):
    async def start(agent):
        client = await typed_client(await serve(agent, no_tls=True), agent)
        return client, client.types

    return start


async def choices(rpc):
    return [(name := each.WhichOneof("output"), name and getattr(each, name)) async for each in rpc]


async def test_typed_responses_carry_a_chunk_or_the_result(typed):
    client, t = await typed(shop())
    for metadata in ([], [("prefer", "respond-async")], [("prefer", "respond-async, wait=20")]):
        for name in ("Buy", "BuySync", "BuyTask"):
            for params, chunks, value in CASES:
                request = getattr(t, f"{name}Request")(**params)
                *first, (last, box) = await choices(getattr(client, name)(request, metadata=metadata))
                assert (first, last) == ([("chunk", chunk) for chunk in chunks], "result")
                assert ({"total": box.value.total} if box.HasField("value") else None) == value
    for _ in range(2):
        rpc = client.Run(t.RunRequest(), metadata=[("idempotency-key", "k")])
        assert await choices(rpc) == [("chunk", 1), ("result", "run 1")]
    rpc = client.Total(iter([t.TotalRequest(numbers=[0, 0])]))
    assert await choices(rpc) == [("chunk", 0), ("chunk", 0), ("result", 0)]
    assert await choices(client.Flood(t.FloodRequest(times=1))) == [("chunk_json", json.dumps("x" * 1000))]


async def test_typed_lists_json_and_restarts(typed):
    def restarting(handler):
        async def handle(call, emit):
            outcome = await handler(call, emit)
            await emit(Event("restarted"))
            return outcome

        return handle

    @skill(chunks=list[int], idempotent=True)
    async def rows(ctx: Context) -> Any:
        await ctx.emit([])
        await ctx.emit([1])

    client, t = await typed(Agent("a", skills=[rows], middleware=[restarting]))
    empty, one, last = [each async for each in client.Rows(t.RowsRequest())]
    assert (empty.HasField("chunk"), empty.chunk.value, one.chunk.value) == (True, [], [1])
    assert (last.result_json, one.restarted, last.restarted) == ("null", False, True)
    numbers = {field.name: field.number for field in t.RowsResponse.DESCRIPTOR.fields}
    assert numbers == {"chunk": 1, "restarted": 4, "result_json": 6}


async def test_the_generic_grpc_methods(typed):
    stub = AgentServiceStub((await typed(shop()))[0].channel)
    assert await result(stub.Invoke(call("run"))) == "run 1"
    events = [(each.chunk_json, each.result_json) async for each in stub.InvokeStream(call("run"))]
    assert events == [("2", ""), ("", '"run 2"')]
    requests = [pb.Request(call=call("total")), pb.Request(input_json="1"), pb.Request(input_json="2")]
    assert await result(stub.InvokeWithInput(iter(requests))) == 3


async def test_openapi_holds_each_frame_to_its_own_schema(web):
    http = await web(shop())
    document = (await http.get("/shop/openapi.json")).json()
    assert list(OpenAPIV31SpecValidator(document).iter_errors()) == []
    content = document["paths"]["/shop/buy"]["post"]["responses"]["200"]["content"]
    schema = content["application/x-ndjson"]["x-itemSchema"] | {"components": document["components"]}
    fits = jsonschema.Draft202012Validator(schema).is_valid
    frames = [{"event": "chunk", "data": "a"}, {"event": "result", "data": {"total": 1}}]
    lines = (await http.post("/shop/buy", json={"words": ["a"]})).text.splitlines()
    assert list(map(json.loads, lines)) == frames
    events = await http.post("/shop/buy", json={"words": ["a"]}, headers={"accept": "text/event-stream"})
    assert [json.loads(line[5:]) for line in events.text.splitlines() if line.startswith("data:")] == frames
    assert all(map(fits, [*frames, {"event": "heartbeat"}]))
    assert not fits({"event": "chunk", "data": {"total": 1}})
    assert not fits({"event": "result", "data": "a"})


async def test_the_descriptor_has_both_schemas(web):
    descriptor = (await (await web(shop())).get("/shop/agent.json")).json()
    assert validate(descriptor) == []
    entry = next(entry for entry in descriptor["skills"] if entry["id"] == "run")
    assert (entry["streaming"], entry["output"]) == (True, {"type": "string"})
    assert entry["x-agentserve"]["chunks"] == {"schema": {"type": "integer"}}


def test_contradictions_stop_start_up():
    @skill(chunks=str, content_types={"produces": ["text/csv"]})
    async def table() -> str: ...

    @skill(chunks=str)
    async def words() -> AsyncIterator[str]:
        yield "a"

    with pytest.raises(
        DefinitionError, match=r"'table'.* produces text/csv.* emit nothing\. Remove chunks=\.$"
    ):
        Catalog(Agent("a", skills=[table]))
    with pytest.raises(DefinitionError, match=r"'words'.* the function yields.* Remove chunks=\.$"):
        Catalog(Agent("a", skills=[words]))
