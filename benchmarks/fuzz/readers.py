"""The targets that need no server: definitions, stored values, and what other people's agents say."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from datetime import UTC, date, datetime
from decimal import Decimal
from http import HTTPStatus
from typing import Any
from uuid import UUID

from joserfc import jws
from joserfc.jwk import ECKey
from paho.mqtt.client import MQTTMessage, topic_matches_sub

from agentserve import AgentUri, Message, Problem
from agentserve.client.connectors.http_replies import updates_in, value_of
from agentserve.client.foreign import mcp_values
from agentserve.client.foreign.a2a_tasks import RemoteTask
from agentserve.client.foreign.web import Exchange
from agentserve.client.messages import ClientRequest, Update
from agentserve.client.resolving.depends import _newest
from agentserve.client.resolving.documents import Translated, read_descriptor, skill_entry
from agentserve.client.resolving.signatures import verify_exchange
from agentserve.client.resolving.versions import is_older, newest_since
from agentserve.core.definition.schedules import Timing
from agentserve.core.topics import TopicPattern
from agentserve.core.values import jsontext
from agentserve.core.values.payloads import PayloadReader
from agentserve.descriptors.compatibility.changes import breaking_changes, stands_alone
from agentserve.descriptors.compatibility.schemas import mismatches
from agentserve.descriptors.reading import validation
from agentserve.descriptors.reading.profiles import read_profile
from agentserve.descriptors.reading.version_ranges import is_range
from agentserve.registry.broker.entries import BrokerEntries
from agentserve.registry.catalogue.cards import record_of
from agentserve.registry.catalogue.filters import facets_of
from agentserve.registry.catalogue.records import read_record
from agentserve.security.signing.errors import SignatureError
from agentserve.tasks.workflow.recording import exceptions, snapshots
from agentserve.transports.http.message_limit import MessageLimit
from benchmarks.fuzz.app import LIMIT, run, server
from benchmarks.fuzz.targets import cut, parsed, target
from tests.support import documents as known


@target(
    b"agent+https://u@[::1]:80/a/v1/b?c=d%20e#f",
    b"agent://did:web:a.b:c/d",
    b"agent://did%3Aweb%3Aa/b",
)
def uris(data: bytes) -> None:
    with contextlib.suppress(Problem):
        uri = AgentUri.parse(data.decode(errors="surrogateescape"))
        assert AgentUri.parse(str(uri)) == uri, str(uri)


@target(b"\x01\x82\0\0\0\0ab\x89\x80\0\0\0\0\x80\xfe\0\x20\0\0\0\0" + b"x" * 32)
def websocket(data: bytes) -> None:
    def passed(pieces: list[bytes]) -> list[Any]:
        limit = MessageLimit(20)
        found = (part for piece in pieces for part in limit.filter(piece))
        return [item for part in found for item in (part if isinstance(part, bytes) else [part])]

    assert passed([data]) == passed(cut(data, 1))


@target(
    ["*/15 2 * * MON-FRI", "Europe/Berlin"],
    ["0 0,12 L 1-12/2 *", "Australia/Lord_Howe"],
    ["30 * LW JAN 5L", "America/St_Johns"],
    ["0 7 * * 1#2", "UTC"],
)
def cron(data: bytes) -> None:
    """A line that is accepted fires later and later, also as the clocks change. A refusal says what it is about."""
    match parsed(data):
        case [line, zone]:
            try:
                timing = Timing.of(line, None, None, zone)
            except ValueError as error:
                assert str(error).startswith(("The cron line", "There is no time zone", "Give exactly")), (
                    error
                )
                return
            for moment in (datetime(2031, *day, tzinfo=UTC).timestamp() for day in ((3, 30), (10, 26))):
                for _ in range(3):
                    later = timing.after(moment, 0)
                    assert later is not None and later > moment
                    moment = later


@target(["sensors/{room}/+/{rest...}", "sensors/a/b/c/d"], ["$SYS/{a}/#", "$SYS//"], ["a/b", "a/b"])
def topics(data: bytes) -> None:
    """A pattern takes the topics that paho says its filter does."""
    match parsed(data):
        case [str(text), str(topic)] if not {"+", "#"} & {*topic}:
            try:
                pattern = TopicPattern(text)
            except ValueError as error:
                assert type(error) is ValueError
                return
            levels = pattern.match(topic)
            assert (levels is not None) == topic_matches_sub(pattern.filter, topic)
            assert all(pattern.could_give(*level) for level in (levels or {}).items())


@target({"n": 1, "text": "a", "counts": {"a": 1}}, b"21.5\r\n", b"\xef\xbb\xbfon\0", [1, {"a": None}])
def payloads(data: bytes) -> None:
    """A sensor's, for parameters of each kind: with all the others taken from the topic, or none."""
    for name in ("find", "form"):
        parameters = server().runtime.dispatcher.catalog.find("a").skills[name].signature.parameters
        names = {*parameters.schema["properties"]}
        for levels in (set[str](), *(names - {one} for one in names)):
            with contextlib.suppress(Problem):
                parameters.read(PayloadReader(parameters, levels).read({}, data), 32)


@target(
    ["text/event-stream", '\ufeffid: 1\r\ndata: {"a":\ndata: 1}\n\n', ": a\rretry: 5\rdata: [DONE]\r\r"],
    ["text/event-stream", "event: error\ndata: ", {"status": 429, "title": "a", "retry_after": 1}, "\n\n"],
    ["text/event-stream", "data: ", {"event": "ask", "data": {"id": "q"}, "seq": 1}, "\n\n"],
    ["application/x-ndjson", {"event": "chunk", "data": 1}, "\n", {"event": "result", "data": None}],
    ["application/x-ndjson", {"event": "error", "status": 400, "code": "a", "detail": "b", "errors": []}],
    ["text/plain; charset=utf-16", "ab"],
)
def replies(data: bytes) -> None:
    """A Content-Type, and the pieces of a reply to our client. Where a stream is cut makes no difference."""

    async def read(kind: str, pieces: list[bytes]) -> list[str]:
        async def body() -> AsyncIterator[bytes]:
            for piece in pieces:
                yield piece

        seen = []
        with contextlib.suppress(Problem, ConnectionError):
            async for update in updates_in(body(), kind, asked, 10 * LIMIT):
                seen.append(f"{update.kind} {update.data}")
        return seen

    asked = ClientRequest("a", "b", {})
    match parsed(data):
        case [str(kind), *pieces]:
            texts = (piece if isinstance(piece, str) else json.dumps(piece) for piece in pieces)
            content = "".join(texts).encode(errors="surrogatepass")
            assert run(read(kind, [content])) == run(read(kind, cut(content, 1)))
            with contextlib.suppress(Problem):
                value_of(content, {"content-type": kind}, asked)


def _as_foreign(protocol: str, read: Callable[[], object]) -> None:
    """Within the exchange that turns a reply of the wrong shape into a Problem."""

    async def updates() -> AsyncGenerator[Update, None]:
        yield Update("result", read())

    with contextlib.suppress(Problem):
        run(Exchange(updates(), protocol).next())


_FIELDS = {"a": {"type": "integer", "minimum": 1, "enum": [1]}, "b": {"type": "string", "maxLength": 3}}
_LINK = {"type": "resource", "resource": {"uri": "a:b", "blob": "YQ==", "mimeType": "a/b"}}


@target(
    {"requestedSchema": {"properties": _FIELDS, "required": ["a"]}, "message": "a"},
    {"content": [{"type": "text", "text": "1"}, _LINK], "structuredContent": None},
    {"isError": True, "content": [], "_meta": {"agentserve/problem": {"status": 429, "retry_after": 1}}},
)
def mcp_replies(data: bytes) -> None:
    """Another server's tool result, or its form."""
    _as_foreign("MCP", lambda: mcp_values.value_of(jsontext.loads(data)))
    for answer in (1, {"a": 1, "b": "b"}):
        _as_foreign(
            "MCP",
            lambda answer=answer: mcp_values.response_to(
                mcp_values.question_of("q", jsontext.loads(data)), answer
            ),
        )


def _status(state: str, **facts: object) -> dict[str, Any]:
    return {
        "status": {"state": f"TASK_STATE_{state}", "message": {"parts": [{"text": "a"}], "metadata": facts}}
    }


_ARTIFACT = {
    "artifactId": "a",
    "parts": [{"text": "a"}, {"data": {"a": 1.0}}, {"raw": "YQ==", "mediaType": "a/b"}],
}


@target(
    [{"task": _status("WORKING", progress={"done": 1.0}) | {"artifacts": [_ARTIFACT], "contextId": "c"}}],
    [{"artifactUpdate": {"artifact": _ARTIFACT, "append": True}}, {"statusUpdate": _status("COMPLETED")}],
    [{"statusUpdate": _status("INPUT_REQUIRED", question={"id": "q", "schema": {}})}],
    [{"statusUpdate": _status("FAILED", problem={"status": 400.0, "code": "a", "errors": []})}],
)
def a2a_replies(data: bytes) -> None:
    """The events of another agent's task."""
    task = RemoteTask("t", "a", "b", 0, LIMIT)
    _as_foreign("A2A", lambda: [*map(task.apply, jsontext.loads(data)), task.record()])


@dataclasses.dataclass
class Point:
    x: int
    y: Any = None


def _chained() -> BaseException:
    error = ExceptionGroup("a", [OSError(2, "b", "c"), Problem(409, "d", extra=1), KeyError(Point(1))])
    error.__cause__ = UnicodeDecodeError("utf-8", b"a", 0, 1, "b")
    return error


@target(
    snapshots.freeze({1: (b"a", 2**2001, "\ud83d\ude00"), "b": {frozenset({1.5})}, None: deque([1j], 3)}),
    snapshots.freeze([datetime(2031, 1, 2, tzinfo=UTC), date.min, Decimal("1.50"), UUID(int=1), range(3)]),
    snapshots.freeze([Point(1, HTTPStatus.OK), Message.of("a")]),
    exceptions.freeze(_chained()),
)
def records(data: bytes) -> None:
    """A damaged record of a step is refused, or gives a value that a second recording keeps."""
    refusal = contextlib.suppress(LookupError, TypeError, ValueError)
    error = recorded = None
    with refusal:
        error = exceptions.thaw(data)
    if error is not None:
        assert type(exceptions.thaw(exceptions.freeze(error))).__name__ == type(error).__name__
    with refusal:
        recorded = snapshots.freeze(snapshots.thaw(data))
    if recorded is not None:  # sorted, as a set's order may change
        assert sorted(snapshots.freeze(snapshots.thaw(recorded))) == sorted(recorded)


_OURS = {"task": True, "scopes": ["a"], "chunks": {"schema": known.PLACE}, "signals": {"paid": known.PLACE}}
_DESCRIPTOR = known.DESCRIPTOR | {
    "authentication": {"schemes": ["Bearer"], "x-scopes": ["a"], "x-openapi-security": {"jwt": {}}},
    "skills": [*known.DESCRIPTOR["skills"], {"id": "b", "output": known.PLACE, "x-agentserve": _OURS}],
    "x-agentserve": {"versions": {"1.0.0": "https://example.com/v1"}, "pricing": {}},
}


@target(
    _DESCRIPTOR,
    known.CARD,
    known.AX,
    known.FIRST_DRAFT,
    known.A2A,
    known.OLDER_A2A,
    known.RECORD,
    known.REGISTRY,
)
def documents(data: bytes) -> None:
    """As `validate`, a registry's crawler, the resolver and `diff` each read one."""
    source = "https://example.com/agent.json"
    with contextlib.suppress(Problem):
        validation.validate(validation.parse_saved(data, "It")[0])
    with contextlib.suppress(Problem):
        document = jsontext.loads(data)
        facets_of(read_record(record_of(read_profile(document, source), document, "id")), {})
    with contextlib.suppress(Problem):
        descriptor = read_descriptor(jsontext.loads(data), source)
        skill_entry(descriptor, None)
        if not isinstance(descriptor, Translated):
            usual, given = [stands_alone(_DESCRIPTOR)], [stands_alone(descriptor)]
            breaking_changes(usual, given)
            breaking_changes(given, usual)


_SCHEMA = {
    "$defs": {"a": {"enum": [1, "a"]}},
    "type": "object",
    "properties": {
        "a": {"anyOf": [{"$ref": "#/$defs/a"}, {"type": "null"}]},
        "b": {"type": "array", "prefixItems": [{"const": 1}], "items": {"type": "string", "pattern": "^a"}},
        "d": {"allOf": [{"$ref": "#/x-shared"}]},
        "c": {"type": "number", "minimum": 0, "exclusiveMaximum": 5, "multipleOf": 0.5},
    },
    "required": ["a"],
    "additionalProperties": False,
    "x-shared": {"type": "integer", "const": 4, "multipleOf": 2},
}


@target(_SCHEMA)
def schemas(data: bytes) -> None:
    with contextlib.suppress(Problem):
        given = jsontext.loads(data)
        mismatches(given, _SCHEMA, older="sent")
        mismatches(_SCHEMA, given, older="sent")


_DEVICE = {"online": True, "labels": {"a": "b"}, "agents": ["tides"], "instance": "i", "draining": 5}


@target(
    [["agents/tides/descriptor", _DESCRIPTOR], ["agents/-/devices/pump", _DEVICE | {"reply_prefix": "r/"}]]
)
def retained(data: bytes) -> None:
    """Descriptors and devices' records at a broker, as a registry lists them."""
    entries = BrokerEntries("mqtt://broker", frozenset(), 10)
    for item in given if isinstance(given := parsed(data), list) else ():
        match item:
            case [str(topic), payload]:
                message = MQTTMessage(topic=topic.encode(errors="replace"))
                message.payload = json.dumps(payload).encode()
                entries.notice(message)
    for content in entries.contents():
        jsontext.dumps(content)


@target(["1.2", "1.2.3+a", "1.10.0", "2.0.0-rc.1"], ["^1.2.x || >=2.0.0-a <3", "1.2.3", "2.1.0-b"])
def versions(data: bytes) -> None:
    """Another agent's versions, and its dependencies' ranges."""
    match parsed(data):
        case [str(asked), *others] if all(isinstance(other, str) for other in others):
            if is_range(asked):
                _newest(others, asked)
            newest = newest_since(asked, others)
            assert newest is None or (newest in others and not is_older(newest, asked))


_KEY = ECKey.generate_key(parameters={"kid": "k"})
_ISSUED = {"a": 1, "security": {"issuer": "example.com", "jwks_uri": "https://example.com/keys"}}
_SIGNATURE = jws.detach_content(
    jws.serialize_compact({"alg": "ES256", "kid": "k"}, json.dumps(_ISSUED, separators=(",", ":")), _KEY)
)


@target(
    [
        _ISSUED | {"security": _ISSUED["security"] | {"signature": _SIGNATURE}},
        {"keys": [_KEY.as_dict(private=False)]},
    ]
)
def signatures(data: bytes) -> None:
    """A signed AX document and its issuer's keys. Only what was signed passes."""

    async def fetch(url: str, fresh: bool) -> Any:
        return keys

    with contextlib.suppress(Problem, SignatureError):
        match jsontext.loads(data):
            case [dict(document), keys]:
                run(verify_exchange(document, "https://a.example.com/ax.json", fetch, required=True))
                del document["security"]["signature"]
                assert document == _ISSUED
