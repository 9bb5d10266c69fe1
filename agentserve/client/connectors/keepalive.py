"""One origin's HTTP connections.

httpcore's own pool looks at every connection for every request, which at 64 calls in flight costs
more than the request does. A stack of idle connections needs to look at only one.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from functools import partial

import httpcore2

from agentserve.client.connectors.dialling import Dialling
from agentserve.client.messages import client_closed
from agentserve.client.net.pinning import IDLE_SECONDS, GuardedBackend
from agentserve.client.resolution import Endpoint
from agentserve.security.hosts import authority

_MOST_CONNECTIONS = 512  # further calls wait their turn
_MOST_IDLE = 128


class KeptConnections:
    def __init__(self, endpoint: Endpoint, dialling: Dialling) -> None:
        self._scheme = b"http" if endpoint.plain else b"https"
        self._host, self._port = endpoint.host.encode("idna"), endpoint.port
        usual = self._port == (80 if endpoint.plain else 443)
        self._authority = authority(self._host.decode(), None if usual else self._port).encode()
        self._connect = partial(
            httpcore2.AsyncHTTPConnection,
            httpcore2.Origin(self._scheme, self._host, self._port),
            ssl_context=None if endpoint.plain else dialling.ssl_context,
            keepalive_expiry=IDLE_SECONDS,
            network_backend=GuardedBackend(partial(dialling.guard.open_socket, plain=endpoint.plain)),
        )
        self._connect_timeout = dialling.connect_timeout
        self._places = asyncio.Semaphore(_MOST_CONNECTIONS)
        self._idle: list[httpcore2.AsyncHTTPConnection] = []
        self._busy: set[httpcore2.AsyncHTTPConnection] = set()
        self._closed = False

    @property
    def idle(self) -> bool:
        return not self._busy

    def request(
        self,
        method: str,
        target: str,
        headers: list[tuple[bytes, bytes]],
        body: bytes | AsyncIterator[bytes] | None,
        silence: float | None,
    ) -> httpcore2.Request:
        return httpcore2.Request(
            method,
            httpcore2.URL(scheme=self._scheme, host=self._host, port=self._port, target=target),
            headers=[(b"host", self._authority), *headers],
            content=body,
            extensions={"timeout": {"connect": self._connect_timeout, "read": silence}},
        )

    async def take(self) -> httpcore2.AsyncHTTPConnection:
        """The caller owes a `release`."""
        await self._places.acquire()
        try:
            while self._idle and self._idle[-1].has_expired():
                await self._idle.pop().aclose()
            if self._closed:
                raise client_closed()
        except BaseException:
            self._places.release()
            raise
        connection = self._idle.pop() if self._idle else self._connect()
        self._busy.add(connection)
        return connection

    async def release(
        self, connection: httpcore2.AsyncHTTPConnection, response: httpcore2.Response | None
    ) -> None:
        """A reply that is not read to its end closes the connection, which cancels the call."""
        try:
            if response is not None:
                await response.aclose()
            if response and connection.is_available() and len(self._idle) < _MOST_IDLE and not self._closed:
                self._idle.append(connection)
            else:
                await connection.aclose()
        finally:
            self._busy.discard(connection)
            self._places.release()

    async def aclose(self) -> None:
        self._closed = True
        connections, self._idle = [*self._idle, *self._busy], []
        for connection in connections:
            await connection.aclose()
