"""Invocations and batches of a skill that has both chunks and a result."""

import json

import pytest

from tests.support.emitting import CASES, LONG, SHORT_LOG, shop
from tests.support.fixtures.registry import ADMIN, record

INPUTS, RESULTS = [params for params, _, _ in CASES], [result for _, _, result in CASES]


@pytest.fixture
def gateway(registry, serve):
    async def start(path="", **settings):
        url = (await serve(shop(), a2a=True, no_tls=True, no_grpc=True, **settings)).addresses.http
        http = await registry()
        (http.entry,) = (await http.post("/agents", json={"url": url + path}, headers=ADMIN)).json()["agents"]
        http.invoke, http.upstream = http.entry["registry"]["invoke"], url
        return http

    return start


@pytest.mark.parametrize("through_gateway", [False, True])
async def test_an_invocation_streams_and_a_batch_has_the_results(web, gateway, through_gateway):
    http = await (gateway() if through_gateway else web(shop()))
    invoke = http.invoke if through_gateway else "/agents/shop/invoke"
    for params, chunks, result in CASES:
        lines = (await http.post(f"{invoke}?operation=buy", json=params)).text.splitlines()
        frames = [
            (one["event"], one["data"]) for one in map(json.loads, lines) if one["event"] != "heartbeat"
        ]
        assert frames == [*(("chunk", chunk) for chunk in chunks), ("result", result)]
    assert (await http.post(f"{invoke}?operation=buy", json=INPUTS)).json() == RESULTS
    waited = await http.post(f"{invoke}?operation=buy_task", json=INPUTS, headers={"prefer": "wait=20"})
    assert waited.json() == RESULTS
    assert (await http.post(f"{invoke}?operation=flood", json=[{"times": 1}])).json() == [None]
    assert (await http.post(f"{invoke}?operation=count", json=[{"to": 0}, {"to": 2}])).json() == [[], [0, 1]]


async def test_chunks_take_no_room_in_a_batch(web):
    http = await web(shop(), max_message=20_000)
    assert (await http.post("/agents/shop/invoke?operation=flood", json=[{"times": 30}])).json() == [None]


async def test_a_record_has_both_schemas_and_a_bare_one_still_gets_the_result(gateway):
    http = await gateway()
    run = next(operation for operation in http.entry["operations"] if operation["name"] == "run")
    assert (run["chunk_schema"], run["output_schema"]) == ({"type": "integer"}, {"type": "string"})
    await http.post("/agents", json=record("bare", endpoint=f"{http.upstream}/shop/run"), headers=ADMIN)
    assert (await http.post("/agents/bare/invoke", json=[{}])).json() == ["run 1"]


async def test_by_an_a2a_card_the_answer_is_the_result(gateway):
    http = await gateway("/.well-known/agent-card.json", **SHORT_LOG)
    for skill in ("buy", "buy_message"):
        assert (await http.post(f"{http.invoke}?operation={skill}", json=INPUTS)).json() == RESULTS
    long = await http.post(f"{http.invoke}?operation=buy", json=[LONG, LONG | {"paid": False}])
    assert long.json() == [{"total": 30}, None]
