"""Responses that are written as they come: server-sent events, and a call's events as those or as NDJSON."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping

from agentserve.core.calls import Call, Event
from agentserve.core.frames.encoding import encode_anonymous, with_reply_meta
from agentserve.core.frames.outbox import Outbox
from agentserve.core.limits import Limits
from agentserve.core.media import NDJSON, SSE, stream_format, stream_type
from agentserve.core.problems import stalled
from agentserve.core.values import jsontext
from agentserve.transports.http.replies import encode_headers, reply
from agentserve.transports.http.requests import HttpRequest

_HEARTBEATS = {SSE: b": heartbeat\n\n", NDJSON: b'{"event":"heartbeat"}\n'}


def server_sent_event(data: bytes, name: str = "", seq: int | None = None) -> bytes:
    """`data` is one line."""
    named = b"event: %b\n" % name.encode() if name else b""
    return b"%b%bdata: %b\n\n" % (named, b"" if seq is None else b"id: %d\n" % seq, data)


class StreamedResponse:
    """It begins with the first write, so that an early error keeps its own status. Its owner must `close` it.

    `headers` is asked at that moment. From then on, a silence has heartbeats.
    """

    _outbox: Outbox[bytes]  # made at the beginning, since many responses turn out to be plain
    _writer: asyncio.Task[None] | None = None

    def __init__(
        self, request: HttpRequest, limits: Limits, headers: Callable[[], Mapping[str, str]], kind: str = SSE
    ) -> None:
        self._request = request
        self._limits = limits
        self._headers = headers
        self._kind = kind
        self._quiet = True
        self._timer = asyncio.get_running_loop().call_later(limits.heartbeat, self._beat)

    @property
    def begun(self) -> bool:
        return self._writer is not None

    def write(self, data: bytes) -> Awaitable[None]:
        """Waits while the reader is behind."""
        self._quiet = False
        return (self._outbox if self._writer else self._begin()).put(data, len(data))

    def put_nowait(self, data: bytes) -> bool:
        """False, with nothing written, while the reader is behind."""
        self._quiet = False
        return (self._outbox if self._writer else self._begin()).put_nowait(data, len(data))

    async def send(self, document: object, name: str = "") -> None:
        """JSON as a server-sent event."""
        await self.put(server_sent_event(jsontext.dumps(document), name))

    async def put(self, data: bytes) -> None:
        """A reader that stalls is dropped, without the stream's proper end, and that is raised."""
        if self.put_nowait(data):
            return
        try:
            async with asyncio.timeout(self._limits.stall_timeout):
                await self.write(data)
        except TimeoutError:
            self.close()
            raise stalled(self._limits.stall_timeout) from None

    async def end(self, last: bytes = b"") -> None:
        """Returns once all is written, or the reader has stalled."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._limits.stall_timeout):
                if last:
                    await self.write(last)
                if self._writer is not None:
                    self._outbox.close()
                    await asyncio.wait([self._writer])

    def close(self) -> None:
        self._timer.cancel()
        if self._writer is not None:
            self._outbox.close()
            self._writer.cancel()

    def _is_due(self) -> bool:
        """Whether a heartbeat may begin the response."""
        return False

    def _lost(self) -> None:
        """The reader has gone."""

    def _begin(self) -> Outbox[bytes]:
        if self._writer is None:
            self._outbox = Outbox()
            self._writer = asyncio.create_task(self._pump())
        return self._outbox

    def _beat(self) -> None:
        if self._quiet and (self.begun or self._is_due()):
            self._begin().offer(_HEARTBEATS[self._kind])
        self._quiet = True
        self._timer = asyncio.get_running_loop().call_later(self._limits.heartbeat / 2, self._beat)

    async def _pump(self) -> None:
        send = self._request.send
        headers = {
            **self._headers(),
            "content-type": self._kind,
            "cache-control": "no-store, no-transform",
            "x-accel-buffering": "no",  # or nginx holds events back
        }
        try:
            await send({"type": "http.response.start", "status": 200, "headers": encode_headers(headers)})
            while parts := await self._outbox.take():
                await send({"type": "http.response.body", "body": b"".join(parts), "more_body": True})
            await send({"type": "http.response.body"})
        except OSError:
            self._lost()
        finally:
            self._outbox.close()


class EventStream(StreamedResponse):
    """A call's events. A call that turns out not to stream is answered like any other."""

    def __init__(self, request: HttpRequest, call: Call, limits: Limits, always: bool = False) -> None:
        accept = request.headers.get("accept", "")
        super().__init__(request, limits, lambda: call.reply_meta, stream_format(accept) or NDJSON)
        self._call = call
        self._asked = always or stream_type(accept) is not None

    async def emit(self, event: Event) -> None:
        if self._writer is None and not self._is_due():
            return
        if event.kind == "opened":  # the response's head says as much, but proxies may hold a bare head back
            self._begin().offer(_HEARTBEATS[self._kind])
        else:
            await self.write(self._encode(event))

    async def finish(self, event: Event) -> None:
        self._timer.cancel()
        if self.begun or ((event.kind == "result" or event.seq is not None) and self._is_due()):
            await self.end(self._encode(with_reply_meta(event, self._call)))
        else:
            await reply(self._request, self._call, event)

    def _begin(self) -> Outbox[bytes]:
        self._call.responding = True
        return super()._begin()

    def _encode(self, event: Event) -> bytes:
        frame = encode_anonymous(event)
        return server_sent_event(frame, event.kind, event.seq) if self._kind == SSE else frame + b"\n"

    def _is_due(self) -> bool:
        target = self._call.target
        return self._asked or (target is not None and target.signature.streams)

    def _lost(self) -> None:
        self._call.cancel()
