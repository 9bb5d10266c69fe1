"""What the bridges share on HTTP: their routes, a JSON body, and a stream of server-sent events."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Mapping

from agentserve.core import media
from agentserve.core.frames.outbox import Outbox
from agentserve.core.limits import Limits
from agentserve.core.problems import Problem, quoted
from agentserve.core.values import jsontext
from agentserve.transports.http.app import Endpoint, HttpApp
from agentserve.transports.http.replies import encode_headers
from agentserve.transports.http.requests import HttpRequest

_HEADERS = {"content-type": media.SSE, "cache-control": "no-store, no-transform", "x-accel-buffering": "no"}
_HEARTBEAT = b": heartbeat\n\n"


def mount(app: HttpApp, base: str, endpoint: Endpoint) -> None:
    """Serve `base` and all under it."""
    for path in (base, base + "/{rest:path}"):
        app.route(path, endpoint, ("GET", "POST", "DELETE"))


async def json_body(request: HttpRequest, limits: Limits) -> bytes:
    body, headers = await request.body(limits.max_message), request.headers
    declared = headers.get("content-type", media.JSON).partition(";")[0].strip().lower()
    if body and not media.is_json(declared):
        detail = f"Send the body as {media.JSON}; this one is {quoted(declared)}."
        raise Problem.of("unsupported-media-type", detail)
    if body and headers.get("content-encoding", "identity").lower() != "identity":
        raise Problem.of("unsupported-media-type", "Send the body without a Content-Encoding.")
    return body


def stalled(limits: Limits) -> Problem:
    return Problem.of("timeout", f"The caller read nothing for {limits.stall_timeout:g} s (stall_timeout).")


class EventSource:
    """The response begins with the first event, so that an early error keeps its own status.

    `headers` is asked at that moment.
    """

    def __init__(
        self, request: HttpRequest, limits: Limits, headers: Callable[[], Mapping[str, str]]
    ) -> None:
        self._request = request
        self._limits = limits
        self._headers = headers
        self._outbox = Outbox[bytes]()
        self._writer: asyncio.Task[None] | None = None

    @property
    def begun(self) -> bool:
        return self._writer is not None

    def beat(self) -> None:
        """Begin without an event. From then on, a silence has heartbeats."""
        self._begin()
        self._outbox.offer(_HEARTBEAT)

    async def send(self, document: object, name: bytes = b"") -> None:
        """A reader that stalls is dropped, without the stream's proper end."""
        self._begin()
        data = b"%bdata: %b\n\n" % (name and b"event: %b\n" % name, jsontext.dumps(document))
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

    def _begin(self) -> None:
        self._writer = self._writer or asyncio.create_task(self._write())

    async def _write(self) -> None:
        send = self._request.send
        headers = encode_headers({**self._headers(), **_HEADERS})
        with contextlib.suppress(OSError), contextlib.closing(self._outbox):
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            while parts := await self._take():
                await send({"type": "http.response.body", "body": b"".join(parts), "more_body": True})
            await send({"type": "http.response.body"})

    async def _take(self) -> list[bytes]:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._limits.heartbeat):
                return await self._outbox.take()
        return [_HEARTBEAT]
