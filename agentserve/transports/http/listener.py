"""Serves the ASGI application on uvicorn's protocols, leaving signals and shutdown to the server."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import ssl
from contextlib import AsyncExitStack
from email.utils import formatdate
from typing import Any
from weakref import WeakKeyDictionary

from uvicorn.config import Config
from uvicorn.server import ServerState

from agentserve.core.calls import Call
from agentserve.core.ports import Service
from agentserve.core.system import open_files
from agentserve.core.system.sockets import abort
from agentserve.descriptors.addresses import Site
from agentserve.security.hosts import authority
from agentserve.transports.accepting import Acceptor
from agentserve.transports.http.app import HttpApp
from agentserve.transports.http.origins import LIVENESS_PATHS
from agentserve.transports.http.protocols import HttpProtocol, WebSocketProtocol
from agentserve.transports.http.requests import READ_SECONDS
from agentserve.transports.lines import FLUSH_SECONDS, LineSessions
from agentserve.transports.sockets import StallMeter

_LAST_RESPONSE = (
    b"HTTP/1.1 %b\r\ncache-control: no-store\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b"
)
_PROBES = tuple(f"GET {path} ".encode() for path in LIVENESS_PATHS)
_ALIVE = b"200 OK\r\ncontent-type: application/json"
_UNAVAILABLE = b"503 Service Unavailable\r\ncontent-type: application/problem+json\r\nretry-after: 1"


class HttpListener(Service):
    def __init__(
        self,
        app: HttpApp,
        websockets: LineSessions,
        site: Site,
        listening: socket.socket,
        tls: ssl.SSLContext | None,
        keep_alive: float,
    ) -> None:
        self._keep_alive = keep_alive
        self._websockets = websockets
        self._dispatcher = app.dispatcher
        self._limits = limits = app.dispatcher.limits
        self._site = site
        self._socket = listening
        self._tls = tls
        self._state = ServerState()
        self._acceptor: Acceptor | None = None
        self._sweeper: asyncio.Task[None] | None = None
        self._config = Config(
            app,
            interface="asgi3",
            http=HttpProtocol,
            ws=WebSocketProtocol,
            ws_max_size=limits.max_message + len("\r\n"),
            ws_ping_interval=limits.heartbeat,
            ws_ping_timeout=limits.stall_timeout,
            # Compression costs memory per connection, and lets a small message grow past the limit.
            ws_per_message_deflate=False,
            lifespan="off",
            log_config=None,
            proxy_headers=False,
        )

    async def open(self, stack: AsyncExitStack) -> None:
        host, port = self._socket.getsockname()[:2]
        self._site.announce(http=f"{'https' if self._tls else 'http'}://{authority(host, port)}")

    async def start(self) -> None:
        loop = asyncio.get_running_loop()

        def protocol() -> HttpProtocol:
            made = HttpProtocol(self._config, self._state, {}, loop)
            made.access_log, made.dispatcher = False, self._dispatcher
            return made

        self._config.load()
        self._sweeper = asyncio.create_task(self._sweep())
        self._acceptor = Acceptor(self._socket, protocol, self._refusal, self._tls, READ_SECONDS)

    async def hand_over(self) -> None:
        while self._acceptor is not None:
            await self.stop_accepting()  # again each time, for the connections that were still opening
            if not (self._acceptor.opening or self._state.connections):
                return
            await asyncio.sleep(0.005)

    async def stop_accepting(self) -> None:
        if self._acceptor is not None:
            self._acceptor.stop()
        for connection in list(self._state.connections):
            connection.retire(within=0)

    async def close(self) -> None:
        await self.stop_accepting()
        if self._acceptor is not None:
            await self._acceptor.close()
        await self._websockets.flush()
        for connection in list(self._state.connections):
            connection.shutdown()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_SECONDS):
                # An idle TLS caller may never acknowledge the close, so only unsent bytes are waited for.
                while self._state.tasks or any(map(_unsent, self._state.connections)):
                    await asyncio.sleep(0.005)
        for connection in list(self._state.connections):
            abort(connection.transport)
        owned = [*self._state.tasks, *filter(None, [self._sweeper])]
        for task in owned:
            task.cancel()
        if owned:
            await asyncio.wait(owned, timeout=FLUSH_SECONDS)

    def _refusal(self, request: bytes) -> bytes:
        if request.startswith(_PROBES):  # a busy server must not be taken for a dead one
            head, body = _ALIVE, b'{"status":"ok"}'
        else:
            problem = open_files.shortage("accepting a connection", started=False)
            head, body = (
                _UNAVAILABLE,
                self._dispatcher.refuse(Call(None, None, b"", {}, "http"), problem).data,
            )
        return _LAST_RESPONSE % (head, len(body), body)

    async def _sweep(self) -> None:
        """One pass over the connections at intervals, in place of several timers for each request."""
        meters = WeakKeyDictionary[object, StallMeter]()
        while True:
            self._state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
            for connection in list(self._state.connections):
                if not _unsent(connection):
                    meters.pop(connection, None)
                elif meters.setdefault(connection, StallMeter(self._limits.stall_timeout)).stalled(
                    connection.transport
                ):
                    abort(connection.transport)
                if isinstance(connection, HttpProtocol):
                    connection.check_pace(self._keep_alive)
            await asyncio.sleep(min(1.0, self._limits.stall_timeout / 4))


def _unsent(connection: Any) -> int:
    try:
        return connection.transport.get_write_buffer_size()  # type: ignore[no-any-return]
    except AttributeError:  # a TLS transport that has closed no longer knows
        return 0
