"""An HTTP client that takes its sockets from the guard.

URLs keep their host names, so pooling and certificate checks work as usual.
"""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable
from functools import partial
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import anyio.abc
import httpcore2
import httpx2
from httpcore2._backends.anyio import AnyIOStream

Open = Callable[[str, int], Awaitable[socket.socket]]
MOST_CONNECTIONS = 100
# Below the five seconds after which many servers hang up, perhaps just as a request is on its way.
IDLE_SECONDS = 4.0


def pool_limits(connections: int = MOST_CONNECTIONS) -> httpx2.Limits:
    return httpx2.Limits(
        max_connections=connections, max_keepalive_connections=20, keepalive_expiry=IDLE_SECONDS
    )


def pinned_client(
    open_socket: Callable[..., Awaitable[socket.socket]],
    ssl_context: ssl.SSLContext,
    limits: httpx2.Limits | None = None,
    **options: Any,
) -> httpx2.AsyncClient:
    limits = limits or pool_limits()
    return httpx2.AsyncClient(
        transport=_Transport(partial(open_socket, plain=True), ssl_context, limits),
        mounts={"https://": _Transport(open_socket, ssl_context, limits)},
        # One client serves many callers, and a cookie would pass from one to the next.
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
        trust_env=False,
        **options,
    )


class _Transport(httpx2.AsyncHTTPTransport):
    def __init__(self, open_socket: Open, ssl_context: ssl.SSLContext, limits: httpx2.Limits) -> None:
        # httpx2 has no parameter for the network backend.
        self._pool = httpcore2.AsyncConnectionPool(
            ssl_context=ssl_context,
            max_connections=limits.max_connections,
            max_keepalive_connections=limits.max_keepalive_connections,
            keepalive_expiry=limits.keepalive_expiry,
            network_backend=GuardedBackend(open_socket),
        )


class GuardedBackend(httpcore2.AsyncNetworkBackend):
    """Gives httpcore the sockets that `open_socket` has checked and dialled."""

    def __init__(self, open_socket: Open) -> None:
        self._open_socket = open_socket

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Any = None,
    ) -> httpcore2.AsyncNetworkStream:
        try:
            async with asyncio.timeout(timeout):
                connection = await self._open_socket(host, port)
            try:
                return AnyIOStream(await anyio.abc.SocketStream.from_socket(connection))
            except BaseException:
                connection.close()
                raise
        except TimeoutError as error:
            raise httpcore2.ConnectTimeout("the connection timed out") from error
        except (OSError, ValueError) as error:  # anyio's word for a socket that was reset at once
            raise httpcore2.ConnectError(str(error)) from error

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
