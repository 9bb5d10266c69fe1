"""Frames over a stream of lines: what WebSocket and the Unix socket share."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from agentserve.core.calls import Event
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.frames.connection import Connection
from agentserve.core.frames.encoding import CallId, LineSplitter, encode_event
from agentserve.core.frames.outbox import Outbox

# How long last events get to reach their callers once the server has drained.
FLUSH_SECONDS = 2.0
# This much of a message is read before it needs room, since many small frames may share one.
UNCOUNTED = 256 * 1024


class LineSession:
    """`write` raises OSError when the caller is gone. The options are those of `Connection`."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        write: Callable[[bytes], Awaitable[None]],
        transport: str,
        **options: Any,
    ) -> None:
        self.connection = Connection(dispatcher, self._send, transport, **options)
        self._splitter = LineSplitter(dispatcher.limits.max_message)
        self._outbox = Outbox[bytes]()
        self._write = write
        self._writer = asyncio.create_task(self._pump())

    async def feed(self, data: bytes) -> None:
        for line in self._splitter.feed(data):
            await self.connection.receive_line(line)
            if self.connection.claim is not None:
                self.connection.release_claim()

    @property
    def pending(self) -> int:
        """The size so far of the line that has not ended."""
        return self._splitter.pending

    async def finish(self) -> None:
        """Wait for the calls in flight, and for their events to be written."""
        await self.connection.wait_idle()
        self._outbox.close()
        await asyncio.wait([self._writer])

    def abandon(self) -> None:
        self.connection.abandon()
        self._outbox.close()
        self._writer.cancel()

    def _send(self, call_id: CallId, event: Event) -> Awaitable[None]:
        line = encode_event(call_id, event)
        return self._outbox.put(line, len(line))

    async def _pump(self) -> None:
        try:
            await self._outbox.pump(lambda lines: self._write(b"".join(lines)))
        except OSError:
            self.connection.abandon()


class LineSessions:
    """A listener's open sessions."""

    def __init__(self) -> None:
        self._open: set[LineSession] = set()

    def add(self, session: LineSession) -> None:
        """Whoever adds a session must `end` it."""
        self._open.add(session)

    async def end(self, *sessions: LineSession) -> None:
        """Cancel their calls, and wait for those."""
        for session in sessions:
            self._open.discard(session)
            session.abandon()
            session.connection.release_claim()
        for session in sessions:
            await session.finish()

    async def flush(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_SECONDS):
                for session in list(self._open):
                    await session.finish()
