import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode

from agentserve import Event, Problem
from agentserve.client.connectors.lines import encode_frame
from agentserve.client.messages import Update
from agentserve.core.frames.encoding import (
    LineSplitter,
    decode_frame,
    encode_anonymous,
    encode_event,
)
from agentserve.transports.http.message_limit import MessageLimit, Skipped


def cut(data, points):
    edges = [0, *sorted(point % (len(data) + 1) for point in points), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


cuts = st.lists(st.integers(0, 10_000), max_size=12)
lines = st.lists(st.text("abc{ ", max_size=16).map(str.encode), max_size=8)


@given(lines, st.sampled_from([b"\n", b"\r\n", b"\n\n \n"]), cuts)
def test_lines_are_the_same_however_the_bytes_arrive(lines, ending, points):
    splitter = LineSplitter(10)
    found = [line for piece in cut(ending.join(lines), points) for line in splitter.feed(piece)]
    found += splitter.finish()
    expected = ["too-large" if len(line) > 10 else line for line in lines if line.strip() or len(line) > 10]
    assert [
        line.code if isinstance(line, Problem) else line.removesuffix(b"\r") for line in found
    ] == expected


def test_an_endless_line_is_refused_once_and_at_once():
    splitter = LineSplitter(10)
    assert [problem.code for problem in splitter.feed(b"x" * 11)] == ["too-large"]
    assert list(splitter.feed(b"x" * 1000)) == []
    assert list(splitter.feed(b"x\n{}\n")) == [b"{}"]


@given(st.text() | st.integers() | st.none(), st.text(), st.none() | st.integers(1, 99), st.booleans())
def test_events_round_trip_as_one_line(call_id, text, seq, failed):
    event = Event.error(Problem(409, text, code="x", extra=[text])) if failed else Event.of("chunk", text)
    event.seq = seq
    line = encode_event(call_id, event)
    assert line.endswith(b"\n") and len(line.decode().splitlines()) == 1
    assert json.loads(line)["id"] == call_id
    kind, data, number = Update.from_frame(decode_frame(line))
    assert (kind, data.to_dict() if failed else data, number) == (event.kind, event.value, seq)


@pytest.mark.parametrize("value", [2**70 + 1, -(2**64), 'a"\\\n\u2028\x85\0😀', {"n": [10**30, 1e-320]}])
def test_ids_and_values_stay_exact_in_both_directions(value):
    call_id, data = None if isinstance(value, dict) else value, Event.of("chunk", value).data
    note = {"note": "\u2029"}
    for line, expected in [
        (encode_event(call_id, Event("ask", data)), {"id": call_id, "event": "ask", "data": value}),
        (encode_anonymous(Event("chunk", data, seq=3)), {"event": "chunk", "seq": 3, "data": value}),
        (encode_frame({"id": 1, "meta": note, "params": data}), {"id": 1, "meta": note, "params": value}),
    ]:
        assert [json.loads(one) for one in line.decode().splitlines()] == [expected]


def test_json_text_is_passed_on_unread():
    text = b'[NaN,"\\ud800"]'  # for validation to refuse, by its pointer
    assert encode_frame({"op": "input", "data": text}) == b'{"op":"input","data":%b}' % text


@given(st.lists(st.lists(st.integers(1, 200), min_size=1, max_size=3), max_size=5), cuts)
def test_oversized_websocket_messages_are_taken_out_and_the_rest_untouched(messages, points):
    sent, expected = b"", []
    for sizes in messages:
        for position, size in enumerate(sizes):
            opcode = Opcode.CONT if position else Opcode.TEXT
            frame = Frame(opcode, b"x" * size, fin=position == len(sizes) - 1).serialize(mask=True)
            ping = Frame(Opcode.PING, b"").serialize(mask=True)
            sent += frame + ping
            if sum(sizes[: position + 1]) <= 150:
                expected += frame
            elif sum(sizes[:position]) <= 150:
                expected.append(Skipped(partly_passed=position > 0))
            expected += ping
    limit = MessageLimit(150)
    pieces = [piece for data in cut(sent, points) for piece in limit.filter(data)]
    assert [item for piece in pieces for item in (piece if isinstance(piece, bytes) else [piece])] == expected


def test_a_default_code_is_the_same_on_every_python():
    codes = [Problem(status).code for status in (402, 414, 416, 460)]
    assert codes == ["payment-required", "uri-too-long", "range-not-satisfiable", "error"]
