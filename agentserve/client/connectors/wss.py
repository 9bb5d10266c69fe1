"""WebSocket. The handshake carries no credentials, so that calls with different ones share a connection."""

from __future__ import annotations

import asyncio
import logging

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, ConnectionClosedOK, InvalidStatus, WebSocketException

from agentserve.client.connectors.dialling import Dialling
from agentserve.client.connectors.lines import LineLink
from agentserve.client.connectors.multiplexer import Multiplexer
from agentserve.client.connectors.sessions import SessionPool
from agentserve.client.messages import Connector, problem_of
from agentserve.client.resolution import Endpoint
from agentserve.core.frames.encoding import FRAME_OVERHEAD, batched
from agentserve.core.problems import too_large
from agentserve.core.system.sockets import abort

# A server refuses a message whole, so only frames that no limit would refuse share one.
_SHARED_MESSAGE = 1024
_MESSAGE_TOO_BIG = 1009

# At DEBUG the library logs every frame, with its credentials, so it must not inherit that level.
_log = logging.getLogger("agentserve.client.websockets")
_log.setLevel(logging.INFO)


def connector(endpoint: Endpoint, dialling: Dialling) -> Connector:
    async def dial() -> _WebSocketLink:
        socket = await dialling.guard.open_socket(endpoint.host, endpoint.port, plain=endpoint.plain)
        try:
            # Given a socket, the library follows no redirect and uses no proxy.
            opened = await connect(
                endpoint.url,
                sock=socket,
                ssl=None if endpoint.plain else dialling.ssl_context,
                proxy=None,
                logger=_log,
                compression=None,
                open_timeout=None,
                ping_interval=dialling.ping_interval,
                ping_timeout=dialling.ping_timeout,
                max_size=dialling.max_frame + FRAME_OVERHEAD,  # small frames may share the largest's message
            )
        except BaseException as error:
            socket.close()
            if isinstance(error, InvalidStatus):
                response = error.response
                if "problem+json" in "".join(response.headers.get_all("content-type")):
                    raise problem_of(response.status_code, {}, bytes(response.body)) from None
            if isinstance(error, WebSocketException | ValueError):
                raise ConnectionError(str(error)) from error
            raise
        return _WebSocketLink(opened, dialling.max_frame)

    return SessionPool(endpoint.url, dial, dialling.connect_timeout)


class _WebSocketLink(LineLink):
    def __init__(self, socket: ClientConnection, max_frame: int) -> None:
        super().__init__(max_frame)
        self._socket = socket

    async def write(self, items: list[bytes]) -> None:
        try:
            for message in batched(items, _SHARED_MESSAGE):
                await self._socket.send(message, text=True)
        except ConnectionClosed as error:
            raise ConnectionResetError(str(error)) from error

    async def read(self, calls: Multiplexer) -> None:
        try:
            while True:
                data = await self._socket.recv(decode=False)
                await self._deliver(data if data.endswith(b"\n") else data + b"\n", calls)
        except ConnectionClosedOK:
            return
        except ConnectionClosed as error:
            if error.sent is not None and error.sent.code == _MESSAGE_TOO_BIG:
                raise too_large("The reply", self._max_frame) from None
            raise ConnectionResetError(str(error)) from error

    async def close(self) -> None:
        try:
            async with asyncio.timeout(0.5):
                await self._socket.close()
        finally:
            abort(self._socket.transport)
