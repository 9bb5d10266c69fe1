"""HTTP: one request for each call, on kept-alive connections."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from urllib.parse import quote, urlencode, urljoin, urlsplit

import httpcore2
import orjson

from agentserve.client.connectors import http_replies, unrouted
from agentserve.client.connectors.dialling import Dialling
from agentserve.client.connectors.keepalive import KeptConnections
from agentserve.client.errors import AgentNotFound, ResolutionError
from agentserve.client.messages import (
    PASSING,
    ClientRequest,
    Connector,
    Conversation,
    Unreachable,
    Update,
    bad_reply,
    header_value,
    naming,
    problem_of,
)
from agentserve.client.net.sharing import own_copy
from agentserve.client.resolution import Endpoint, origin_of
from agentserve.core.calls import FINAL_EVENTS
from agentserve.core.meta import retry_after
from agentserve.core.operations import Route
from agentserve.core.problems import Problem, quoted, too_large
from agentserve.core.values import jsontext
from agentserve.core.values.parameters import as_object, values_from_text
from agentserve.tasks.routes import ROUTES

_JSON, _NDJSON = b"application/json", b"application/x-ndjson"
_BROKEN = (httpcore2.NetworkError, httpcore2.RemoteProtocolError, httpcore2.TimeoutException, OSError)
_IN_A_PATH = "/%:@!$&'()*+,;="
# A watch has heartbeats. It and a download resume without loss, so a long silence is taken for a dead connection.
_WATCH_SILENCE = 90.0
_MOST_FAILED_POLLS = 5
_RAW_ROUTES = {"file.put": Route("POST", "/-/files"), "file.get": Route("GET", "/-/files/{file}")}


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
        self.answered_at: dict[str | None, str] = {}  # the target that has taken a sole skill's calls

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
        if request.inputs is None:
            return "POST", self.target(request.skill), request.params
        lines = (item + b"\n" async for item in request.inputs)
        return "POST", _joined(self.target(request.skill), _as_query(request)), lines

    def target(self, skill: str | None) -> str:
        """A skill's, or with None the endpoint's own."""
        path = self._path or "/"
        if skill is not None:
            path = f"{path.rstrip('/')}/{quote(skill, safe='')}"
        return _joined(path, self._query)

    def _operation(self, request: ClientRequest) -> tuple[str, str, bytes | AsyncIterator[bytes] | None]:
        own = quote(f"/tenants/{request.agent}" if "/" in (request.agent or "") else f"/{request.agent}")
        root = re.sub(re.escape(own) + r"(/v[0-9][^/]*)?$", "", self._path.rstrip("/"))
        route = (_RAW_ROUTES if request.raw else ROUTES).get(request.op) or Route.default(request.op)
        operands = dict(request.operands or {})
        path = root + re.sub(r"{(\w+)}", lambda name: quote(operands.pop(name[1]), safe=""), route.path)
        if request.raw:
            operands.pop("range", None)  # it is a header
            return route.method, _joined(path, urlencode(operands)), request.inputs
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
        self._updates: AsyncGenerator[Update, None] | None = None  # in that body, unless it is a file's
        self._unrun = False  # the latest reply is a router's own
        self._stock_404 = False  # it is a router's own, or else a skill's that says no more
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
        if self._updates is not None:
            await self._updates.aclose()
        if self._request.raw and isinstance(self._request.inputs, AsyncGenerator):
            await self._request.inputs.aclose()  # a refused upload leaves its file open

    async def _begin(self) -> Update | None:
        """The reply's only event, unless it is a stream."""
        request = self._request
        method, target, body = self._owner.address(request)
        if request.op != "call" or request.inputs is not None:
            return await self._fetch(method, target, body)
        update = await (self._call_sole_skill(target) if request.sole_skill else self._call_at(target))
        if request.unlisted is not None and (self._unrun or self._stock_404):
            if isinstance(request.unlisted, AgentNotFound):
                return Update("error", own_copy(request.unlisted))
            assert update is not None  # raised, the registry's own failure would have the call tried again
            update.data.detail += f" The URI was called as it is written. {request.unlisted.detail}"
        return update

    async def _call_at(self, target: str) -> Update | None:
        request = self._request
        await self.aclose()
        update = await self._fetch("POST", _joined(target, request.query), request.params)
        if _wants_get(update):
            await self.aclose()
            update = await self._fetch("GET", _joined(target, _as_query(request)), None)
        return update

    async def _call_sole_skill(self, own: str) -> Update | None:
        """The draft lets it be at its own URL or at the endpoint. Once one has answered, no other is tried."""
        known, skill, endpoint = self._owner.answered_at, self._request.skill, self._owner.target(None)
        if answered := known.get(skill):
            update = await self._call_at(answered)
            if self._unrun or self._stock_404:  # the agent may have moved, so the next call looks again
                known.pop(skill, None)
            return update
        update, answered = await self._call_at(own), own
        if await self._had_no_route(own):
            second = await self._call_at(endpoint)
            if not await self._had_no_route(endpoint):
                update, answered = second, endpoint
        if not _failed(update):
            known[skill] = answered
        return update

    async def _had_no_route(self, target: str) -> bool:
        """Of the latest reply. A bare 404 may be the skill's, so the router is asked whether it has the path."""
        if not self._stock_404:
            return self._unrun
        await self.aclose()
        try:
            response = await self._send("OPTIONS", target, None)
        except (*_BROKEN, ResolutionError):  # raised, it would pass for a call that was never sent
            return False
        return not unrouted.has_route(response.status, _headers_of(response))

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
        headers = self._headers = _headers_of(response)
        self._unrun, self._stock_404 = unrouted.refuses_unrun(response.status, headers, target), False
        if self._request.raw and method == "GET" and response.status in (200, 206):
            if (response.status == 206) != ("range" in (self._request.operands or {})):
                raise bad_reply("The server, or a proxy in front of it, did not keep to the Range header.")
            self._body = aiter(response.aiter_stream())
            return None
        if response.status == 200 and http_replies.is_stream(kind := headers.get("content-type", "")):
            self._body = aiter(response.aiter_stream())
            self._updates = http_replies.updates_in(self._body, kind, self._request, self._owner.limit)
            return None
        content = await self._read(response)
        if not 200 <= response.status < 300:
            self._stock_404 = response.status == 404 and unrouted.is_stock(headers, content)
            problem = problem_of(response.status, headers, content)
            if problem.extensions.get("error") == {"code": problem.code, "message": problem.detail}:
                del problem.extensions["error"]  # only HTTP repeats them so
            return Update("error", problem)
        if self._request.op != "call" and headers.get("content-type", "").startswith("text/plain"):
            return Update("result", content.decode(errors="replace"))  # a document, such as a .proto file
        value = http_replies.value_of(content, headers, self._request)
        if response.status != 202:
            return Update("result", value)
        if isinstance(value, dict) and value.keys() >= {"id", "status", "agent", "skill"}:
            return Update("accepted", value)
        self._deferred = self._deferred_at(target, headers)
        self._interval = max(0.05, retry_after(headers.get("retry-after"), 1))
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
        headers = [(b"accept", http_replies.accept(request))]
        headers += [(name.encode(), header_value(name, text).encode()) for name, text in request.meta.items()]
        if isinstance(body, bytes):
            headers += [(b"content-type", _JSON), (b"content-length", b"%d" % len(body))]
        elif body is not None:
            headers += [] if request.raw else [(b"content-type", _NDJSON)]
            headers.append((b"transfer-encoding", b"chunked"))
            body = self._noting_errors(body)
        elif request.raw:
            headers.append((b"accept-encoding", b"identity"))
            if wanted := (request.operands or {}).get("range"):
                headers.append((b"range", wanted.encode()))
        connections = self._owner.connections
        silence = _WATCH_SILENCE if request.op in ("task.watch", "file.get") else None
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
        if self._updates is None:
            piece = await anext(self._body, None)
            return Update("result") if piece is None else Update("chunk", bytes(piece))
        update = await anext(self._updates)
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


def _headers_of(response: httpcore2.Response) -> dict[str, str]:
    return {name.decode().lower(): value.decode("latin-1") for name, value in response.headers}


def _failed(update: Update | None) -> int:
    """The status of a refusal, or else 0."""
    return update.data.status if update is not None and update.kind == "error" else 0


def _wants_get(update: Update | None) -> bool:
    """The draft lets an agent take its calls by GET alone. A 405 has run nothing."""
    if update is None or _failed(update) != 405:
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
