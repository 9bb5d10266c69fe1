import pytest

from agentserve import Principal
from agentserve.core.calls import Event
from agentserve.transports.mqtt.replies import CachedReply, ReplyCache
from tests.support.mqtt_caller import Caller
from tests.support.sample import sample_agent
from tests.support.waiting import until

ADD = {"skill": "add", "params": {"a": 1, "b": 2}}
FORWARD = {"skill": "forward", "params": {"parcel": {"label": "x"}}}


@pytest.fixture
async def caller(serve, stack, sample, mosquitto):
    await serve(sample, mqtt=mosquitto.url, max_connection_calls=8)
    return await Caller.connect(stack, mosquitto.url)


async def test_properties_give_the_id_the_meta_and_the_deadline(caller):
    baggage = ("Baggage", "session.id=s1")
    event = await caller.ask({"skill": "facts"}, b"\xff\x01", UserProperty=baggage, MessageExpiryInterval=60)
    assert (event["id"], event["data"]["session"], event["data"]["transport"]) == ("ff01", "s1", "mqtt")
    assert 20 < event["data"]["remaining"] <= 60
    assert caller.last.properties.CorrelationData == b"\xff\x01"
    assert caller.last.properties.UserProperty == [("event-number", "1")]


async def test_a_copy_runs_once_and_gets_the_reply_again(caller, probe):
    assert await caller.ask(FORWARD, b"1") == await caller.ask(FORWARD, b"1")
    assert len(probe.log) == 1
    for _ in range(2):
        await caller.send({"skill": "count", "params": {"to": 2}}, b"2")
        assert [(await caller.event())["data"] for _ in range(3)] == [0, 1, None]


async def test_a_copy_of_a_running_call_is_dropped(caller, probe):
    await caller.send({"skill": "wait"}, b"1")
    await caller.send({"skill": "wait"}, b"1")
    assert (await caller.ask(ADD, b"1"))["event"] == "rejected"
    probe.release.set()
    assert (await caller.event())["data"] == "released"
    assert probe.log == ["waiting", "cleaned up"]


async def test_without_correlation_data_each_request_runs(caller, probe):
    assert [(await caller.ask(FORWARD))["id"] for _ in range(2)] == [None, None]
    assert len(probe.log) == 2


def test_records_expire_and_are_bounded():
    now = 0
    kept, record = ReplyCache(lambda: now), CachedReply()
    record.add(Event("result", b"1" * 1_000_000))
    for number in range(40):
        kept.keep(bytes([number]), record)
    assert (kept.find(bytes([0])), kept.find(bytes([39]))) == (None, record)
    now = 61
    assert kept.find(bytes([39])) is None
    record.add(Event("chunk", b"1" * 100_000))
    assert [event.problem.code for event in record.events] == ["conflict"]


async def test_another_caller_cannot_cancel_answer_or_read_a_call(serve, stack, probe, mosquitto):
    async def by_name(meta):
        return Principal(meta["authorization"]) if "authorization" in meta else None

    await serve(sample_agent(probe, auth=by_name), mqtt=mosquitto.url)
    caller = await Caller.connect(stack, mosquitto.url)
    ann, bob = ({"UserProperty": ("authorization", name)} for name in ("ann", "bob"))
    question = (await caller.ask({"skill": "greet"}, b"1", **ann))["data"]["id"]
    to = caller.last.properties.ResponseTopic
    answer = {"op": "answer", "question": question, "data": "formal"}
    for frame, who in [({"op": "cancel"}, bob), ({"op": "cancel"}, {}), (answer, bob)]:
        event = await caller.ask(frame, b"1", to, **who)
        assert (event["event"], event["code"]) == ("rejected", "forbidden")
    assert (await caller.ask(ADD, b"1", **bob))["data"] == 3
    assert (await caller.ask(answer, b"1", to, **ann))["data"] == "Good day"
    for name, who in [("ann", ann), ("bob", bob)]:
        assert (await caller.ask({"skill": "facts"}, b"2", **who))["data"]["subject"] == name
    assert (await caller.ask({"skill": "facts"}, b"2"))["status"] == 401


async def test_bad_properties_run_nothing_and_keep_the_connection(caller, probe, caplog):
    own = ["agents/sample/invoke", "agents/t/a/descriptor", "agents/a/calls/1", "agents/-/presence/1"]
    for topic in [None, "$SYS/x", "a/" * 300, "replies/+", *own]:
        await caller.send(FORWARD, ResponseTopic=topic)
    await caller.send(FORWARD, UserProperty=("note", "\ufeff"))
    assert (await caller.ask(ADD))["data"] == 3
    assert probe.log == []
    assert caplog.text.count("Ignored an MQTT") == 9
    assert "No connection" not in caplog.text


async def test_a_tenant_has_its_own_topic_and_a_frame_cannot_reach_past_it(
    serve, stack, sample, probe, mosquitto
):
    await serve([sample, sample_agent(probe, tenant="acme")], mqtt=mosquitto.url)
    caller = await Caller.connect(stack, mosquitto.url)
    assert (await caller.ask(ADD, to="agents/acme/sample/invoke"))["data"] == 3
    assert (await caller.ask({**ADD, "agent": "acme/sample"}))["code"] == "malformed"
    assert (await caller.ask(ADD, to="agents/sample/calls"))["code"] == "malformed"


@pytest.mark.parametrize("qos", [0, 1])
async def test_requests_that_outrun_the_skill_each_get_a_result_or_a_503(caller, probe, qos):
    for number in range(600):
        await caller.send({"skill": "wait"}, b"%d" % number, qos=qos)
    refused = [await caller.event() for _ in range(592)]
    assert {event["status"] for event in refused} == {503}
    probe.release.set()
    assert [(await caller.event())["data"] for _ in range(8)] == ["released"] * 8
    assert (await caller.ask({"skill": "wait"}, b"599", qos=qos))["data"] == "released"


@pytest.mark.parametrize("limit", ["max_packet_size", "message_size_limit"])
async def test_a_reply_too_large_for_the_broker(serve, stack, sample, probe, make_mosquitto, caplog, limit):
    broker = make_mosquitto(f"{limit} 100000").start()
    server = await serve(sample, mqtt=broker.url)
    caller = await Caller.connect(stack, broker.url)
    assert (await caller.ask({"skill": "sized", "params": {"size": 150_000}}))["code"] == "too-large"
    await until(lambda: server.addresses.mqtt)
    if limit == "message_size_limit":  # which the broker does not announce, and may enforce by hanging up
        caplog.clear()
    assert (await caller.ask({"skill": "flood", "params": {"size": 160_000}}))["code"] == "too-large"
    await until(lambda: "cleaned up" in probe.log)
    assert (await caller.ask(ADD))["data"] == 3
    assert "No connection" not in caplog.text


async def test_an_empty_op_of_any_type_is_a_call_as_on_a_socket(serve, stack, sample, mosquitto, caplog):
    await serve(sample, mqtt=mosquitto.url)
    caller = await Caller.connect(stack, mosquitto.url)
    for op in ({}, [], "", 0):
        assert (await caller.ask(ADD | {"op": op, "meta": {"a": "b"}}))["data"] == 3
    assert (await caller.ask(ADD | {"op": [1], "meta": {}}))["code"] == "malformed"
    assert "Traceback" not in caplog.text


async def test_a_retained_request_is_not_run_at_start(serve, stack, sample, probe, mosquitto):
    caller = await Caller.connect(stack, mosquitto.url)
    await caller.send(FORWARD, retain=True)
    await serve(sample, mqtt=mosquitto.url)
    assert (await caller.ask(ADD))["data"] == 3
    assert probe.log == []


async def test_replicas_share_calls_and_follow_ups_find_their_process(serve, stack, probe, mosquitto):
    for _ in range(2):
        await serve(sample_agent(probe), mqtt=mosquitto.url)
    caller = await Caller.connect(stack, mosquitto.url)
    seen = set()
    for number in range(6):
        correlation = b"%d" % number
        assert (await caller.ask({"skill": "total"}, correlation))["event"] == "opened"
        seen.add(to := caller.last.properties.ResponseTopic)
        await caller.send({"op": "input", "data": number}, correlation, to)
        assert (await caller.ask({"op": "end"}, correlation, to))["data"] == number
        await caller.ask(FORWARD)
        await caller.ask(FORWARD)
    assert (len(seen), len(probe.log)) == (2, 12)
