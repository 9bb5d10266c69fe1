"""A caller that keeps to its credit, with more input than the server holds in memory."""

import asyncio
from collections.abc import AsyncIterator

import pytest

from agentserve import Agent
from agentserve.core import input_queue

pytestmark = [pytest.mark.raw_frames, pytest.mark.two_way]


@pytest.fixture
def held():
    agent, release = Agent("sample"), asyncio.Event()

    @agent.skill
    async def gather(items: AsyncIterator[str]) -> list[int]:
        await release.wait()
        return [int(item) async for item in items]

    @agent.skill
    async def wait() -> None:
        await release.wait()

    @agent.skill
    async def ping() -> str:
        return "pong"

    return agent, release


async def fill(wire, window, padding):
    await wire.open("wait")
    call = await wire.open("gather", meta={"window": str(window)})
    for number in range(window):
        await call.send("input", data=str(number).ljust(padding))
    return call


async def test_it_loses_nothing_and_blocks_no_other_call(wire_to, held):
    wire = await wire_to(held[0], max_message=2000)
    call = await fill(wire, window=20, padding=1500)
    assert await wire.result("ping") == "pong"
    held[1].set()
    credit = 0
    for number in range(20, 60):
        while not credit:
            frame = await call.next(skip=("opened",))
            assert frame["event"] == "credit"
            credit = frame["data"]
        await call.send("input", data=str(number).ljust(1500))
        credit -= 1
    await call.send("end")
    assert (await call.last())["data"] == list(range(60))


@pytest.mark.only_on("unix")
async def test_a_window_of_more_items_than_memory_takes(wire_to, held):
    wire = await wire_to(held[0])
    call = await fill(wire, window=1500, padding=0)
    await call.send("end")
    assert await wire.result("ping") == "pong"
    held[1].set()
    assert (await call.last())["data"] == list(range(1500))


@pytest.mark.only_on("unix")
async def test_the_disk_is_bounded_and_given_back(serve, connect, held, monkeypatch):
    monkeypatch.setattr(input_queue, "_MOST_ON_DISK", 5000)
    server = await serve(held[0], max_message=2000)
    wire = await connect(server)
    refusal = await (await fill(wire, window=20, padding=1500)).last()
    assert (refusal["code"], "smaller meta.window" in refusal["detail"]) == ("too-large", True)
    cancelled = await fill(wire, window=8, padding=1500)
    await wire.result("ping")
    assert server.runtime.dispatcher.resources.disk.left < 5000
    await cancelled.send("cancel")
    assert (await cancelled.last())["code"] == "cancelled"
    assert server.runtime.dispatcher.resources.disk.left == 5000
