"""Deadlines, concurrency and what a skill is told about its call."""

import asyncio
from collections.abc import AsyncIterator

import pytest

from agentserve import Agent, Context, Event, Problem
from tests.support.sample import sample_agent
from tests.support.waiting import LONG, expire_calls, until

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


async def test_the_context(wire, probe):
    meta = {
        "traceparent": f"00-{TRACE}-00f067aa0ba902b7-01",
        "baggage": "session.id=abc%20d;prop=1, broken, user=ada",
        "timeout": "100",
    }
    facts = await wire.result("facts", meta=meta)
    assert 0 < facts.pop("remaining") <= 100
    assert facts == {
        "transport": wire.transport,
        "trace": TRACE,
        "baggage": {"session.id": "abc d", "user": "ada"},
        "session": "abc d",
        "state": "the state",
        "held": "a session",
        "subject": None,
    }
    assert probe.log == ["opened", "closed"]


async def test_timeouts(wire, probe):
    assert (await wire.problem("hasty"))["code"] == "timeout"
    call = await wire.open("wait", meta={"timeout": str(LONG)})
    await until(lambda: probe.log)
    expire_calls(wire.server)
    assert (await call.last())["code"] == "timeout"
    await until(lambda: probe.log == ["waiting", "cleaned up"])
    problem = await wire.problem("wait", meta={"timeout": "0.05"})
    assert (problem["status"], problem["code"]) == (504, "timeout")


@pytest.mark.raw_frames
async def test_a_timeout_that_is_no_number(wire):
    for text in ("soon", "-1", "nan"):
        problem = await wire.problem("add", {"a": 1}, meta={"timeout": text})
        assert (problem["code"], text in problem["detail"]) == ("malformed", True)


async def test_a_silent_stream_times_out(wire_to, sample):
    wire = await wire_to(sample, timeout=LONG)
    call = await wire.open("trickle")
    assert (await call.next())["data"] == "first"
    expire_calls(wire.server)
    assert (await call.next())["code"] == "timeout"


@pytest.mark.only_on("http", "websocket", "unix", "grpc")  # on MQTT only follow-ups renew it
async def test_each_event_renews_a_stream_s_timeout(wire_to):
    async def deadlines(ctx: Context) -> AsyncIterator[float]:
        for _ in range(3):
            yield ctx.deadline

    wire = await wire_to(Agent("sample", skills=[deadlines]))
    first, second, third, _ = [frame["data"] for frame in await (await wire.open("deadlines")).rest()]
    assert first < second < third


async def test_a_blocked_thread_delays_no_other_call(wire, probe):
    blocked = await wire.open("block")
    await until(lambda: "blocking" in probe.log)
    assert await wire.result("multiply", {"a": 2, "b": 3}) == 6
    probe.release_thread.set()
    assert (await blocked.last())["data"] == "unblocked"


async def test_a_timed_out_thread_keeps_its_slot_and_its_dependencies(wire_to, sample, probe):
    wire = await wire_to(sample, max_calls=1)
    dispatcher = wire.server.runtime.dispatcher
    call = await wire.open("block", meta={"timeout": str(LONG)})
    await until(lambda: "blocking" in probe.log)
    expire_calls(wire.server)
    assert (await call.last())["code"] == "timeout"
    assert (dispatcher.in_flight, probe.log) == (1, ["opened", "blocking"])
    probe.release_thread.set()
    await until(lambda: dispatcher.in_flight == 0)
    assert probe.log == ["opened", "blocking", "cancelled=True", "closed"]


async def test_calls_beyond_a_skill_s_concurrency_wait_their_turn(wire, probe):
    calls = [await wire.open("limited", {"number": number}) for number in range(4)]
    await until(lambda: wire.server.runtime.dispatcher.in_flight == 4 and len(probe.log) >= 2)
    assert await wire.result("add", {"a": 1}) == 1
    assert len(probe.log) == 2
    probe.release.set()
    assert [(await call.last())["data"] for call in calls] == [0, 1, 2, 3]


@pytest.mark.raw_frames
async def test_a_full_server_refuses_with_a_time_to_retry(wire_to, sample, probe):
    wire = await wire_to(sample, max_calls=2)
    held = [await wire.open("wait") for _ in range(2)]
    await until(lambda: len(probe.log) == 2)
    problem = await wire.problem("add", {"a": 1})
    assert (problem["status"], problem["code"], problem["retry_after"]) == (503, "unavailable", 1)
    probe.release.set()
    await asyncio.gather(*(call.last() for call in held))
    assert await wire.result("add", {"a": 1}) == 1


async def test_middleware_sees_changes_and_refuses_calls(wire_to, probe):
    order = []

    def doubling(handler):
        async def double(call, emit):
            order.append(f"agent {call.agent}/{call.skill}")
            if call.skill == "text":
                raise Problem(403, "No text.")
            if call.skill == "add":
                call.params = {name: value * 2 for name, value in call.params.items()}
            return await handler(call, lambda event: emit(Event.of(event.kind, event.value * 2)))

        return double

    def noting(handler):
        async def note(call, emit):
            order.append("server")
            return await handler(call, emit)

        return note

    wire = await wire_to(sample_agent(probe, middleware=[doubling]), middleware=[noting])
    assert await wire.result("add", {"a": 1, "b": 2}) == 6
    assert order == ["server", "agent sample/add"]
    assert [frame["data"] for frame in await (await wire.open("count", {"to": 3})).rest()] == [0, 2, 4, None]
    assert (await wire.problem("text", {"value": ""}))["detail"] == "No text."
