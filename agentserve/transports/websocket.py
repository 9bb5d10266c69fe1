"""The WebSocket binding: each message holds one or more frames, as lines."""

from __future__ import annotations

import logging
from functools import partial
from typing import TYPE_CHECKING, Any

from agentserve.core.calls import Call
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.problems import Problem, too_large
from agentserve.transports.http.paths import split_skill
from agentserve.transports.http.requests import CLAIM, TOO_LARGE, HttpRequest
from agentserve.transports.lines import LineSession, LineSessions

if TYPE_CHECKING:
    from agentserve.transports.draft01.jsonrpc import JsonRpcSession

# A browser cannot set a handshake's headers, but it can offer subprotocols.
SUBPROTOCOL = "agentserve"
BEARER_SUBPROTOCOL = "agentserve.bearer."


class WebSocketEndpoint:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.sessions = LineSessions()
        self.json_rpc: type[JsonRpcSession] | None = None
        self._dispatcher = dispatcher
        logging.getLogger("uvicorn.error").addFilter(_holds_no_credentials)

    async def __call__(self, request: HttpRequest) -> None:
        path = request.scope["path"]
        agent, version, skill = (None, None, None) if path == "/ws" else split_skill(path)
        if agent is not None:
            # A wrong path fails the handshake, where it is easiest to see.
            self._dispatcher.catalog.find(agent)
        subprotocol, meta = _negotiate(request.headers)
        if request.link is not None:
            memory = self._dispatcher.resources.memory
            request.link.claim_room = partial(memory.claim, request.call(None, None), shared=True)
        await request.receive()
        await request.send({"type": "websocket.accept", "subprotocol": subprotocol})

        async def write(lines: bytes) -> None:
            try:
                await request.send({"type": "websocket.send", "text": lines.decode()})
            except RuntimeError as closed:  # how ASGI servers refuse a send after the close
                raise ConnectionResetError from closed

        def prepare(call: Call) -> None:
            call.base_url = request.base_url
            if version is not None and call.agent == agent:
                call.version = version

        options: dict[str, Any] = {"peer": request.peer, "meta": meta, "agent": agent, "skill": skill}
        session = LineSession(self._dispatcher, write, "websocket", prepare=prepare, **options)
        rpc: JsonRpcSession | None = None  # made when a message first looks like one

        def abandon() -> None:
            for each in filter(None, (session, rpc)):
                each.abandon()

        if request.link is not None:
            request.link.on_lost = abandon  # reading may be paused
        self.sessions.add(session)
        try:
            while (message := await request.receive())["type"] == "websocket.receive":
                if CLAIM in message:
                    session.connection.claim = message[CLAIM]
                    continue
                if TOO_LARGE in message:
                    await session.connection.refuse(
                        None, too_large("The message", self._dispatcher.limits.max_message)
                    )
                    continue
                data = message.get("bytes") or (message.get("text") or "").encode()
                del message  # an idle connection must not keep its last one
                if rpc is None and self.json_rpc and (b'"jsonrpc"' in data or b'"capability"' in data):
                    rpc = self.json_rpc(self._dispatcher, write, "websocket", prepare=prepare, **options)
                    self.sessions.add(rpc)
                if rpc is None or not await rpc.take(data):
                    data = data if data.endswith(b"\n") else data + b"\n"
                    await session.feed(data)
                del data
                if session.connection.claim is not None:
                    session.connection.release_claim()
        finally:
            await self.sessions.end(*filter(None, (session, rpc)))


def _negotiate(headers: dict[str, str]) -> tuple[str | None, dict[str, str]]:
    """The subprotocol to answer with, which is never the token, and the calls' default meta."""
    if "sec-websocket-protocol" not in headers:
        return None, headers
    meta = dict(headers)
    offered = [name.strip() for name in meta.pop("sec-websocket-protocol").split(",")]
    tokens = [
        name.removeprefix(BEARER_SUBPROTOCOL) for name in offered if name.startswith(BEARER_SUBPROTOCOL)
    ]
    if tokens:
        if len(tokens) > 1 or SUBPROTOCOL not in offered:
            raise Problem.of(
                "malformed", f"Offer two subprotocols: {SUBPROTOCOL} and one {BEARER_SUBPROTOCOL}TOKEN."
            )
        meta["authorization"] = f"Bearer {tokens[0]}"
    return SUBPROTOCOL if SUBPROTOCOL in offered else None, meta


def _holds_no_credentials(record: logging.LogRecord) -> bool:
    """At debug level, uvicorn logs each header and frame that a WebSocket receives."""
    return record.levelno > logging.DEBUG or not str(record.msg).startswith("< ")
