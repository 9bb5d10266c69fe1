"""The HTTP response to one request: plain JSON, or an event stream once there is more to say."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping

from agentserve.bridges.mcp.exchange import Message
from agentserve.core import jsontext
from agentserve.core.limits import Limits
from agentserve.core.media import SSE
from agentserve.core.outbox import Outbox
from agentserve.transports.http.replies import encode_headers, respond
from agentserve.transports.http.requests import Request

_STREAM_HEADERS = encode_headers(
    {"content-type": SSE, "cache-control": "no-store, no-transform", "x-accel-buffering": "no"}
)


async def respond_json(
    request: Request, status: int, message: Message, headers: Mapping[str, str] | None = None
) -> None:
    fixed = {"content-type": "application/json", "cache-control": "no-store"}
    await respond(request, status, {**(headers or {}), **fixed}, jsontext.dumps(message))


class Reply:
    """Nothing is written until there is a message or a heartbeat, so a refusal keeps its own status."""

    def __init__(self, request: Request, limits: Limits) -> None:
        self._request = request
        self._limits = limits
        self._outbox: Outbox[bytes] | None = None
        self._writer: asyncio.Task[None] | None = None
        self._timer = asyncio.get_running_loop().call_later(limits.heartbeat, self._beat)

    async def send(self, message: Message) -> None:
        event = b"event: message\ndata: %b\n\n" % jsontext.dumps(message)
        await self._stream().put(event, len(event))

    async def finish(self, message: Message, status: int, headers: Mapping[str, str]) -> None:
        self._timer.cancel()
        if self._writer is None:
            await respond_json(self._request, status, message, headers)
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._limits.stall_timeout):
                await self.send(message)
                self._stream().close()
                await asyncio.wait([self._writer])

    def close(self) -> None:
        self._timer.cancel()
        if self._writer is not None:
            self._writer.cancel()
            self._stream().close()

    def _stream(self) -> Outbox[bytes]:
        if self._outbox is None:
            self._outbox = Outbox()
            self._writer = asyncio.create_task(self._write(self._outbox))
        return self._outbox

    def _beat(self) -> None:
        self._stream().offer(b": heartbeat\n\n")
        self._timer = asyncio.get_running_loop().call_later(self._limits.heartbeat, self._beat)

    async def _write(self, outbox: Outbox[bytes]) -> None:
        send = self._request.send

        async def write(events: list[bytes]) -> None:
            await send({"type": "http.response.body", "body": b"".join(events), "more_body": True})

        with contextlib.closing(outbox), contextlib.suppress(OSError):
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await outbox.pump(write)
            await send({"type": "http.response.body"})
