"""Cancel, questions, input and credit on a two-way connection."""

import pytest

from tests.support.waiting import LONG, expire_calls, until

pytestmark = pytest.mark.two_way


async def test_cancel_ends_one_call(wire, probe):
    bystander, call = await wire.open("trickle"), await wire.open("trickle")
    await bystander.next(), await call.next()
    await call.send("cancel")
    problem = await call.last()
    assert (problem["status"], problem["code"]) == (499, "cancelled")
    await until(lambda: probe.log == ["cleaned up"])
    probe.release.set()
    assert (await bystander.last())["event"] == "result"


@pytest.mark.parametrize(("skill", "reply"), [("greet", "Good day"), ("greet_sync", "FORMAL")])
async def test_a_question_is_answered_in_band(wire, skill, reply):
    call = await wire.open(skill)
    question = (await call.next(skip=("opened", "progress")))["data"]
    assert (question["text"], question["schema"]["enum"]) == ("Which tone?", ["formal", "casual"])
    await call.send("answer", question=question["id"], data="formal")
    assert (await call.last())["data"] == reply


@pytest.mark.raw_frames
async def test_a_bad_answer_is_rejected_and_the_question_stays_open(wire):
    call = await wire.open("greet")
    question = (await call.next())["data"]["id"]
    for members, code in [
        ({"question": question, "data": "rude"}, "invalid-input"),
        ({"question": "q9", "data": "formal"}, "conflict"),
    ]:
        await call.send("answer", **members)
        rejected = await call.next()
        assert (rejected["event"], rejected["code"]) == ("rejected", code)
    await call.send("answer", question=question, data="casual")
    assert (await call.last())["data"] == "Hi"


async def test_waiting_questions_do_not_starve_the_thread_pool(wire_to, sample):
    wire = await wire_to(sample, threads=1)
    calls = [await wire.open("greet_sync") for _ in range(3)]
    questions = [(await call.next(skip=("opened", "progress")))["data"]["id"] for call in calls]
    assert await wire.result("multiply", {"a": 2, "b": 2}) == 4
    for call, question in zip(calls, questions, strict=True):
        await call.send("answer", question=question, data="casual")
        assert (await call.last())["data"] == "CASUAL"


@pytest.mark.raw_frames
async def test_input_and_output_interleave(wire):
    call = await wire.open("shout")
    for line in ("a", "b"):
        await call.send("input", data=line)
        assert (await call.next())["data"] == line.upper()
    await call.send("end")
    assert (await call.last())["event"] == "result"


@pytest.mark.raw_frames
async def test_a_reused_id_is_rejected_and_the_call_goes_on(wire, probe):
    call = await wire.open("trickle")
    await call.next()
    await wire.send({"id": call.id, "agent": "sample", "skill": "add", "params": {"a": 1}})
    rejected = await call.next()
    assert (rejected["event"], rejected["code"]) == ("rejected", "conflict")
    await call.send("input", data=1)
    assert "no input stream" in (await call.next())["detail"]
    probe.release.set()
    assert [frame["data"] for frame in await call.rest()] == ["second", None]


@pytest.mark.raw_frames
async def test_follow_ups_for_a_finished_call_are_dropped(wire):
    call = await wire.open("count", {"to": 1})
    await call.last()
    for op in ("cancel", "end"):
        await call.send(op)
    assert await wire.result("add", {"a": 1}) == 1
    assert call.queue.empty() and wire.strays.queue.empty()


@pytest.mark.raw_frames
async def test_chunks_flow_by_credit_and_block_no_other_call(wire, probe):
    call = await wire.open("flood", {"chunks": 7}, meta={"window": "3"})
    assert [(await call.next())["data"][0] for _ in range(3)] == [0, 1, 2]
    assert await wire.result("add", {"a": 1}) == 1
    assert (call.queue.empty(), probe.produced) == (True, 4)
    await call.send("credit", data=4)
    assert [frame["data"] and frame["data"][0] for frame in await call.rest()] == [3, 4, 5, 6, None]


@pytest.mark.raw_frames
async def test_a_caller_that_never_gives_credit_gets_an_explicit_error(wire_to, sample, probe):
    wire = await wire_to(sample, stall_timeout=LONG)  # a short one could also cut off a gRPC write
    call = await wire.open("flood", meta={"window": "2"})
    assert [(await call.next())["event"] for _ in range(2)] == ["chunk", "chunk"]
    (running,) = wire.server.runtime.dispatcher.skills_running()
    await until(lambda: probe.produced == 3 and running.stalled_since)
    running.stalled_since -= LONG
    expire_calls(wire.server, 0)
    assert f"{LONG} s (stall_timeout)" in (await call.next())["detail"]
    assert probe.log == ["cleaned up"]


@pytest.mark.raw_frames
async def test_input_flows_by_credit(wire):
    call = await wire.open("total", meta={"window": "4"})
    credit = 4
    for number in range(20):
        while credit == 0:
            frame = await call.next(skip=("opened",))
            assert frame["event"] == "credit"
            credit += frame["data"]
        await call.send("input", data=number)
        credit -= 1
    await call.send("end")
    assert (await call.last())["data"] == sum(range(20))


@pytest.mark.raw_frames
@pytest.mark.only_on("websocket", "unix", "grpc")
class TestWithoutAWindow:
    async def test_a_full_queue_pauses_a_call_that_is_alone(self, wire_to, sample, probe):
        wire = await wire_to(sample, input_queue=2)
        call = await wire.open("total_later", inputs=range(100))
        await until(lambda: probe.log)
        probe.release.set()
        assert (await call.last())["data"] == sum(range(100))

    async def test_a_full_queue_fails_a_call_that_would_block_others(self, wire_to, sample, probe):
        wire = await wire_to(sample, input_queue=2)
        bystander = await wire.open("wait")
        problem = await wire.problem("total_later", inputs=range(100))
        assert "meta.window" in problem["detail"]
        probe.release.set()
        assert (await bystander.last())["data"] == "released"

    async def test_a_burst_that_the_skill_keeps_up_with_is_not_refused(self, wire, probe):
        await wire.open("wait")
        assert await wire.result("total", inputs=range(1000)) == sum(range(1000))

    async def test_a_connection_has_a_limit_of_calls(self, wire_to, sample, probe):
        wire = await wire_to(sample, max_connection_calls=2)
        held = [await wire.open("wait") for _ in range(2)]
        problem = await wire.problem("add", {"a": 1})
        assert (problem["status"], "max_connection_calls" in problem["detail"]) == (503, True)
        probe.release.set()
        assert [(await call.last())["data"] for call in held] == ["released"] * 2
