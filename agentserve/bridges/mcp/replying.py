"""The HTTP response to one request: plain JSON, or an event stream once there is more to say."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Mapping

from agentserve.bridges.framing import EventSource
from agentserve.bridges.mcp.exchange import Message
from agentserve.core import jsontext, media
from agentserve.core.calls import Call
from agentserve.core.limits import Limits
from agentserve.core.problems import Problem
from agentserve.transports.http.replies import respond
from agentserve.transports.http.requests import Request


async def respond_json(
    request: Request, status: int, message: Message, headers: Mapping[str, str] | None = None
) -> None:
    fixed = {"content-type": media.JSON, "cache-control": "no-store"}
    await respond(request, status, {**(headers or {}), **fixed}, jsontext.dumps(message))


class Reply:
    """Nothing is written until there is a message or a heartbeat, so a refusal keeps its own status.

    A client that takes no event stream gets the response alone.
    """

    def __init__(self, request: Request, call: Call, limits: Limits) -> None:
        self.streams = _takes_events(request.headers.get("accept", "*/*"))
        self._request = request
        self._call = call
        self._limits = limits
        self._events: EventSource | None = None
        self._timer = asyncio.get_running_loop().call_later(limits.heartbeat, self._beat)

    async def send(self, message: Message) -> None:
        if self.streams:
            await self._stream().send(message, b"message")

    async def finish(self, message: Message, status: int, headers: Mapping[str, str]) -> None:
        self._timer.cancel()
        if self._events is None:
            await respond_json(self._request, status, message, {**self._call.reply_meta, **headers})
            return
        with contextlib.suppress(Problem):  # the reader has stalled
            await self.send(message)
            await self._events.finish()

    def close(self) -> None:
        self._timer.cancel()
        if self._events is not None:
            self._events.close()

    def _stream(self) -> EventSource:
        call = self._call
        self._events = self._events or EventSource(self._request, self._limits, lambda: call.reply_meta)
        return self._events

    def _beat(self) -> None:
        if self.streams and self._events is None:
            self._stream().beat()


@functools.lru_cache(maxsize=16)
def _takes_events(accept: str) -> bool:
    return media.negotiate(accept or "*/*", [media.SSE]) is not None
