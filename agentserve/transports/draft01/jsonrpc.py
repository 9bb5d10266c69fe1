"""JSON-RPC 2.0 on a WebSocket, translated to frames and back."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import orjson

from agentserve.core.calls import FINAL_EVENTS, Call, Event
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.frames.encoding import CallId, EventWithMeta, Frame
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.transports.draft01.routes import locate
from agentserve.transports.draft01.state import lift_identifiers
from agentserve.transports.lines import LineSession

_PARSE_ERROR, _INVALID_REQUEST, _SERVER_ERROR = -32700, -32600, -32000
_CODES = {
    "agent-not-found": -32601,
    "skill-not-found": -32601,
    "invalid-input": -32602,
    "malformed": -32602,
    "internal": -32603,
}
# No agent may be called `tasks`, so these hide no skill.
_TASK_METHODS = {f"tasks/{name}": f"task.{name}" for name in ("get", "list", "answer", "cancel", "delete")}
_LARGEST_BATCH = 64


@dataclass(slots=True)
class _Batch:
    awaited: int
    responses: list[bytes] = field(default_factory=list)


@dataclass(slots=True)
class _Request:
    id: bytes | None  # as JSON; None for a notification, which gets no response
    batch: _Batch | None = None
    code: int | None = None  # of a fault in the request itself
    version: str | None = None
    call: Call | None = None


class JsonRpcSession(LineSession):
    """Takes a LineSession's arguments. A request cannot be followed up, so its call is like one over HTTP."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        write: Callable[[bytes], Awaitable[None]],
        transport: str,
        *,
        prepare: Callable[[Call], None],
        **options: Any,
    ) -> None:
        async def write_each(lines: bytes) -> None:  # a JSON-RPC client parses a message as one value
            for line in lines.splitlines(keepends=True):
                await write(line)

        super().__init__(dispatcher, write_each, transport, prepare=self._prepare, **options)
        self._catalog = dispatcher.catalog
        self._agent: str | None = options.get("agent")
        self._prepare_first = prepare
        self._requests: dict[CallId, _Request] = {}
        self._numbers = itertools.count()
        self._starting = _Request(None)
        self._spoken = False

    async def take(self, message: bytes) -> bool:
        """False if the message is not JSON-RPC, and so is left to be read as frames."""
        if not self._spoken and b'"jsonrpc"' not in message and b'"capability"' not in message:
            return False
        try:
            values = _values(message)
        except Problem as problem:
            if not self._spoken and b'"jsonrpc"' not in message[:32]:
                return False
            await self._refuse(_Request(b"null"), problem, _PARSE_ERROR)
            return True
        first = values[0] if values else None
        if not _is_request(first[0] if type(first) is list and first else first) and (
            not self._spoken or (type(first) is dict and "method" not in first and "id" in first)
        ):
            return False
        self._spoken = True
        for value in values:
            if type(value) is not list:
                await self._start(value, None)
            elif 0 < len(value) <= _LARGEST_BATCH:
                batch = _Batch(len(value))
                for member in value:
                    await self._start(member, batch)
            else:
                unfit = Problem.of("malformed", f"A batch holds 1 to {_LARGEST_BATCH} requests.")
                await self._refuse(_Request(b"null"), unfit, _INVALID_REQUEST)
        return True

    async def _start(self, value: Any, batch: _Batch | None) -> None:
        given = value if type(value) is dict else {}
        name, method = given.get("id"), given.get("method", given.get("capability"))
        named = name is None or type(name) in (str, int) or (type(name) is float and math.isfinite(name))
        request = _Request(jsontext.dumps(name if named else None), batch)
        if not (
            named and _is_request(given) and type(method) is str and given.get("jsonrpc", "2.0") == "2.0"
        ):
            detail = 'A request is {"jsonrpc": "2.0", "id": ID, "method": "AGENT/SKILL", "params": {...}}.'
            await self._refuse(request, Problem.of("malformed", detail), _INVALID_REQUEST)
            return
        if "id" not in given:
            request.id = None
        try:
            frame = self._frame(method, given.get("params"), request)
        except Problem as problem:
            await self._refuse(request, problem, _CODES["skill-not-found"])
            return
        self._starting = request
        await self.connection.receive(frame | {"id": self._enter(request), "meta": given.get("meta")})

    def _frame(self, method: str, params: Any, request: _Request) -> Frame:
        if method in _TASK_METHODS:
            operands = dict(params) if type(params) is dict else {}
            if "taskId" in operands:
                operands["task"] = operands.pop("taskId")
            return operands | {"op": _TASK_METHODS[method]}
        agent, request.version, skill = locate(self._catalog, method, self._agent)
        return {"agent": agent, "skill": skill, "params": None if params == [] else params}

    def _prepare(self, call: Call) -> None:
        self._prepare_first(call)
        self._starting.call = call
        call.version = self._starting.version or call.version
        call.input = call.respondent = None
        if "window" in call.meta:
            raise Problem.of("malformed", "JSON-RPC has no credit, so it takes no window. Use frames.")
        if call.op == "call":
            lift_identifiers(self._catalog, call)

    def _enter(self, request: _Request) -> int:
        """The frame handler gets ids of our own, since JSON-RPC's may be absent, null or repeated."""
        number = next(self._numbers)
        self._requests[number] = request
        return number

    async def _refuse(self, request: _Request, problem: Problem, code: int) -> None:
        request.code = code
        await self.connection.refuse(self._enter(request), problem)

    async def _send(self, call_id: CallId, event: Event) -> None:
        # Any other message with the id would end the call for the reference client, so progress is left out.
        if event.kind not in FINAL_EVENTS and event.kind != "chunk":
            return
        request = self._requests[call_id] if event.kind == "chunk" else self._requests.pop(call_id)
        text = request.id and _response(request.id, request, event)
        if (batch := request.batch) is not None and event.kind != "chunk":
            batch.awaited -= 1
            batch.responses += [text] if text else []
            text = b"[%b]" % b",".join(batch.responses) if batch.responses and not batch.awaited else None
        if text:
            await self._outbox.put(text + b"\n", len(text))


def _is_request(value: Any) -> bool:
    """With `json_rpc=False`, the reference client names a `capability` instead."""
    return type(value) is dict and ("jsonrpc" in value or ("capability" in value and "skill" not in value))


def _values(message: bytes) -> list[Any]:
    """One value, however it is laid out, or one on each line."""
    with contextlib.suppress(Problem):
        return [jsontext.loads(message)]
    return [jsontext.loads(line) for line in message.splitlines() if line.strip()]


def _response(request_id: bytes, request: _Request, event: Event) -> bytes:
    response: dict[str, Any] = {"jsonrpc": "2.0", "id": orjson.Fragment(request_id)}
    data, call = orjson.Fragment(event.data), request.call
    if (problem := event.problem) is not None:
        code = request.code or _CODES.get(problem.code, _SERVER_ERROR)
        response["error"] = {"code": code, "message": problem.detail, "data": data}
    elif event.kind == "chunk":
        response |= {"chunk": data, "streaming": True}
    else:
        response["result"] = data
        if call and call.target and call.target.signature.streams and event.kind == "result":
            response["complete"] = True
        if call and "x-confidence" in call.reply_meta:
            response["confidence"] = orjson.Fragment(call.reply_meta["x-confidence"])
    if type(event) is EventWithMeta:
        response["meta"] = event.meta
    return jsontext.one_line(orjson.dumps(response))
