"""The connector for A2A: JSON-RPC of 1.0 and 0.3, and REST of 1.0. It needs no SDK."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import AsyncGenerator
from typing import Any
from urllib.parse import quote

from agentserve.client.connectors.http_replies import server_sent_events
from agentserve.client.foreign.a2a_errors import problem_of
from agentserve.client.foreign.a2a_parts import Json, content_of, data_part, value_of, without_emitted
from agentserve.client.foreign.a2a_tasks import RemoteTask
from agentserve.client.foreign.web import (
    Exchange,
    Updates,
    Web,
    WebConnector,
    media_type,
    no_such_question,
    parsed,
    refuse_what_is_lacking,
)
from agentserve.client.messages import PASSING, ClientRequest, Conversation, Update, naming
from agentserve.client.resolution import ForeignEndpoint
from agentserve.core.backoff import Backoff
from agentserve.core.media import SSE
from agentserve.core.meta import CONVERSATION, asks_for_task
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.core.values.parameters import as_object

Events = AsyncGenerator[Json, None]

# Each method's name in 0.3, and its route in REST.
_METHODS = {
    "SendMessage": ("message/send", "POST", "/message:send"),
    "SendStreamingMessage": ("message/stream", "POST", "/message:stream"),
    "GetTask": ("tasks/get", "GET", "/tasks/{}"),
    "SubscribeToTask": ("tasks/resubscribe", "POST", "/tasks/{}:subscribe"),
    "CancelTask": ("tasks/cancel", "POST", "/tasks/{}:cancel"),
}
_STREAMED = ("SendStreamingMessage", "SubscribeToTask")
_LEGACY_KINDS = {"status-update": "statusUpdate", "artifact-update": "artifactUpdate"}
_NOT_HEADERS = ("prefer", "idempotency-key")  # the message says these
_POLLING = Backoff(0.1, 2.0)


class A2aConnector(WebConnector):
    """The endpoint's details are its interface on the card, and `streaming` if the agent offers that.

    With `blocking`, a message that is not streamed is answered when its task ends, and not as it begins.
    """

    def __init__(self, endpoint: ForeignEndpoint, web: Web) -> None:
        self._endpoint = endpoint
        self._web = web

    async def open(self, request: ClientRequest) -> Conversation:
        refuse_what_is_lacking("A2A", request)
        return Exchange(_A2aCall(self._endpoint, self._web, request).updates(), "A2A")


class _A2aCall:
    def __init__(self, endpoint: ForeignEndpoint, web: Web, request: ClientRequest) -> None:
        self._url, self._interface = endpoint.url, endpoint.details
        self._legacy = self._interface["protocolVersion"] == "0.3"
        self._web = web
        self._request = request
        self._headers = {name: text for name, text in request.meta.items() if name not in _NOT_HEADERS}
        self._headers["a2a-version"] = self._interface["protocolVersion"]

    def updates(self) -> Updates:
        if self._request.op == "call":
            return self._call()
        return self._watch() if self._request.op == "task.watch" else self._operate()

    async def _call(self) -> Updates:
        request, meta = self._request, self._request.meta
        params = as_object(request.params)
        # Most A2A agents read nothing but text.
        text = params.get("text", params.get("message")) if len(params) == 1 else None
        message = self._message(text if isinstance(text, str) else params, meta.get("idempotency-key"))
        if isinstance(text, str):  # a server of ours need not guess whose it is
            message["parts"][0]["metadata"] = {"parameter": next(iter(params))}
        message |= {"metadata": {"skill": request.skill}} if request.skill else {}
        message |= {"contextId": meta[CONVERSATION]} if CONVERSATION in meta else {}
        detached = asks_for_task(meta)
        if self._interface.get("streaming") and not detached:
            events = self._send("SendStreamingMessage", {"message": message})
        else:
            waits = self._interface.get("blocking") and not detached
            events = self._send("SendMessage", {"message": message, **({} if waits else self._at_once)})
        async with contextlib.AsyncExitStack() as stack:
            first = await anext(await stack.enter_async_context(contextlib.aclosing(events)))
            (body,) = first.values()
            context = {CONVERSATION: body.get("contextId")}
            if "message" in first:
                parts = body["parts"]
                for part in parts if request.eventful else ():
                    yield naming(Update("chunk", content_of(part)), context)
                yield naming(Update("result", value_of(without_emitted(parts))), context)
                return
            task = self._task(body["id" if "task" in first else "taskId"])
            task.apply(first)
            record = task.record()
            if not detached:  # a second request would miss what the agent says meanwhile
                rest = _resumed(first, events)
                await anext(rest)
                self._web.hold(self._key(task.id), rest)
                stack.pop_all()
            yield naming(Update("accepted", record), context)

    async def _watch(self) -> Updates:
        """Reads a stream while the task runs, where there is one, and otherwise polls."""
        operands = self._request.operands or {}
        task = self._task(operands["task"], operands.get("after", 0))
        events, pauses = self._web.take(self._key(task.id)), _POLLING.delays()
        streaming, polled = self._interface.get("streaming"), False
        while True:
            if events is None:
                subscribes = polled and streaming and task.question is None
                events, polled = (
                    self._subscribe(task.id) if subscribes else self._get(task.id),
                    not subscribes,
                )
            async with contextlib.aclosing(events):
                async for event in events:
                    yield Update("heartbeat")
                    for update in task.apply(event):
                        pauses = _POLLING.delays()
                        yield update
                    if task.question is not None:
                        break  # the answer begins another stream, and this one may never speak again
            events = None
            if not (polled and streaming and task.question is None):
                await asyncio.sleep(next(pauses))

    async def _subscribe(self, task_id: str) -> Events:
        """A task that has just ended refuses this, and the next poll tells how it ended."""
        try:
            async with contextlib.aclosing(self._send("SubscribeToTask", {"id": task_id})) as events:
                async for event in events:
                    yield event
        except Problem as problem:
            if problem.status in PASSING - {502}:
                raise

    def _get(self, task_id: str) -> Events:
        return self._send("GetTask", {"id": task_id})

    async def _operate(self) -> Updates:
        op, operands = self._request.op, self._request.operands or {}
        task = self._task(operands["task"])
        if op == "task.cancel":
            await self._cancel(task)
        else:
            task.apply(await _only(self._get(task.id)))
        if op == "task.answer":
            if task.question is None or operands.get("question") not in (None, task.question["id"]):
                raise no_such_question()
            message = self._message(jsontext.loads(operands.get("data", b"null")))
            message |= {"taskId": task.id, **({"contextId": task.context} if task.context else {})}
            task.apply(await _only(self._send("SendMessage", {"message": message, **self._at_once})))
        yield Update("result", task.record())

    async def _cancel(self, task: RemoteTask) -> None:
        try:
            task.apply(await _only(self._send("CancelTask", {"id": task.id})))
        except Problem as problem:
            if problem.code != "task-not-cancelable":
                raise
            task.apply(await _only(self._get(task.id)))
            if task.status != "cancelled":
                raise Problem.of("conflict", problem.detail) from None

    @property
    def _at_once(self) -> Json:
        return {"configuration": {"blocking": False} if self._legacy else {"returnImmediately": True}}

    def _task(self, task_id: str, after: int = 0) -> RemoteTask:
        return RemoteTask(task_id, self._request.agent, self._request.skill, after, self._web.limit)

    def _key(self, task_id: str) -> tuple[str | None, ...]:
        """A held stream goes only to a watch with the credentials that opened it."""
        return self._url, task_id, *map(self._headers.get, ("authorization", "x-api-key", "cookie"))

    def _message(self, value: Any, message_id: str | None = None) -> Json:
        part = {"text": value} if isinstance(value, str) else None
        if not self._legacy:
            members = {"role": "ROLE_USER", "parts": [part or data_part(value)]}
        else:  # its data is always an object
            part = part or data_part(value if isinstance(value, dict) else {"value": value})
            members = {"kind": "message", "role": "user", "parts": [{"kind": next(iter(part)), **part}]}
        return {"messageId": message_id or str(uuid.uuid4()), **members}

    async def _send(self, method: str, params: Json) -> Events:
        """The reply, or each event of a stream, as 1.0 writes a stream's."""
        older, verb, path = _METHODS[method]
        url, tenant = self._url, self._interface.get("tenant")
        rpc = self._interface["protocolBinding"] == "JSONRPC"
        body: Json | None = params
        if rpc:
            params |= {"tenant": tenant} if tenant else {}
            verb, name = "POST", older if self._legacy else method
            body = {"jsonrpc": "2.0", "id": 1, "method": name, "params": params}
        else:
            url = url.rstrip("/") + (f"/{quote(tenant)}" if tenant else "")
            url += path.format(quote(params.get("id", ""), safe=""))
            body = None if verb == "GET" else params

        def read(document: Json) -> Json:
            if document.get("error"):
                raise problem_of(document["error"], reply.status_code, reply.headers)
            return _as_event(document["result"] if rpc else document)

        headers = self._headers | ({"accept": f"{SSE}, application/json"} if method in _STREAMED else {})
        async with self._web.request(verb, url, headers, body) as reply:
            if reply.is_success and media_type(reply) == SSE:
                async for event in server_sent_events(reply.aiter_raw(), self._web.limit):
                    if event.data:
                        yield read(parsed(event.data.encode()))
                return
            content = await self._web.read(reply)
        if not reply.is_success:
            error = (jsontext.object_in(content) or {}).get("error")
            raise problem_of(error, reply.status_code, reply.headers)
        yield read(parsed(content))


def _as_event(reply: Json) -> Json:
    for name in ("task", "message", "statusUpdate", "artifactUpdate"):
        if isinstance(reply.get(name), dict):
            return {name: reply[name]}
    return {_LEGACY_KINDS.get(reply.get("kind", "")) or ("message" if "parts" in reply else "task"): reply}


async def _only(events: Events) -> Json:
    async with contextlib.aclosing(events):
        return await anext(events)


async def _resumed(first: Json, rest: Events) -> Events:
    """Its first item is to be dropped: a generator that has not begun could not close `rest`."""
    async with contextlib.aclosing(rest):
        yield {}
        yield first
        async for event in rest:
            yield event
