"""The two directions of the codec agree with each other, and with the generated classes."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentserve.core.calls import Event
from agentserve.core.problems import STATUSES, Problem
from agentserve.core.values import jsontext
from agentserve.transports.grpc import agent_pb2 as pb
from agentserve.transports.grpc import codec, statuses
from tests.support.processes import ROOT
from tests.support.wires.grpc import event_frame

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
KINDS = ["result", "chunk", "accepted", "progress", "ask", "restarted", "novel"]


@pytest.mark.parametrize("size", [0, 1, 2**7 - 1, 2**7, 2**14 - 1, 2**14, 2**21])
def test_a_result_of_any_length_is_written_as_protobuf_writes_it(size):
    assert (
        codec.encode_event(Event("result", b"1" * size))
        == pb.Event(result_json="1" * size).SerializeToString()
    )


@settings(max_examples=50)
@given(st.sampled_from(KINDS), values, st.none() | st.integers(0, 2**63))
def test_events_survive_the_round_trip(kind, value, seq):
    event = Event(kind, jsontext.dumps(value), seq=seq)
    encoded = codec.encode_events("é", event)
    ((call_id, back),) = codec.decode_events(encoded)
    alone = pb.Event.FromString(codec.encode_event(event))
    alone.id = "é"
    assert [alone] == list(pb.Events.FromString(encoded).events)
    assert (call_id, back.kind, back.data, back.seq) == ("é", kind, event.data, seq)
    numbered = {} if seq is None else {"seq": seq}
    assert event_frame(pb.Events.FromString(encoded).events[0]) == {
        "id": "é",
        "event": kind,
        "data": value,
        **numbered,
    }


def test_problems_credit_and_unknown_events_are_read():
    problem = Problem(429, "Slow down.", instance="urn:x", retry_after=2, errors=[{"pointer": "/a"}])
    sent = [Event.error(problem), Event.error(problem, "rejected"), Event("credit", b"32")]
    back = codec.decode_events(b"".join(codec.encode_events(None, event) for event in sent))
    assert [(name, event.kind, event.value) for name, event in back] == [
        (None, e.kind, e.value) for e in sent
    ]
    assert back[0][1].problem.to_dict() == problem.to_dict()
    assert codec.decode_events(b"\x0a\x02\x62\x00")[0][1].kind == "unknown"


@pytest.mark.parametrize(
    "frame",
    [
        {"agent": "t/a", "skill": "s", "params": b'{"a":1}', "meta": {"window": "4"}},
        {"agent": None, "skill": None, "params": None},
        {"op": "input", "data": b"null"},
        {"op": "end"},
        {"op": "cancel"},
        {"op": "credit", "data": 32},
        {"op": "answer", "question": "q1", "data": b'"formal"'},
        {"op": "describe", "agent": "a"},
        {"op": "task.answer", "task": "t", "question": "q", "data": {"n": 2**70}},
        {"op": "novel", "anything": [1], "big": 2**70 + 1, "text": "\u2028\0😀"},
    ],
)
def test_frames_survive_the_round_trip(frame):
    (request,) = codec.parse("Requests", codec.encode_requests({"id": 7, **frame})).requests
    assert codec.frame_of(request) == {"id": "7", **frame}


@given(st.lists(st.sampled_from([1, 30_000, 65_536, 200_000]), min_size=1, max_size=8))
def test_batching_keeps_order_and_adds_nothing_to_a_large_message(sizes):
    messages = [bytes([number]) * size for number, size in enumerate(sizes)]
    joined = codec.batches(messages)
    assert b"".join(joined) == b"".join(messages)
    assert all(len(batch) <= 65_536 or batch in messages for batch in joined)


@pytest.mark.parametrize("status", [*STATUSES, 418, 507])
def test_every_status_survives_the_round_trip(status):
    problem = Problem(status, "Why.", extra=[1])
    code, message, details = statuses.status_of(problem.to_dict())
    assert (
        statuses.problem_of(code, message, [(statuses.DETAILS_KEY, details)]).to_dict() == problem.to_dict()
    )


@pytest.mark.parametrize(
    ("code", "expected"),
    [("UNAVAILABLE", 503), ("DEADLINE_EXCEEDED", 504), ("UNIMPLEMENTED", 502), ("DATA_LOSS", 502)],
)
def test_a_status_without_a_problem_gets_the_nearest(code, expected):
    problem = statuses.problem_of(code, "Why.", [("other", "x"), (statuses.DETAILS_KEY, b"\xff")])
    assert (problem.status, problem.detail) == (expected, "Why.")


def test_the_codec_does_not_load_grpc():
    code = "import sys, agentserve.transports.grpc.statuses; sys.exit('grpc' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
