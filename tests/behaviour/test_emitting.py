"""Skills with `chunks=`: every chunk once, then the result."""

import pytest

from tests.support.emitting import BUYERS, CASES, shop


@pytest.fixture
async def outputs(wire_to):
    """A call's chunks and outcome, from its task's log if it is accepted as one."""
    wire = await wire_to(shop())

    async def collect(skill, params=None, **options):
        frames = await (await wire.open(skill, params, agent="shop", **options)).rest()
        if frames[-1]["event"] == "accepted":
            frames += await (
                await wire.open(agent="shop", op="task.watch", task=frames[-1]["data"]["id"])
            ).rest()
        return [
            (frame["event"], frame.get("data", frame.get("code")))
            for frame in frames
            if frame["event"] not in ("accepted", "status")
        ]

    return collect


async def test_chunks_then_the_result_directly_and_as_a_task(outputs):
    for meta in ({}, {"prefer": "respond-async"}, {"prefer": "respond-async, wait=20"}):
        for skill in BUYERS:
            for params, chunks, result in CASES:
                expected = [*(("chunk", chunk) for chunk in chunks), ("result", result)]
                assert await outputs(skill, params, meta=meta) == expected, (skill, meta)


async def test_a_repeated_key_gets_the_first_chunks_and_result(outputs):
    ways = [{}, {"prefer": "respond-async"}, {"prefer": "respond-async, wait=20"}]
    for number, first in enumerate(ways, 1):
        for meta in (first, *ways):
            seen = await outputs("run", meta={"idempotency-key": f"key-{number}", **meta})
            assert seen == [("chunk", number), ("result", f"run {number}")], (first, meta)


async def test_an_error_takes_the_place_of_the_result(outputs):
    assert await outputs("run", {"fail": True}) == [("chunk", 1), ("error", "sold-out")]


async def test_with_an_input_stream(outputs):
    assert await outputs("total", inputs=[1, 2]) == [("chunk", 1), ("chunk", 3), ("result", 3)]
