"""A call's events as an NDJSON or server-sent event stream."""

from __future__ import annotations

import asyncio
import contextlib

from agentserve.core.calls import Call, Event
from agentserve.core.frames.encoding import encode_anonymous
from agentserve.core.frames.outbox import Outbox
from agentserve.core.limits import Limits
from agentserve.core.media import NDJSON, SSE, STREAM_TYPES, parse_accept
from agentserve.transports.http.replies import encode_headers, reply
from agentserve.transports.http.requests import HttpRequest


def stream_type(accept: str) -> str | None:
    """The kind of stream that the caller names. A wildcard asks for none."""
    return next(
        (found.type for found in parse_accept(accept) if found.type in STREAM_TYPES and found.quality), None
    )


class EventStream:
    """The response begins with the first event or heartbeat, so that an early error keeps its own status.

    A call that turns out not to stream is answered like any other.
    """

    def __init__(self, request: HttpRequest, call: Call, limits: Limits, always: bool = False) -> None:
        asked = stream_type(request.headers.get("accept", ""))
        self._request = request
        self._call = call
        self._limits = limits
        self._sse = asked == SSE
        self._heartbeat = b": heartbeat\n\n" if self._sse else b'{"event":"heartbeat"}\n'
        self._asked = always or asked is not None
        self._outbox = Outbox[bytes]()
        self._writer: asyncio.Task[None] | None = None
        self._quiet = True
        self._timer = asyncio.get_running_loop().call_later(limits.heartbeat, self._beat)

    async def emit(self, event: Event) -> None:
        if self._writer is None and not self._begin():
            return
        if event.kind == "opened":  # the response's head says as much, but proxies may hold a bare head back
            self._outbox.offer(self._heartbeat)
            return
        data = encode_anonymous(event)
        if self._sse:
            seq = b"" if event.seq is None else b"id: %d\n" % event.seq
            data = b"event: %b\n%bdata: %b\n" % (event.kind.encode(), seq, data)
        self._quiet = False
        await self._outbox.put(data + b"\n", len(data))

    async def finish(self, event: Event) -> None:
        self._timer.cancel()
        in_stream = event.kind == "result" or event.seq is not None
        if self._writer is None and not (in_stream and self._begin()):
            await reply(self._request, self._call, event)
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._limits.stall_timeout):
                await self.emit(event)
                self._outbox.close()
                await asyncio.wait([self._writer] if self._writer else [])

    def close(self) -> None:
        self._timer.cancel()
        if self._writer is not None:
            self._writer.cancel()

    def _begin(self) -> bool:
        target = self._call.target
        if self._asked or (target is not None and target.signature.streams):
            self._writer = asyncio.create_task(self._write())
        return self._writer is not None

    def _beat(self) -> None:
        if self._writer is None and not self._begin():
            return
        if self._quiet:
            self._outbox.offer(self._heartbeat)
        self._quiet = True
        self._timer = asyncio.get_running_loop().call_later(self._limits.heartbeat / 2, self._beat)

    async def _write(self) -> None:
        send = self._request.send
        headers = {
            **self._call.reply_meta,
            "content-type": SSE if self._sse else NDJSON,
            "cache-control": "no-store, no-transform",
            "x-accel-buffering": "no",  # or nginx holds events back
        }
        try:
            await send({"type": "http.response.start", "status": 200, "headers": encode_headers(headers)})
            while parts := await self._outbox.take():
                await send({"type": "http.response.body", "body": b"".join(parts), "more_body": True})
            await send({"type": "http.response.body"})
        except OSError:
            self._call.cancel()
        finally:
            self._outbox.close()
