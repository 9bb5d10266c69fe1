"""What a connection does with a large body that waits, or that is refused before its end."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from agentserve.core.memory import SMALL
from agentserve.transports.http.requests import READ_SECONDS

# The loop writes at the end of its turn, and TLS does not tell when it has.
_WRITE_SECONDS = 0.05


class UploadCycle(RequestResponseCycle):
    """Its response may come before its body has ended.

    Closing then would reset the connection, and a caller that is still sending would lose the response.
    """

    lingers = False  # the connection closes once the rest of the body has been discarded
    drops_tls = False  # and that is done without TLS, whose buffers a full server cannot spare
    discarded = 0

    async def send(self, message: Any) -> None:
        if message["type"] == "http.response.start":
            if self.more_body and self.waiting_for_100_continue and message["status"] >= 400:
                self.keep_alive = False  # the body may never come, and the next request would be taken for it
            if self.more_body and message["status"] == 503 and isinstance(self.flow, TlsFlow):
                self.keep_alive, self.drops_tls = False, True
        elif self.more_body and not self.keep_alive and not message.get("more_body"):
            self.keep_alive = self.lingers = True
        await super().send(message)
        if self.lingers and not self.more_body:  # it ended while the response waited to be written
            self.transport.close()
        elif self.lingers and not self.transport.is_closing() and self.transport.can_write_eof():
            self.transport.write_eof()


class TlsFlow(FlowControl):
    """A pause that reaches the socket. TLS would go on reading half a megabyte for each connection."""

    _transport: Any

    def pause_reading(self) -> None:
        if not self.read_paused and not self._transport.is_closing():
            self._transport.set_read_buffer_limits(0)
        super().pause_reading()

    def resume_reading(self) -> None:
        if self.read_paused:
            if not self._transport.is_closing():
                self._transport.set_read_buffer_limits()
            super().resume_reading()


async def discard_input(transport: asyncio.Transport, most: int) -> None:
    """Close the transport, but keep its socket until the caller has stopped sending."""
    loop = asyncio.get_running_loop()
    await asyncio.sleep(_WRITE_SECONDS)
    if transport.is_closing():
        return
    with contextlib.suppress(OSError), transport.get_extra_info("socket").dup() as kept:
        transport.abort()
        del transport  # or its buffers would stay
        deadline = loop.time() + READ_SECONDS
        while most > 0:
            async with asyncio.timeout_at(deadline):  # its error is an OSError
                size = len(await loop.sock_recv(kept, SMALL))
            if not size:
                break
            if (most - size) // SMALL < most // SMALL:
                deadline = loop.time() + READ_SECONDS
            most -= size
