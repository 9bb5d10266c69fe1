"""Frames and events as serialised protobuf, in both directions.

Everything here takes or gives bytes, so gRPC methods are used without serialisers. Serialised
`Requests` can be joined to make one batch, and so can `Events`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import orjson
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from pydantic_core import to_json

from agentserve.core.calls import Event
from agentserve.core.frames.encoding import CallId, EventWithMeta, Frame, batched, decode_frame
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.core.values.parameters import as_object
from agentserve.transports.grpc import agent_pb2

SERVICE = "agentserve.v1.AgentService"
SESSION = f"/{SERVICE}/Session"

_JSON_FIELDS = {
    kind: f"{kind}_json" for kind in ("result", "chunk", "accepted", "progress", "ask", "restarted")
}
_PROBLEM_FIELDS = ("type", "title", "status", "detail", "code", "instance")
_CALL_FIELDS = ("agent", "skill", "op", "task")
_LARGEST_CREDIT = 2**32 - 1
_BATCH_BYTES = 64 * 1024


def _classes_with_raw_json() -> dict[str, Any]:
    """The same messages, with JSON text as bytes.

    That saves decoding each value only to encode it again, and lets text that is not UTF-8 fail its own
    call instead of the whole batch.
    """
    file = descriptor_pb2.FileDescriptorProto.FromString(agent_pb2.DESCRIPTOR.serialized_pb)
    for message in file.message_type:
        for field in message.field:
            if field.name.endswith("_json"):
                field.type = field.TYPE_BYTES
    messages = DescriptorPool().AddSerializedFile(file.SerializeToString()).message_types_by_name
    return {name: message_factory.GetMessageClass(descriptor) for name, descriptor in messages.items()}


_CLASSES = _classes_with_raw_json()
_Event, _Events = _CLASSES["Event"], _CLASSES["Events"]
# An empty field is its tag and then a length of 0.
_JSON_TAGS = {kind: _Event(**{field: b""}).SerializeToString()[:-1] for kind, field in _JSON_FIELDS.items()}


def parse(name: str, data: bytes) -> Any:
    """The message of that name, with its `_json` fields as bytes. Raises `malformed`."""
    try:
        return _CLASSES[name].FromString(data)
    except DecodeError:
        detail = f"The message is not a valid agentserve.v1.{name}, or a string in it is not UTF-8."
        raise Problem.of("malformed", detail) from None


def batches(messages: Sequence[bytes]) -> list[bytes]:
    """Joins serialised batches. A large one stays alone, so that joining takes none past a size limit."""
    return batched(messages, _BATCH_BYTES)


# What a server reads and writes.


def frame_of(request: Any) -> Frame:
    """The frame in a parsed Request. Raises `malformed`."""
    op = request.WhichOneof("op")
    if op == "call":
        frame = _call_frame(request.call)
    elif op == "input_json":
        frame = {"op": "input", "data": request.input_json}
    elif op == "credit":
        frame = {"op": op, "data": request.credit}
    elif op == "answer":
        frame = {"op": op, "question": request.answer.question, "data": request.answer.data_json or None}
    elif op == "frame_json":
        frame = decode_frame(request.frame_json)
    elif op is not None and getattr(request, op):
        frame = {"op": op}
    else:
        detail = "A request sets one of call, input_json, end, answer, cancel, credit and frame_json."
        raise Problem.of("malformed", detail)
    frame["id"] = request.id or None
    return frame


def operands(call: Any) -> dict[str, Any]:
    """The arguments of the operation in a parsed Call. Raises `malformed`."""
    named = {name: value for name in ("agent", "skill", "task") if (value := getattr(call, name))}
    return as_object(call.params_json) | named


def _call_frame(call: Any) -> Frame:
    if call.op in ("", "call"):
        frame = {"agent": call.agent or None, "skill": call.skill or None, "params": call.params_json or None}
    else:
        frame = operands(call) | {"op": call.op}
    if meta := call.meta:
        frame["meta"] = dict(meta)
    return frame


def encode_event(event: Event) -> bytes:
    """A serialised Event with no id."""
    if event.seq is None and type(event) is Event and event.kind in _JSON_TAGS:
        # One field needs no message, which would cost a small call 2% and copy a large result twice.
        return b"%b%b%b" % (_JSON_TAGS[event.kind], _varint(len(event.data)), event.data)
    message = _Event()
    _fill_event(message, event)
    return message.SerializeToString()  # type: ignore[no-any-return]


def _varint(number: int) -> bytes:
    return b"%c" % number if number < 0x80 else b"%c%b" % (number & 0x7F | 0x80, _varint(number >> 7))


def encode_events(call_id: CallId, event: Event) -> bytes:
    """A serialised Events that holds one event."""
    batch = _Events()
    message = batch.events.add()
    if call_id is not None:
        message.id = call_id
    _fill_event(message, event)
    return batch.SerializeToString()  # type: ignore[no-any-return]


def encode_problem(document: dict[str, Any]) -> bytes:
    return _CLASSES["Problem"](**_problem_fields(document)).SerializeToString()  # type: ignore[no-any-return]


def _fill_event(message: Any, event: Event) -> None:
    kind = event.kind
    if kind in _JSON_FIELDS:
        setattr(message, _JSON_FIELDS[kind], event.data)
    elif kind in ("error", "rejected"):
        getattr(message, kind).MergeFromString(encode_problem(event.value))
    elif kind == "credit":
        message.credit = int(event.data)
    else:
        message.other.name, message.other.data_json = kind, event.data
    if event.seq is not None:
        message.seq = event.seq
    if type(event) is EventWithMeta:
        message.meta.update(event.meta)


def _problem_fields(document: dict[str, Any]) -> dict[str, Any]:
    problem = Problem.from_dict(document)
    fields = {name: getattr(problem, name) for name in _PROBLEM_FIELDS}
    return fields | {"extensions_json": jsontext.dumps(problem.extensions) if problem.extensions else b""}


# What a client writes and reads.


def encode_requests(frame: Frame) -> bytes:
    """A serialised Requests that holds one frame. Its id travels, and comes back, as a string."""
    batch = _CLASSES["Requests"](requests=[{"id": str(frame["id"]), **_request_fields(frame)}])
    return batch.SerializeToString()  # type: ignore[no-any-return]


def decode_events(data: bytes) -> list[tuple[str | None, Event]]:
    """Each event in a serialised Events, after its call's id. Raises `malformed`."""
    return [(message.id or None, _event_of(message)) for message in parse("Events", data).events]


def decode_problem(data: bytes) -> Problem:
    return _problem_of(parse("Problem", data))


def _request_fields(frame: Frame) -> dict[str, Any]:
    op, data = frame.get("op"), frame.get("data")
    if op == "input":
        return {"input_json": _json(data)}
    if op in ("end", "cancel"):
        return {op: True}
    if op == "credit" and isinstance(data, int):
        return {"credit": min(data, _LARGEST_CREDIT)}
    if op == "answer":
        return {"answer": {"question": frame.get("question"), "data_json": _json(data)}}
    return {"call": _call_fields(frame)}


def _call_fields(frame: Frame) -> dict[str, Any]:
    fields = {name: frame.get(name) for name in _CALL_FIELDS}
    fields["meta"] = {name: str(value) for name, value in (frame.get("meta") or {}).items()}
    if frame.get("op") in (None, "call"):
        params = frame.get("params")
        return fields | {"params_json": b"" if params is None else _json(params)}
    others = {name: jsontext.fragment(frame[name]) for name in frame if name != "id" and name not in fields}
    return fields | {"params_json": orjson.dumps(others)}


def _json(value: Any) -> bytes:
    return value if type(value) is bytes else to_json(value)


def _event_of(message: Any) -> Event:
    field = message.WhichOneof("event")
    if field is None:  # from a newer server
        event = Event("unknown")
    elif field in ("error", "rejected"):
        event = Event.error(_problem_of(getattr(message, field)), field)
    elif field == "credit":
        event = Event(field, b"%d" % message.credit)
    elif field == "other":
        event = Event(message.other.name, message.other.data_json or b"null")
    else:
        event = Event(field.removesuffix("_json"), getattr(message, field) or b"null")
    if message.HasField("seq"):
        event.seq = message.seq
    return EventWithMeta(event, dict(message.meta)) if message.meta else event


def _problem_of(message: Any) -> Problem:
    named = {name: value for name in _PROBLEM_FIELDS if (value := getattr(message, name))}
    return Problem.from_dict(as_object(message.extensions_json) | named)
