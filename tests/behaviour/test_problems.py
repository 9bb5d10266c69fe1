"""A failure is the same problem on every transport, and harms nothing else."""

import json

import pytest

from agentserve import Agent, Principal
from tests.support.sample import sample_agent
from tests.support.waiting import until


async def test_unknown_names_suggest_the_nearest(wire):
    problem = await wire.problem("ad")
    assert problem["type"] == "urn:agentserve:problem:skill-not-found"
    assert (problem["status"], problem["title"]) == (404, "Skill not found")
    assert "Did you mean 'add'?" in problem["detail"]
    assert problem["instance"].startswith("urn:agentserve:request:")


@pytest.mark.raw_frames
@pytest.mark.only_on(
    "http", "websocket", "unix", "grpc"
)  # on MQTT nobody listens to an unknown agent's topic
async def test_an_unknown_agent(wire):
    problem = await wire.problem("add", agent="simple")
    assert (problem["status"], problem["code"]) == (404, "agent-not-found")
    assert "Did you mean 'sample'?" in problem["detail"]


async def test_a_skill_s_own_problem_arrives_whole(wire):
    problem = await wire.problem("misbehave", {"how": "refuse"})
    assert (problem["status"], problem["code"], problem["detail"]) == (409, "name-taken", "That is taken.")
    assert problem["suggestions"] == ["other"]


async def test_a_fault_is_logged_and_the_caller_gets_only_its_id(wire, caplog):
    for how in ("crash", "exit", "cancel", "shape", "nan", "object"):
        problem = await wire.problem("misbehave", {"how": how})
        assert (problem["status"], problem["code"]) == (500, "internal"), how
        assert "hunter2" not in json.dumps(problem)
        (record,) = [record for record in caplog.records if problem["request_id"] in record.getMessage()]
        assert "sample/misbehave" in record.getMessage()
    assert "hunter2" in caplog.text
    assert await wire.result("add", {"a": 1}) == 1


@pytest.mark.raw_frames
@pytest.mark.parametrize(
    ("params", "code", "cause"),
    [
        (b'{"a": 1,,}', "malformed", "not valid JSON"),
        (b'{"a": "\xe9"}', "malformed", "UTF-8"),
        (b"[1, 2]", "malformed", "by name"),
        (b'{"a": ' + b"[" * 128 + b"]" * 128 + b"}", "malformed", "nested too deeply"),
        (b'{"a": ' + b"[" * 2000 + b"]" * 2000 + b"}", "malformed", "nested too deeply"),
        (b'{"a": "' + b"x" * 20_000 + b'"}', "too-large", "10000 bytes"),
    ],
    ids=["broken", "latin-1", "by position", "deep", "very deep", "large"],
)
async def test_bad_input_names_its_cause_and_spares_other_calls(wire_to, sample, probe, params, code, cause):
    wire = await wire_to(sample, max_message=10_000)
    bystander = await wire.open("wait")
    await until(lambda: probe.log)
    if wire.transport in ("grpc", "matrix") and cause == "UTF-8":
        params, cause = rb'{"a": "\x80"}', "not valid JSON"  # protobuf strings cannot hold anything else
    call = await wire.open("add", params)
    await until(lambda: call.queue.qsize() or wire.strays.queue.qsize())
    problem = await (call if call.queue.qsize() else wire.strays).next()
    assert (problem["event"], problem["code"]) == ("error", code)
    assert cause in problem["detail"]
    probe.release.set()
    assert (await bystander.last())["data"] == "released"
    assert await wire.result("add", {"a": 1}) == 1


async def test_nesting_up_to_the_limit_is_accepted(wire):
    value = json.loads("[" * 127 + '"[[[{{{"' + "]" * 127)
    assert await wire.result("echo", {"value": value}) == value


async def test_oversized_output_is_an_error_not_a_dropped_connection(wire_to, sample):
    wire = await wire_to(sample, max_message=10_000)
    assert (await wire.problem("sized", {"size": 10_000}))["code"] == "too-large"
    assert len(await wire.result("sized", {"size": 9_998})) == 9_998


async def test_the_authenticator_and_scopes_decide(wire_to, probe):
    callers = {"Bearer reader": Principal("ada", ["read"]), "Bearer nobody": Principal("bob")}
    agent = sample_agent(probe, auth=lambda meta: callers.get(meta.get("authorization")), scopes=["read"])
    agent.skill(lambda: "open", id="status", public=True)
    wire = await wire_to(agent)

    assert (await wire.problem("facts"))["status"] == 401
    assert (await wire.problem("facts", meta={"authorization": "Bearer wrong"}))["code"] == "unauthenticated"
    forbidden = await wire.problem("facts", meta={"authorization": "Bearer nobody"})
    assert (forbidden["status"], forbidden["missing_scopes"]) == (403, ["read"])
    assert probe.log == []
    assert (await wire.result("facts", meta={"authorization": "Bearer reader"}))["subject"] == "ada"
    assert await wire.result("status") == "open"


async def test_a_broken_authenticator_fails_closed(wire_to, probe):
    wire = await wire_to(sample_agent(probe, auth=lambda meta: "not a principal"))
    assert (await wire.problem("facts"))["status"] == 500
    assert probe.log == []


async def test_a_default_skill_needs_no_name(wire_to):
    wire = await wire_to(Agent("sample", skills=[abs_of]))
    assert await wire.result(None, {"number": -2}) == 2


def abs_of(number: int) -> int:
    return abs(number)


class Panic(BaseException):
    """As a Rust extension raises."""


@pytest.mark.parametrize("skill_id", ["on_the_loop", "on_a_thread"])
async def test_an_error_that_is_not_an_exception_still_ends_the_call(wire_to, skill_id):
    async def on_the_loop() -> None:
        raise Panic

    def on_a_thread() -> None:
        raise Panic

    wire = await wire_to(Agent("sample", skills=[on_the_loop, on_a_thread]))
    assert (await wire.problem(skill_id))["code"] == "internal"
