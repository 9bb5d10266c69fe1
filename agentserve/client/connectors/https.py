"""HTTP: one request for each call, on kept-alive connections."""

from __future__ import annotations

import asyncio
import re
from collections import deque
from collections.abc import AsyncIterator, Mapping
from typing import Any
from urllib.parse import quote, urlencode, urljoin, urlsplit

import httpcore2
import orjson

from agentserve.client.connectors.dialling import Dialling
from agentserve.client.connectors.keepalive import KeptConnections
from agentserve.client.connectors.lines import read_frame
from agentserve.client.errors import ResolutionError
from agentserve.client.messages import (
    PASSING,
    ClientRequest,
    Connector,
    Conversation,
    Unreachable,
    Update,
    bad_reply,
    naming,
    problem_of,
    retry_after,
)
from agentserve.client.resolution import Endpoint, origin_of
from agentserve.core.calls import FINAL_EVENTS
from agentserve.core.frames.encoding import LineSplitter
from agentserve.core.operations import Route
from agentserve.core.problems import Problem, quoted, too_large
from agentserve.core.values import jsontext
from agentserve.core.values.parameters import as_object, values_from_text
from agentserve.tasks.routes import ROUTES

_JSON, _NDJSON = b"application/json", b"application/x-ndjson"
_BROKEN = (httpcore2.NetworkError, httpcore2.RemoteProtocolError, httpcore2.TimeoutException, OSError)
_IN_A_PATH = "/%:@!$&'()*+,;="
# A watch has heartbeats and resumes without loss, so a long silence is taken for a dead connection.
_WATCH_SILENCE = 90.0
_MOST_FAILED_POLLS = 5


def connector(endpoint: Endpoint, dialling: Dialling) -> Connector:
    return _HttpConnector(endpoint, dialling)


class _HttpConnector:
    def __init__(self, endpoint: Endpoint, dialling: Dialling) -> None:
        parts = urlsplit(endpoint.url)
        self.url = endpoint.url
        self.limit = dialling.max_frame
        self.connections = KeptConnections(endpoint, dialling)
        self._path = quote(parts.path, safe=_IN_A_PATH)
        self._query = quote(parts.query, safe=_IN_A_PATH + "?")

    @property
    def idle(self) -> bool:
        return self.connections.idle

    async def open(self, request: ClientRequest) -> Conversation:
        return _HttpCall(self, request)

    async def aclose(self) -> None:
        await self.connections.aclose()

    def address(self, request: ClientRequest) -> tuple[str, str, bytes | AsyncIterator[bytes] | None]:
        """The method, the target and the body."""
        if request.op != "call":
            return self._operation(request)
        path = self._path or "/"
        if request.skill is not None:
            path = f"{path.rstrip('/')}/{quote(request.skill, safe='')}"
        if request.inputs is None:
            return "POST", _joined(path, self._query), request.params
        lines = (item + b"\n" async for item in request.inputs)
        return "POST", _joined(path, self._query, _as_query(request)), lines

    def _operation(self, request: ClientRequest) -> tuple[str, str, bytes | None]:
        own = quote(f"/tenants/{request.agent}" if "/" in (request.agent or "") else f"/{request.agent}")
        root = re.sub(re.escape(own) + r"(/v[0-9][^/]*)?$", "", self._path.rstrip("/"))
        route, operands = ROUTES.get(request.op) or Route.default(request.op), dict(request.operands or {})
        path = root + re.sub(r"{(\w+)}", lambda name: quote(operands.pop(name[1]), safe=""), route.path)
        if route.has_body:  # bytes are JSON text, as in a frame
            members = {
                name: orjson.Fragment(one) if type(one) is bytes else one for name, one in operands.items()
            }
            return route.method, path, orjson.dumps(members)
        pairs = [
            (key, f"{name}={value}")
            for key, operand in route.pairs.items()
            for name, value in operands.pop(operand, {}).items()
        ]
        return route.method, _joined(path, urlencode([*operands.items(), *pairs])), None


class _HttpCall:
    """The request goes out on the first `next`, and its body is sent whole before the reply is read."""

    def __init__(self, owner: _HttpConnector, request: ClientRequest) -> None:
        self._owner = owner
        self._request = request
        self._connection: httpcore2.AsyncHTTPConnection | None = None
        self._response: httpcore2.Response | None = None
        self._body: AsyncIterator[bytes] | None = None  # of a reply that is a stream
        self._lines: deque[bytes | Problem] = deque()
        self._splitter = LineSplitter(owner.limit)
        self._input_error: Exception | None = None
        self._deferred: str | None = None  # where another server's 202 said to poll
        self._interval = 0.0
        self._headers: Mapping[str, str] = {}  # of the latest reply

    async def next(self) -> Update:
        try:
            if self._body is None:
                only = await (self._poll(self._deferred) if self._deferred else self._begin())
                if only is not None:
                    return naming(only, self._headers)
            return naming(await self._next_in_stream(), self._headers)
        except (httpcore2.ConnectError, httpcore2.ConnectTimeout) as error:
            raise Unreachable.dialling(self._owner.url, error) from error
        except _BROKEN as error:
            if error is self._input_error:
                raise
            raise Unreachable.losing(self._owner.url, error) from error

    def answer(self, question: str, data: bytes) -> None:
        raise Problem.of("input-required", "The skill has a question, and HTTP cannot carry the answer.")

    async def aclose(self) -> None:
        connection, self._connection = self._connection, None
        response, self._response = self._response, None
        if connection is not None:
            await self._owner.connections.release(connection, response)

    async def _begin(self) -> Update | None:
        """The reply's only event, unless it is a stream."""
        request = self._request
        method, target, body = self._owner.address(request)
        update = await self._fetch(method, target, body)
        if request.op == "call" and request.inputs is None and _wants_get(update):
            await self.aclose()
            update = await self._fetch("GET", _joined(target, _as_query(request)), None)
        return update

    async def _poll(self, target: str) -> Update | None:
        """The work is under way, so a failure here repeats the poll and never the call."""
        failures = 0
        while True:
            await self.aclose()
            await asyncio.sleep(self._interval * (failures + 1))
            try:
                update = await self._fetch("GET", target, None)
            except (*_BROKEN, ResolutionError) as error:
                cause: object = error
            else:
                if update is None or update.kind != "error" or update.data.status not in PASSING:
                    return update
                cause = update.data
            if (failures := failures + 1) == _MOST_FAILED_POLLS:
                raise Unreachable.losing(origin_of(self._owner.url) + target, cause)

    async def _fetch(
        self, method: str, target: str, body: bytes | AsyncIterator[bytes] | None
    ) -> Update | None:
        response = await self._send(method, target, body)
        headers = self._headers = {
            name.decode().lower(): value.decode("latin-1") for name, value in response.headers
        }
        if response.status == 200 and "ndjson" in headers.get("content-type", ""):
            self._body = aiter(response.aiter_stream())
            return None
        content = await self._read(response)
        if not 200 <= response.status < 300:
            return Update("error", problem_of(response.status, headers, content))
        if self._request.op != "call" and headers.get("content-type", "").startswith("text/plain"):
            return Update("result", content.decode(errors="replace"))  # a document, such as a .proto file
        value = _value(content, headers)
        if response.status != 202:
            return Update("result", value)
        if isinstance(value, dict) and value.keys() >= {"id", "status", "agent", "skill"}:
            return Update("accepted", value)
        self._deferred = self._deferred_at(target, headers)
        self._interval = max(0.05, retry_after(headers.get("retry-after", 1)) or 0)
        return Update("deferred")

    def _deferred_at(self, target: str, headers: Mapping[str, str]) -> str:
        """Another server's 202 names a place to poll, which gets the credentials and so must be its own."""
        home = origin_of(self._owner.url)
        if self._deferred is None and "location" not in headers:
            raise bad_reply("The agent answered 202 with neither a task nor a Location.")
        try:
            place = urljoin(home + target, headers.get("location", ""))
            if origin_of(place) == home:
                return quote(_joined(urlsplit(place).path, urlsplit(place).query), safe=_IN_A_PATH + "?")
        except ValueError:
            pass
        raise bad_reply(f"The agent answered 202 with a Location elsewhere: {quoted(headers['location'])}.")

    async def _send(
        self, method: str, target: str, body: bytes | AsyncIterator[bytes] | None
    ) -> httpcore2.Response:
        request = self._request
        headers = [(b"accept", b"%b, %b" % (_JSON, _NDJSON) if request.eventful else _JSON)]
        for name, value in request.meta.items():
            if not value.isascii():
                raise Problem.of(
                    "malformed", f"Over HTTP, meta {quoted(name)} must be ASCII. Percent-encode it."
                )
            headers.append((name.encode(), value.strip().encode()))
        if isinstance(body, bytes):
            headers += [(b"content-type", _JSON), (b"content-length", b"%d" % len(body))]
        elif body is not None:
            headers += [(b"content-type", _NDJSON), (b"transfer-encoding", b"chunked")]
            body = self._noting_errors(body)
        connections = self._owner.connections
        silence = _WATCH_SILENCE if request.op == "task.watch" else None
        outgoing = connections.request(method, target, headers, body, silence)
        while True:
            self._connection = await connections.take()
            try:
                self._response = await self._connection.handle_async_request(outgoing)
            except httpcore2.ConnectionNotAvailable:  # the server closed it while idle; nothing was sent
                await self.aclose()
            else:
                return self._response

    async def _noting_errors(self, lines: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """The caller's own OSError must not pass for a lost connection."""
        try:
            async for line in lines:
                yield line
        except Exception as error:
            self._input_error = error
            raise

    async def _read(self, response: httpcore2.Response) -> bytes:
        parts, size = [], 0
        async for part in response.aiter_stream():
            parts.append(part)
            size += len(part)
            if size > self._owner.limit:
                raise too_large("The reply", self._owner.limit)
        return b"".join(parts)

    async def _next_in_stream(self) -> Update:
        assert self._body is not None
        while not self._lines:
            data = await anext(self._body, None)
            self._lines.extend(self._splitter.finish() if data is None else self._splitter.feed(data))
            if data is None and not self._lines:
                raise ConnectionResetError("the stream stopped before its last event")
        update = Update.from_frame(read_frame(self._lines.popleft(), self._owner.limit))
        if update.kind in FINAL_EVENTS:
            await self._reach_the_end(self._body)
        return update

    async def _reach_the_end(self, body: AsyncIterator[bytes]) -> None:
        """Only a reply that was read to its end leaves the connection fit for another call."""
        try:
            async with asyncio.timeout(0.1):
                await anext(body, None)
        except _BROKEN:
            pass


def _value(content: bytes, headers: Mapping[str, str]) -> Any:
    try:
        return jsontext.loads(content, "It") if content.strip() else None
    except Problem as problem:
        kind = quoted(headers.get("content-type", "of no type"))
        raise bad_reply(f"The agent's reply ({kind}) cannot be read. {problem.detail}") from None


def _wants_get(update: Update | None) -> bool:
    """The draft lets an agent take its calls by GET alone. A 405 has run nothing."""
    if update is None or update.kind != "error" or update.data.status != 405:
        return False
    return "GET" in re.split(r"[\s,]+", update.data.headers.get("allow", ""))


def _as_query(request: ClientRequest) -> str:
    """For a GET, or beside an input stream: the parameters, if they mean the same in a query."""
    params = as_object(request.params)
    pairs = [
        (name, value if type(value) is str else jsontext.dumps(value).decode())
        for name, value in params.items()
    ]
    if (schema := (request.entry or {}).get("input")) is not None:
        for name, value in values_from_text(schema, pairs).items():
            if type(params[name]) is not str and type(value) is str:
                raise Problem.of(
                    "invalid-input",
                    f"In this call's query over HTTP, {quoted(name)} would arrive as text. "
                    "Leave it out, or use a two-way transport.",
                )
    return urlencode(pairs)


def _joined(path: str, *queries: str) -> str:
    query = "&".join(filter(None, queries))
    return f"{path}{'&' if '?' in path else '?'}{query}" if query else path
