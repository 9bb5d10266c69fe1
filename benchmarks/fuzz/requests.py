"""The targets that go through a server: what callers and front ends send."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import parse_qsl
from uuid import uuid4

from paho.mqtt.client import MQTTMessage

from agentserve import Event
from agentserve.core import media, meta
from agentserve.core.calls import MessageDelivery
from agentserve.core.devices import Device
from agentserve.core.frames.connection import Connection
from agentserve.core.frames.encoding import CallId, LineSplitter, encode_event
from agentserve.transports.mqtt.calls import Calls
from agentserve.transports.mqtt.commands import Commands
from agentserve.transports.mqtt.messages import MqttMessage
from agentserve.transports.mqtt.outbox import MqttOutbox
from agentserve.transports.mqtt.requests import MqttRequest
from benchmarks.fuzz.app import LIMIT, Reply, request, run, server
from benchmarks.fuzz.targets import parsed, target

_JSON = (b"content-type", b"application/json")
_CONTENT = bytes(range(100))


@functools.cache
def _stored() -> dict[str, str]:
    """An input names these as `$task` and so on, since it could never guess an id."""

    def post(path: str, body: object, *more: tuple[bytes, bytes]) -> Any:
        return json.loads(request("POST", path, b"", [_JSON, *more], json.dumps(body).encode()).body)

    file = json.loads(request("POST", "/-/files", body=_CONTENT).body)
    response = post("/-/openai/v1/responses", {"model": "a/talk", "input": "a", "conversation": "talk"})
    return {
        "file": file["id"],
        **dict(parse_qsl(file["url"].partition("?")[2])),
        "task": post("/a/job", {}, (b"prefer", b"respond-async"))["id"],
        "schedule": post("/-/ops/schedule.create", {"skill": "job", "cron": "0 0 1 1 *"})["id"],
        "response": response["id"],
    }


def _filled(data: bytes) -> bytes:
    known = _stored() | {"new": uuid4().hex}
    if b"delete" in data or b"erase" in data:
        _stored.cache_clear()
    return re.sub(rb"\$([a-z]+)", lambda found: known.get(found[1].decode(), "$").encode(), data)


def _post(path: str, data: bytes, *more: tuple[bytes, bytes]) -> Reply:
    reply = request("POST", path, b"", [_JSON, *more], _filled(data))
    if reply.headers.get(b"content-type", b"").startswith(b"text/event-stream"):
        for line in reply.body.decode().splitlines():
            assert re.match("data: |event: |id: |:|$", line), line
            if line.startswith("data: ") and line != "data: [DONE]":
                json.loads(line[6:])
    return reply


@target(
    b'{"id":1,"agent":"a","params":{"n":"5","tags":"[1]","x":1e3},"meta":{"timeout":"5","x-agent-version":"1"}}',
    b'{"id":"s","skill":"echo","params":{"blob":"AA=="},"meta":{"window":"2"}}\n{"id":"s","op":"input","data":null}\n'
    b'{"id":"s","op":"answer","question":"q1","data":1}\n{"id":"s","op":"credit","data":1}\n'
    b'{"id":"s","op":"end"}\n{"id":"s","op":"cancel"}',
    b'{"id":2,"op":"describe","agent":"a"}\n{"id":3,"op":"agents","tenant":"t"}',
    b'{"id":4,"op":"task.watch","task":"0","after":1}\n{"id":5,"op":"task.list","limit":1,"labels":{"a":"b"}}',
)
def frames(data: bytes) -> None:
    dispatcher = server().runtime.dispatcher
    sent: list[bytes] = []

    async def send(call_id: CallId, event: Event) -> None:
        sent.append(encode_event(call_id, event))

    async def converse() -> None:
        connection = Connection(dispatcher, send, "fuzz")
        for line in LineSplitter(LIMIT).feed(data + b"\n"):
            await connection.receive_line(line)
        connection.end_of_frames()
        await connection.wait_idle()

    run(converse())
    for text in sent:
        (line,) = text.decode().splitlines()
        assert json.loads(line).get("code") != "internal", line


@target(
    {"op": "task.list", "limit": 1, "cursor": "$task", "since": "2030-01-01T00:00:00Z", "until": 4e9},
    {"op": "task.list", "status": "succeeded", "agent": "a", "skill": "job", "owner": "*", "parent": "$task"},
    {"op": "task.steps", "task": "$task", "limit": 1, "cursor": "0", "after": "1-0-1"},
    {"op": "task.watch", "task": "$task", "after": 1},
    {"op": "task.signal", "task": "$task", "name": "paid", "data": 1},
    {"op": "task.retry", "task": "$task", "from": "find"},
    {"op": "question.list", "limit": 1, "cursor": "$task"},
    {"op": "conversation.list", "agent": "a", "limit": 1, "cursor": "1924992000.5_0123456789abcdef"},
    {"op": "conversation.messages", "conversation": "talk", "limit": 1, "cursor": "1", "latest": True},
    {"op": "conversation.get", "conversation": "talk", "owner": "b", "issuer": "c", "tenant": "d"},
    {"op": "schedule.list", "agent": "a", "skill": "job", "limit": 1, "cursor": "$schedule"},
    {"op": "schedule.create", "skill": "job", "at": "2099-01-01T00:00:00+01:00", "params": {"n": 1}},
    {"op": "schedule.create", "skill": "job", "every": 1e6, "tz": "Asia/Tokyo", "overlap": "allow"},
    {
        "op": "file.get",
        "file": "$file",
        "expires": "$expires",
        "signature": "$signature",
        "range": "bytes=1-",
    },
    {"op": "file.put", "name": "a.txt", "media_type": "text/plain; a=b", "size": 0},
)
def operations(data: bytes) -> None:
    """Their operands, and so every kind of cursor."""
    frames(_filled(data).replace(b"{", b'{"id":1,', 1))


_REPLY = {"id": 1, "reply_to": "replies/me"}


class _Session:
    """A broker's connection, which ends after its last message."""

    lost = None

    def __init__(self, messages: Iterable[MQTTMessage]) -> None:
        self.unread = [*messages]
        self.unacknowledged = len(self.unread)

    async def receive(self) -> MQTTMessage:
        if not self.unread:
            raise EOFError
        return self.unread.pop(0)

    def acknowledge(self, message: MQTTMessage) -> None:
        self.unacknowledged -= 1


class _Outbox(MqttOutbox):
    def push(self, message: MqttMessage) -> None:
        """A broker hangs up on a topic that breaks these rules."""
        assert 0 < len(message.topic.encode()) < 2**16 and not re.search("[+#\0-\x1f]", message.topic)
        assert json.loads(message.payload).get("code") != "internal", message.payload


@target(
    [_REPLY | {"params": {"n": 1}, "meta": {"timeout": "5"}, "device_labels": {"site": "a"}, "agent": "a"}],
    [_REPLY | {"op": "task.get", "task": "$task@other", "device_expiry": "start", "unheard": True}],
    [_REPLY | {"op": "call", "skill": "job", "meta": {"prefer": "respond-async", "x-agent-version": "1"}}],
    [_REPLY | {"skill": "talk", "meta": {meta.CONVERSATION: "$new"}}, _REPLY | {"op": "cancel"}],
    [_REPLY | {"skill": "echo"}, _REPLY | {"op": "input", "data": 1, "meta": {}}, _REPLY | {"op": "end"}],
)
def mqtt(data: bytes) -> None:
    """As MQTT 3.1.1 sends them, with no properties: to an agent's topic, and then to a device's kept session."""
    dispatcher = server().runtime.dispatcher
    given = parsed(data := _filled(data))

    def messages() -> Iterator[MQTTMessage]:
        for payload in [json.dumps(one).encode() for one in given] if isinstance(given, list) else [data]:
            message = MQTTMessage(topic=b"agents/a/invoke")
            message.payload, message.qos = payload, 1
            yield message

    async def agent_of(message: MQTTMessage) -> str:
        return "a"

    async def delivery_of(message: MQTTMessage) -> MessageDelivery:
        return MessageDelivery(uuid4().hex, 1)

    async def converse() -> None:
        calls = Calls(dispatcher, _Outbox(), "instance", Device("pump", {"site": "a"}))
        for message in messages():
            await calls.receive(MqttRequest(message, "a"), may_start=True)
            for _ in range(5):
                await asyncio.sleep(0)
        session: Any = _Session(messages())
        with contextlib.suppress(EOFError):
            await Commands(session, calls, agent_of, delivery_of).run()
        assert not session.unacknowledged
        await calls.close()

    run(converse())


@target(b"text=%C3%A9&n=1&x=1.5&tags=1&tags=2&mode=a&version=1.2", b"tags=[1,2]&session_id=s")
def queries(data: bytes) -> None:
    request("GET", "/a/find", data)


@target(
    {"@context": {"a": "b"}, "files": [{"@type": "a", "data": "YQ=="}], "pair": [{"data": ""}, {"@id": 1}]}
)
def linked_data(data: bytes) -> None:
    request("POST", "/a/linked", b"", [(b"content-type", b"application/ld+json")], data)


def _headers_in(data: bytes) -> list[tuple[bytes, bytes]]:
    """Without the characters that an HTTP server refuses before we see them."""
    pairs = (line.partition(b": ") for line in data.translate(None, b"\r\0").split(b"\n"))
    return [(name, value) for name, _, value in pairs]


@target(
    b'accept: text/*;q=0.5, application/json;profile="https://agent-uri.org/profile/v1"\nx-agent-version: 1.2.3',
    b"content-type: text/plain; charset=utf-8\ncontent-length: 5\nprefer: wait=1\ntimeout: 5\nbaggage: a=b;c",
    b"host: [::1]:80\norigin: http://a\nx-forwarded-for: 1.2.3.4:5, [::1]\nx-forwarded-host: a",
    b'x-forwarded-prefix: /p\nx-forwarded-proto: https\nidempotency-key: "k"',
)
def headers(data: bytes) -> None:
    request("POST", "/a/find", b"", _headers_in(data), b'{"text":"\xc3\xa9"}')
    text = data.decode("latin-1")
    assert media.negotiate(text, ["a/b", "c/d"]) in ("a/b", "c/d", None)
    assert all(meta.baggage({"baggage": text}))


@target(
    b"expires=$expires&signature=$signature\nrange: bytes=2-8",
    b'\nrange: bytes=-5\nif-range: "a"\nif-none-match: *',
    b"content=false\nrange: bytes=99-\norigin: http://a",
)
def downloads(data: bytes) -> None:
    """A query, which may be a signed URL's, and then headers such as Range."""
    stored = _stored()
    query, _, lines = _filled(data).partition(b"\n")
    reply = request("GET", f"/-/files/{stored['file']}", query, _headers_in(lines))
    if reply.status < 300:
        given = dict(parse_qsl(query.decode("latin-1")))
        assert "signature" not in given or all(
            given[name] == stored[name] for name in ("signature", "expires")
        )
        first, last, _ = map(int, re.findall(rb"\d+", reply.headers.get(b"content-range", b"0-99/100")))
        assert reply.body == _CONTENT[first : last + 1] and 0 <= first <= last <= 99, reply
        assert int(reply.headers[b"content-length"]) == len(reply.body), reply


def _form(path: str, *parts: tuple[str, str, str]) -> list[Any]:
    pieces = [[f"--b\r\nContent-Disposition: form-data; {a}\r\n{b}\r\n", c, "\r\n"] for a, b, c in parts]
    return [path, "multipart/form-data; boundary=b", *pieces, "--b--\r\n"]


def _flat(value: Any) -> bytes:
    return b"".join(map(_flat, value)) if isinstance(value, list) else str(value).encode(errors="replace")


@target(
    _form("/-/files", ('name="a"; filename="a%22.txt"', "Content-Type: text/plain\r\n", "abc")),
    _form("/a/talk", ("name=message", "", "hello"), ("name=message; filename=a.png", "", "abc")),
    _form("/a/form", ("name=stored; filename*=utf-8''a", "Content-Type: a/b\r\n", "abc")),
    _form("/a/form", ("name=files; filename=a", "", "a"), ("name=raw; filename=b", "", "b")),
    _form("/a/form", ("name=text", "Content-Type: text/plain; charset=utf-16\r\n", "ab")),
    _form("/a/form", ("name=stored", "Content-Transfer-Encoding: 8bit\r\n", '{"id":"$file"}')),
    _form(
        "/a/form",
        ("name=counts", "Content-Type: application/json\r\n", '{"a":1}'),
        ("name=anything", "", "1"),
    ),
)
def multipart(data: bytes) -> None:
    """A path, a Content-Type, and the text of the body. Where the body is cut makes no difference."""
    match parsed(_filled(data)):
        case ["/-/files" | "/a/talk" | "/a/form" as path, kind, *body]:
            labels = _headers_in(b"content-type: " + _flat(kind))
            whole, pieces = (request("POST", path, b"", labels, _flat(body), size) for size in (LIMIT, 7))
            assert whole.status == pieces.status or max(whole.status, pieces.status) == 413, (whole, pieces)


@target(
    gzip.compress(b'{"text":"a"}'), gzip.compress(b'{"te') + gzip.compress(b'xt":"a"}'), zlib.compress(b"{}")
)
def compressed(data: bytes) -> None:
    coding, inflate = (b"gzip", gzip.decompress) if data[:1] == b"\x1f" else (b"deflate", zlib.decompress)
    labels = [_JSON, (b"content-encoding", coding)]
    whole, pieces = (request("POST", "/a/find", b"", labels, data, size) for size in (LIMIT, 3))
    assert (whole.status == 200) == (pieces.status == 200), (whole, pieces)
    if whole.status == 200 and data:
        assert whole.body == request("POST", "/a/find", b"", [_JSON], inflate(data)).body


_INLINE = {"data": "YQ==", "media_type": "text/plain", "name": "a"}
_DATA_URL = "data:image/png;base64,YQ=="


@target(
    {"message": "hello"},
    {
        "message": {
            "id": "m",
            "role": "user",
            "parts": [{"type": "text", "id": "p", "text": "a"}],
            "metadata": {},
        }
    },
    {"message": {"parts": [{"type": "file", "file": _INLINE, "metadata": {"a": 1}}]}},
    {"message": {"parts": [{"type": "file", "file": {"id": "$file"}}]}, "temperature": 1},
)
def messages(data: bytes) -> None:
    """What a turn accepts can be read again."""
    named = uuid4().hex
    if _post("/a/talk", data, (meta.CONVERSATION.encode(), named.encode())).status == 200:
        stored = _post("/-/ops/conversation.messages", json.dumps({"conversation": named}).encode())
        assert json.loads(stored.body)["messages"][0]["role"] == "user", stored


_CALL = {"name": "f", "arguments": '{"a":1}'}


def _said(*content: object, role: str = "user", **more: object) -> dict[str, Any]:
    return {"role": role, "content": [*content], **more}


_HELLO = {"role": "user", "content": "hello"}
_TEXT = {"type": "text", "text": "a"}


@target(
    {"model": "a/talk", "messages": [_HELLO], "stream": True, "stream_options": {"include_usage": True}},
    {"model": "a/talk", "messages": [_HELLO], "n": 1, "stop": "a", "temperature": 1, "tool_choice": "auto"},
    {
        "model": "a/talk",
        "messages": [
            _said(_TEXT, role="developer"),
            _said(role="assistant", reasoning_content="a", tool_calls=[{"id": "c", "function": _CALL}]),
            _said(_TEXT, role="tool", tool_call_id="c"),
            _said({"type": "image_url", "image_url": {"url": _DATA_URL}}),
        ],
    },
    {
        "model": "a/talk",
        "messages": [
            _said(
                {"type": "input_audio", "input_audio": {"format": "mp3", "data": "YQ=="}},
                {"type": "file", "file": {"filename": "a.pdf", "file_data": "YQ=="}},
                {"type": "file", "file": {"file_id": "$file"}},
            )
        ],
    },
)
def completions(data: bytes) -> None:
    _post("/-/openai/v1/chat/completions", data)


_ITEMS = [
    {"type": "reasoning", "summary": [_TEXT]},
    {"type": "function_call", "call_id": "c", **_CALL},
    {"type": "function_call_output", "call_id": "c", "output": [_TEXT]},
    {"type": "mcp_call", "id": "d", "output": "a", "error": None, **_CALL},
    {"type": "image_generation_call", "result": "YQ==", "output_format": "png"},
    _said(
        {"type": "input_image", "image_url": _DATA_URL}, {"type": "input_file", "file_url": "/-/files/$file"}
    ),
]


@target(
    {"model": "a/talk", "input": "a", "instructions": "b", "stream": True, "metadata": {"a": "b"}},
    {"model": "a/talk", "input": _ITEMS, "store": False, "text": {"format": {"type": "text"}}},
    {"model": "a/talk", "input": _ITEMS, "conversation": {"id": "$new"}, "background": False},
    {"input": [_HELLO], "previous_response_id": "$response", "reasoning": {"effort": "low"}},
    {"input": [{"type": "mcp_approval_response", "approval_request_id": "$response", "approve": True}]},
)
def responses(data: bytes) -> None:
    _post("/-/openai/v1/responses", data)


_RUN = {"threadId": "$new", "runId": "r", "tools": [], "context": [], "state": {}}
_SOURCES = [
    {"type": "data", "value": "YQ==", "mimeType": "image/png"},
    {"type": "url", "value": _DATA_URL},
    {"type": "file", "value": "$file"},
]


@target(
    _RUN | {"messages": [_HELLO | {"id": "m"}], "forwardedProps": {"temperature": 1, "regenerate": True}},
    _RUN | {"messages": [{"id": "a", "role": "assistant", "content": "a"}, _said(_TEXT, id="m")]},
    _RUN | {"messages": [_said(*({"type": "image", "source": source} for source in _SOURCES), id="m")]},
    _RUN | {"messages": [_HELLO | {"id": "m"}], "resume": [{"interruptId": "a-q1", "status": "resolved"}]},
)
def ag_ui(data: bytes) -> None:
    _post("/-/ag-ui/a/talk", data)


_FILE = {"type": "file", "url": _DATA_URL, "mediaType": "image/png", "filename": "a"}
_USER = {"id": "m", "role": "user", "parts": [_TEXT, _FILE]}
_APPROVED = {"state": "approval-responded", "toolCallId": "c", "approval": {"id": "a-q1", "approved": True}}
_AGENT = {"id": "a", "role": "assistant", "parts": [{"type": "step-start"}, {"type": "tool-f", **_APPROVED}]}


@target(
    {"id": "$new", "messages": [_USER], "trigger": "submit-message", "temperature": 1},
    {"id": "$new", "messages": [_USER, _AGENT], "messageId": "a"},
    {"id": "$new", "messages": [_USER, _AGENT], "messageId": "a", "trigger": "regenerate-message"},
    {"id": "$new", "messages": [_AGENT | {"parts": [{"type": "data-question", "id": "a-q1"}]}, _USER]},
)
def vercel(data: bytes) -> None:
    _post("/-/vercel/a/talk", data)


_TEMPLATE = {"type": "ref/resource", "uri": "logs://{day}/{+path}{?level,tags}"}


@target(
    ["resources/read", {"uri": "logs://1/a/%2F..%C3%A9?level=1.5&tags=a&tags=b"}],
    ["resources/read", {"uri": "agentserve://files/$file"}],
    ["resources/templates/list", {"cursor": "a"}],
    ["completion/complete", {"ref": _TEMPLATE, "argument": {"name": "day", "value": "1"}, "context": {}}],
    [
        "tools/call",
        {"name": "form", "arguments": {"files": [_INLINE], "stored": {"id": "$file"}, "text": None}},
    ],
)
def mcp(data: bytes) -> None:
    """A method and its parameters: above all, URIs against a resource's template."""
    match parsed(_filled(data)):
        case [str(method), dict(params)] if "listen" not in method:
            about = {"protocolVersion": "2026-07-28", "clientCapabilities": {}}
            params["_meta"] = {f"io.modelcontextprotocol/{name}": value for name, value in about.items()}
            name = params.get("name") or params.get("uri")
            routing = f"mcp-protocol-version: 2026-07-28\nmcp-method: {method}\nmcp-name: {name}"
            labels = _headers_in(_flat(f"accept: application/json, text/event-stream\n{routing}"))
            body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            _post("/mcp", json.dumps(body).encode(), *labels)
