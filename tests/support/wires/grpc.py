import asyncio
import contextlib
import json
from pathlib import Path

import grpc

from agentserve.transports.grpc import agent_pb2 as pb
from tests.support.wires.base import BaseWire

SESSION = "/agentserve.v1.AgentService/Session"
# Protobuf ids are strings, so an integer travels behind this mark.
_INTEGER = "#"


def channel_to(server, *, ca=None, key=None, cert=None, options=()):
    scheme, _, target = server.addresses.grpc.replace("0.0.0.0", "127.0.0.1").partition("://")
    options = [
        ("grpc.max_receive_message_length", 2**25),
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),  # a connection of its own
        *options,
    ]
    if scheme == "grpc":
        return grpc.aio.insecure_channel(target, options)
    credentials = grpc.ssl_channel_credentials(Path(ca or server.ca).read_bytes(), key, cert)
    return grpc.aio.secure_channel(target, credentials, options)


def field(number, content):
    """A length-delimited field, which unlike the generated classes takes text that is not UTF-8."""
    size, length = len(content), bytearray()
    while size > 127:
        length.append(size & 127 | 128)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + content


def problem_document(problem):
    names = ("type", "title", "status", "detail", "code", "instance")
    named = {name: getattr(problem, name) for name in names if getattr(problem, name)}
    return named | json.loads(problem.extensions_json or "{}")


def event_frame(event):
    name = event.WhichOneof("event")
    value = getattr(event, name)
    call_id = int(event.id[1:]) if event.id.startswith(_INTEGER) else event.id or None
    frame = {"id": call_id, "event": name.removesuffix("_json")}
    if event.HasField("seq"):
        frame["seq"] = event.seq
    if event.meta:
        frame["meta"] = dict(event.meta)
    if name in ("error", "rejected"):
        return frame | problem_document(value)
    if name == "other":
        return frame | {"event": value.name, "data": json.loads(value.data_json)}
    return frame | {"data": value if name == "credit" else json.loads(value)}


def _id_field(frame):
    call_id = frame.get("id") if isinstance(frame, dict) else None
    name = f"{_INTEGER}{call_id}" if type(call_id) is int else call_id if type(call_id) is str else ""
    return field(1, name.encode())


def _text(value):
    return value if isinstance(value, bytes) else json.dumps(value).encode()


def _op_field(frame):
    """Raises TypeError or ValueError for a frame that the typed fields cannot hold."""
    op = frame.get("op")
    if op == "input":
        return field(3, _text(frame.get("data")))
    if op in ("end", "cancel", "credit"):
        value = frame.get("data") if op == "credit" else True
        if op == "credit" and type(value) is not int:
            raise TypeError
        return pb.Request(**{op: value}).SerializeToString()
    if op == "answer":
        answer = pb.Answer(question=frame.get("question"), data_json=_text(frame.get("data")))
        return pb.Request(answer=answer).SerializeToString()
    if not isinstance(frame.get("meta", {}), dict):
        raise TypeError
    named = {name: frame.get(name) for name in ("agent", "skill", "meta", "op", "task")}
    operands = {name: value for name, value in frame.items() if name != "id" and name not in named}
    params = frame.get("params") if op in (None, "call") else operands
    return field(
        2, pb.Call(**named).SerializeToString() + (b"" if params is None else field(3, _text(params)))
    )


class Wire(BaseWire):
    """One Session. A frame that the typed fields cannot hold goes as `frame_json`."""

    transport = "grpc"

    async def connect(self, metadata=(), timeout=None, **options):
        self.channel = channel_to(self.server, **options)
        session = self.channel.stream_stream(SESSION, response_deserializer=pb.Events.FromString)
        self.stream = session(metadata=tuple(metadata), timeout=timeout)
        self._writing = asyncio.Lock()
        await self.stream.initial_metadata()
        self._reading = asyncio.create_task(self._read())

    async def disconnect(self):
        await self.channel.close()
        await asyncio.wait([self._reading])

    async def send(self, frame):
        try:
            request = _id_field(frame) + _op_field(frame)
        except (TypeError, ValueError):
            await super().send(frame)
        else:
            await self.write(field(1, request))

    async def send_text(self, text, frame=None):
        with contextlib.suppress(ValueError, RecursionError):
            frame = frame or json.loads(text)
        await self.write(field(1, _id_field(frame) + field(15, text)))

    async def write(self, message):
        async with self._writing:
            await self.stream.write(message)

    async def _read(self):
        with contextlib.suppress(grpc.RpcError):
            async for batch in self.stream:
                for event in batch.events:
                    self.deliver(event_frame(event))
