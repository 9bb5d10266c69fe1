"""Calls an agent that is known only by a metadata record: one POST of JSON to its endpoint."""

from __future__ import annotations

import contextlib
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import httpx2

from agentserve.client.messages import Unreachable, Update, bad_reply, naming, problem_of
from agentserve.client.net.fetching import joined, web_url
from agentserve.client.resolution import origin_of
from agentserve.core.calls import FINAL_EVENTS
from agentserve.core.frames.encoding import LineSplitter
from agentserve.core.media import NDJSON_TYPES, SSE
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.descriptors.reading.profiles import member
from agentserve.registry.catalogue.credentials import GatewayCredentials
from agentserve.registry.gateway.upstream import Callee
from agentserve.tasks.routes import ROUTES

_HEADERS = {
    "accept": "application/json, */*;q=0.1",
    "accept-encoding": "identity",
    "content-type": "application/json",
}
_EVENTS = frozenset({"chunk", "progress", "ask", "restarted", "truncated", "heartbeat", *FINAL_EVENTS})
_TASK_MEMBERS = frozenset({"id", "status", "agent", "skill"})


class PlainPosts:
    """A task here is known by the Location of its 202."""

    def __init__(self, http: httpx2.AsyncClient, credentials: GatewayCredentials, limit: int) -> None:
        self._http = http
        self._credentials = credentials
        self._limit = limit

    async def invoke(
        self, callee: Callee, params: dict[str, Any], meta: dict[str, str]
    ) -> AsyncGenerator[Update, None]:
        url, operation = callee.route["url"], callee.operation
        if operation is not None and operation.get("endpoint"):
            url = joined(url.rstrip("/") + "/", operation["endpoint"])
        elif operation is not None and len(callee.record["operations"]) > 1:
            params = {"operation": operation["name"], **params}
        async with self._exchange(callee, "POST", url, params, meta) as response:
            if response.status_code != 202:
                async for update in self._updates(response):
                    yield naming(update, response.headers)
                return
            value = await self._value(response, strict=False)
            place = joined(url, response.headers.get("location", ""))
            web_url(place)
            # That place will be sent the credentials, so it must be the agent's own.
            if "location" not in response.headers or origin_of(place) != origin_of(url):
                yield Update("deferred", value)
            else:
                yield naming(Update("accepted", _as_task(value, "running") | {"id": place}), response.headers)

    async def operate(
        self, callee: Callee, op: str, operands: dict[str, Any]
    ) -> AsyncGenerator[Update, None]:
        route, place = ROUTES[op], operands.pop("task")
        meta = {"last-event-id": str(operands.get("after") or 0)} if op == "task.watch" else {}
        body = operands if route.has_body else None
        url = place + route.path.partition("{task}")[2]
        async with self._exchange(callee, route.method, url, body, meta) as response:
            if op == "task.get" and response.is_success:
                status = "running" if response.status_code == 202 else "succeeded"
                yield Update("result", _as_task(await self._value(response, status != "running"), status))
            else:
                async for update in self._updates(response):
                    yield update

    @contextlib.asynccontextmanager
    async def _exchange(
        self, callee: Callee, method: str, url: str, body: Any, meta: dict[str, str]
    ) -> AsyncIterator[httpx2.Response]:
        web_url(url)
        own = origin_of(url) == origin_of(callee.route["url"])
        content = None if body is None else jsontext.dumps(body)
        try:
            for last in (False, True):  # a token that was refused is replaced once
                login = await self._credentials.headers(url, callee.owner) if own else {}
                headers = _HEADERS | meta | login
                async with self._http.stream(method, url, headers=headers, content=content) as response:
                    again = response.status_code == 401 and self._credentials.renew(url, callee.owner, login)
                    if last or not again:
                        yield response
                        return
        except (
            httpx2.ConnectError,
            httpx2.ConnectTimeout,
            httpx2.InvalidURL,
            httpx2.UnsupportedProtocol,
        ) as error:
            raise Unreachable.dialling(url, error) from error
        except (httpx2.HTTPError, ssl.SSLError, UnicodeError) as error:
            raise Unreachable.losing(url, error) from error

    async def _updates(self, response: httpx2.Response) -> AsyncIterator[Update]:
        kind = _media_type(response)
        if not response.is_success:
            raise _refusal(response, await self._read(response))
        if kind != SSE and kind not in NDJSON_TYPES:
            yield Update("result", await self._value(response))
            return
        framed = False
        yield Update("opened")
        async for item in self._items(response, kind == SSE):
            if member(item, "event", str) not in _EVENTS:
                yield Update("chunk", item)
                continue
            framed, update = True, Update.from_frame(item)
            if update.kind == "error" and update.seq is None:
                raise update.data
            if update.kind != "heartbeat":
                yield update
            if update.kind in FINAL_EVENTS:
                return
        if framed:
            raise bad_reply("The stream stopped before its last event.")
        yield Update("result")

    async def _items(self, response: httpx2.Response, sse: bool) -> AsyncIterator[Any]:
        splitter = LineSplitter(self._limit)
        if sse:
            async for event in httpx2.EventSource(response, max_event_size=self._limit):
                yield _json_or_text(event.data.encode())
            return
        async for data in response.aiter_raw():
            for line in splitter.feed(data):
                yield _json(line)
        for line in splitter.finish():
            yield _json(line)

    async def _value(self, response: httpx2.Response, strict: bool = True) -> Any:
        content = await self._read(response)
        if not content.strip():
            return None
        return _json(content) if strict and _media_type(response) != "text/plain" else _json_or_text(content)

    async def _read(self, response: httpx2.Response) -> bytes:
        content = bytearray()
        async for data in response.aiter_raw():
            content += data
            if len(content) > self._limit:
                raise bad_reply(f"The reply is larger than {self._limit} bytes (max_message).")
        return bytes(content)


def _media_type(response: httpx2.Response) -> str:
    return str(response.headers.get("content-type", "")).partition(";")[0].strip().lower()


def _json(text: bytes | Problem) -> Any:
    try:
        if isinstance(text, Problem):
            raise text
        return jsontext.loads(text, "The reply")
    except Problem as problem:
        raise bad_reply(problem.detail) from None


def _json_or_text(text: bytes) -> Any:
    try:
        return jsontext.loads(text)
    except Problem:
        return text.decode(errors="replace")


def _as_task(value: Any, status: str) -> dict[str, Any]:
    """A server of ours answers with its task. For any other, the status line says how far it has come."""
    if isinstance(value, dict) and value.keys() >= _TASK_MEMBERS:
        return value
    return {"status": status, "result" if status == "succeeded" else "progress": value}


def _refusal(response: httpx2.Response, content: bytes) -> Problem:
    """From a problem document, or from the draft's error object."""
    problem = problem_of(response.status_code, response.headers, content)
    document = _json_or_text(content)
    error = member(document, "error", dict)
    if response.is_error and member(error, "message", str) and "detail" not in document:
        facts = {name: value for name, value in error.items() if name not in ("type", "title", "message")}
        problem = Problem.from_dict(facts | {"status": response.status_code, "detail": error["message"]})
        problem.headers = dict(response.headers)
    return problem
