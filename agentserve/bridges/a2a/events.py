"""A stream's responses as server-sent events."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping

from agentserve.bridges.a2a.errors import stalled
from agentserve.core import jsontext
from agentserve.core.limits import Limits
from agentserve.core.media import SSE
from agentserve.core.outbox import Outbox
from agentserve.transports.http.replies import encode_headers
from agentserve.transports.http.requests import Request

_HEADERS = {"content-type": SSE, "cache-control": "no-store, no-transform", "x-accel-buffering": "no"}


class EventSource:
    """The response begins with the first event, so that an early error keeps its own status."""

    def __init__(self, request: Request, limits: Limits, headers: Mapping[str, str]) -> None:
        self._request = request
        self._limits = limits
        self._headers = headers
        self._outbox = Outbox[bytes]()
        self._writer: asyncio.Task[None] | None = None

    @property
    def begun(self) -> bool:
        return self._writer is not None

    async def send(self, document: object, error: bool = False) -> None:
        """A reader that stalls is dropped, without the stream's proper end."""
        self._writer = self._writer or asyncio.create_task(self._write())
        data = b"%bdata: %b\n\n" % (b"event: error\n" * error, jsontext.dumps(document))
        try:
            async with asyncio.timeout(self._limits.stall_timeout):
                await self._outbox.put(data, len(data))
        except TimeoutError:
            self.close()
            raise stalled(self._limits) from None

    async def finish(self) -> None:
        self._outbox.close()
        if self._writer is not None:
            await asyncio.wait([self._writer], timeout=self._limits.stall_timeout)

    def close(self) -> None:
        self._outbox.close()
        if self._writer is not None:
            self._writer.cancel()

    async def _write(self) -> None:
        send = self._request.send
        headers = encode_headers({**self._headers, **_HEADERS})
        with contextlib.suppress(OSError), contextlib.closing(self._outbox):
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            while parts := await self._take():
                await send({"type": "http.response.body", "body": b"".join(parts), "more_body": True})
            await send({"type": "http.response.body"})

    async def _take(self) -> list[bytes]:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._limits.heartbeat):
                return await self._outbox.take()
        return [b": heartbeat\n\n"]
