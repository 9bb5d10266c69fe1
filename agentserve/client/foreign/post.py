"""An endpoint that an AgentCard, an AX document or a metadata record names: one POST of JSON to its URL."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urlsplit

import httpx2

from agentserve.client.connectors import http_replies, unrouted
from agentserve.client.foreign.web import (
    Exchange,
    Updates,
    Web,
    WebConnector,
    media_type,
    not_offered,
    parsed,
)
from agentserve.client.messages import (
    ClientRequest,
    Connector,
    Conversation,
    Update,
    bad_reply,
    naming,
    problem_of,
)
from agentserve.client.net.fetching import joined, web_url
from agentserve.client.resolution import ForeignEndpoint, origin_of
from agentserve.core.meta import retry_after
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.core.values.parameters import as_object
from agentserve.descriptors.reading.profiles import member
from agentserve.tasks.routes import ROUTES

_ACCEPT = {"accept": "application/json, */*;q=0.1"}
_TASK_MEMBERS = frozenset({"id", "status", "agent", "skill"})
_NOT_SERVED = (404, 405)


class PostConnector(WebConnector):
    """A task here is known by the Location of its 202.

    `by_path` reaches the same URL as one of ours would be, with the skill as a further segment.
    """

    def __init__(
        self, endpoint: ForeignEndpoint, web: Web, by_path: Callable[[], Connector] | None = None
    ) -> None:
        self._url = endpoint.url
        self._operation = endpoint.details.get("operation")  # to be named in the body
        self._by_path = by_path if endpoint.details.get("by_path") else None
        self._is_base = endpoint.details.get("is_base")  # a record's own, which may be above `/invoke`
        self._web = web

    async def open(self, request: ClientRequest) -> Conversation:
        if request.op == "call" and request.inputs is None:
            return Exchange(self._call(request), "JSON")
        place = str((request.operands or {}).get("task"))
        if request.op in ROUTES and place.startswith(("https://", "http://")):
            web_url(place)
            if origin_of(place) != origin_of(self._url):  # it would be sent the credentials
                raise Problem.of("task-not-found", "That task is not at this agent's origin.")
            return Exchange(self._operate(request, place), "JSON")
        if self._by_path is None:
            what = "input stream" if request.op == "call" else f"{request.op}, but for a task that it gave"
            raise not_offered("POST", what)
        return await self._by_path().open(request)

    async def _call(self, request: ClientRequest) -> Updates:
        params = as_object(request.params)
        body = {"operation": self._operation, **params} if self._operation else params
        async with self._web.request("POST", self._url, _ACCEPT | request.meta, body) as response:
            if response.status_code in _NOT_SERVED:
                content = await self._web.read(response)
                refusal = _refusal(response, content)
                second = self._second_place(request, response.status_code)
                if second is None or await self._may_have_run(response, content, request):
                    raise refusal
                updates = _elsewhere(second(), request, refusal)
            else:
                updates = (
                    self._accepted(response)
                    if response.status_code == 202
                    else self._updates(response, request)
                )
            async with contextlib.aclosing(updates):
                async for update in updates:
                    yield naming(update, response.headers)

    def _second_place(self, request: ClientRequest, status: int) -> Callable[[], Connector] | None:
        """HAIDIP says to call a record's endpoint, and in its own example calls ENDPOINT/invoke."""
        parts = urlsplit(self._url)
        if self._is_base and not (path := parts.path.rstrip("/")).endswith("/invoke"):
            url = parts._replace(path=f"{path}/invoke").geturl()
            below = ForeignEndpoint.of("post", url, operation=self._operation)
            return lambda: PostConnector(below, self._web)
        # Without a skill there is no other path, but there is another method.
        return self._by_path if request.skill is not None or status == 405 else None

    async def _may_have_run(self, reply: httpx2.Response, content: bytes, request: ClientRequest) -> bool:
        """A 404 may be the skill's own, and then it must not run again."""
        if reply.status_code == 405:
            return False
        if not unrouted.is_stock(reply.headers, content):
            return True
        try:
            async with self._web.request("OPTIONS", self._url, request.meta) as router:
                return unrouted.has_route(router.status_code, router.headers)
        except Problem:  # raised, it would pass for a call that was never sent
            return True

    async def _accepted(self, response: httpx2.Response) -> Updates:
        value = await self._value(response, strict=False)
        place = joined(self._url, response.headers.get("location", ""))
        web_url(place)
        # That place will be sent the credentials, so it must be the agent's own.
        if "location" in response.headers and origin_of(place) == origin_of(self._url):
            yield Update("accepted", _as_task(value, "running") | {"id": place})
        else:
            yield Update("deferred", value)
            raise bad_reply("The agent answered 202 without a Location of its own, so it cannot be followed.")

    async def _operate(self, request: ClientRequest, place: str) -> Updates:
        route, operands = ROUTES[request.op], dict(request.operands or {})
        del operands["task"]
        headers, url = _ACCEPT | request.meta, place + route.path.partition("{task}")[2]
        if request.op == "task.get":
            task, _ = await self._task(place, headers)
            yield Update("result", _by_url(task, place) | {"id": place})
            return
        watching = request.op == "task.watch"
        resumed = {"last-event-id": str(operands.pop("after", 0))} if watching else {}
        body = {name: parsed(one) if type(one) is bytes else one for name, one in operands.items()}
        if not route.has_body and operands:
            url = str(httpx2.URL(url, params=operands))
        async with self._web.request(
            route.method, url, headers | resumed, body if route.has_body else None
        ) as response:
            if not watching or _is_stream(response):
                async for update in self._updates(response, request):
                    yield update if watching else update._replace(data=_by_url(update.data, place))
                return
        while True:  # it keeps no log, so only its end can be told
            task, pause = await self._task(place, headers)
            if task["status"] == "succeeded":
                yield Update("result", task.get("result"))
            elif task["status"] in ("failed", "cancelled"):
                yield Update("error", Problem.from_dict(member(task, "error", dict)), 1)
            yield Update("heartbeat")
            await asyncio.sleep(pause)

    async def _task(self, place: str, headers: dict[str, str]) -> tuple[dict[str, Any], float]:
        """With the seconds until it is worth asking again."""
        async with self._web.request("GET", place, headers) as response:
            if not response.is_success:
                raise _refusal(response, await self._web.read(response))
            status = "running" if response.status_code == 202 else "succeeded"
            pause = max(0.05, retry_after(response.headers.get("retry-after"), 1))
            return _as_task(await self._value(response, status != "running"), status), pause

    async def _updates(self, response: httpx2.Response, request: ClientRequest) -> Updates:
        if not response.is_success:
            raise _refusal(response, await self._web.read(response))
        if not _is_stream(response):
            yield Update("result", await self._value(response))
            return
        yield Update("opened")
        updates = http_replies.updates_in(
            response.aiter_raw(), media_type(response), request, self._web.limit
        )
        try:
            async with contextlib.aclosing(updates):
                async for update in updates:
                    yield update
        except ConnectionError:  # the body was whole, so asking again would not help
            raise bad_reply("The stream stopped before its last event.") from None

    async def _value(self, response: httpx2.Response, strict: bool = True) -> Any:
        content = await self._web.read(response)
        if not content.strip():
            return None
        return parsed(content) if strict and media_type(response) != "text/plain" else _json_or_text(content)


async def _elsewhere(second: Connector, request: ClientRequest, refusal: Problem) -> Updates:
    """Some hosts serve only a path below, or only GET. If that is not there either, the first refusal stands."""
    async with contextlib.aclosing(await second.open(request)) as conversation:
        update = await conversation.next()
        if update.kind == "error" and update.data.status in _NOT_SERVED and refusal.status == 404:
            raise refusal
        while True:
            yield update
            update = await conversation.next()


def _is_stream(response: httpx2.Response) -> bool:
    return response.is_success and http_replies.is_stream(media_type(response))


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


def _by_url(value: Any, place: str) -> Any:
    """In a task of ours, each task's id becomes its URL, which is beside `place`."""
    if not (isinstance(value, dict) and value.keys() >= _TASK_MEMBERS):
        return value
    named = [name for name in ("id", "retry_of", "retried_as") if member(value, name, str)]
    return value | {name: f"{place.rpartition('/')[0]}/{quote(value[name], safe='')}" for name in named}


def _refusal(response: httpx2.Response, content: bytes) -> Problem:
    """From a problem document, or from the draft's error object."""
    problem = problem_of(response.status_code, response.headers, content)
    document = _json_or_text(content)
    error = member(document, "error", dict)
    if response.is_error and member(error, "message", str) and "detail" not in document:
        facts = {name: value for name, value in error.items() if name not in ("type", "title", "message")}
        if response.status_code == 401:  # by this code a client knows to replace its token
            facts["code"] = "unauthenticated"
        problem = Problem.from_dict(facts | {"status": response.status_code, "detail": error["message"]})
        problem.headers = dict(response.headers)
    return problem
