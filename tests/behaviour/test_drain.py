import asyncio

import pytest

from agentserve import Agent, Context
from tests.support.sample import sample_agent
from tests.support.waiting import until

pytestmark = pytest.mark.raw_frames


def shut_down(server):
    return asyncio.create_task(server.__aexit__(None, None, None))


async def test_calls_in_flight_finish_before_teardown(wire_to, probe):
    def lifespan():
        yield
        probe.log.append("torn down")

    wire = await wire_to(sample_agent(probe, lifespan=lifespan), grace=60)
    dispatcher = wire.server.runtime.dispatcher
    unary, stream = await wire.open("wait"), await wire.open("trickle")
    await until(lambda: dispatcher.in_flight == 2)
    stopping = shut_down(wire.server)
    await until(lambda: dispatcher.draining)
    probe.release.set()
    assert (await unary.last())["data"] == "released"
    assert [frame["data"] for frame in await stream.rest()] == ["first", "second", None]
    await stopping
    assert probe.log == ["waiting", "cleaned up", "cleaned up", "torn down"]


async def test_a_call_that_outlasts_the_grace_is_told(wire, probe):
    call = await wire.open("wait")
    await until(lambda: probe.log)
    await shut_down(wire.server)
    assert (await call.last())["code"] == "interrupted"
    assert probe.log == ["waiting", "cleaned up"]


@pytest.mark.only_on("websocket", "unix")
async def test_an_open_connection_gets_no_new_calls_in(wire_to, sample, probe):
    wire = await wire_to(sample, grace=60)
    dispatcher = wire.server.runtime.dispatcher
    await wire.open("wait")
    await until(lambda: probe.log)
    stopping = shut_down(wire.server)
    await until(lambda: dispatcher.draining)
    assert (await wire.problem("add", {"a": 1}))["status"] == 503
    probe.release.set()
    await stopping


@pytest.mark.only_on("unix")
async def test_a_task_that_a_drain_waits_for_can_still_be_answered(wire_to):
    agent, answers = Agent("sample"), []

    @agent.skill(task=True)
    async def confirm(ctx: Context) -> None:
        answers.append(await ctx.ask("Sure?"))

    wire = await wire_to(agent, grace=60)
    dispatcher = wire.server.runtime.dispatcher
    task = (await (await wire.open("confirm")).last())["data"]
    while not task["question"]:
        task = (await (await wire.open(op="task.get", task=task["id"])).last())["data"]
    stopping = shut_down(wire.server)
    await until(lambda: dispatcher.draining)
    assert (await wire.problem("confirm"))["started"] is False
    await wire.open(op="task.answer", task=task["id"], question=task["question"]["id"], data="yes")
    await asyncio.wait_for(stopping, 30)
    assert answers == ["yes"]
