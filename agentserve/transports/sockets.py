"""Socket chores that several listeners share."""

from __future__ import annotations

import asyncio
import errno
import socket
import stat
from contextlib import AbstractContextManager
from time import monotonic
from typing import Any

from agentserve.core import forks
from agentserve.core.problems import SetupError
from agentserve.security.hosts import authority, is_wildcard

BACKLOG = 2048


def bind_tcp(host: str, port: int, flag: str) -> socket.socket:
    """A listening socket, or a SetupError that names the flag to change."""
    try:
        choices = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, _, _, _, address = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
        both = family == socket.AF_INET6 and address[0] == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None)
        if number == errno.EADDRINUSE:
            raise SetupError(
                f"Port {port} on {host} is already in use. Choose another with {flag}."
            ) from None
        if number == errno.EACCES:
            raise SetupError(
                f"This user may not listen on port {port}. Choose another with {flag}."
            ) from None
        raise SetupError(f"Cannot listen on {authority(host, port)} ({error}). Check --host.") from None


def withheld_at(address: str | tuple[Any, ...]) -> AbstractContextManager[None]:
    """Keeps a listener and its callers' connections out of forked children, while the block runs.

    They are known by their local address, which also finds those that gRPC makes in C.
    """

    def find() -> list[int]:
        timeout = socket.getdefaulttimeout()
        socket.setdefaulttimeout(None)  # with one, a look at a socket would make it non-blocking
        try:
            sockets = (number for number, file in forks.descriptors() if stat.S_ISSOCK(file.st_mode))
            return [number for number in sockets if _is_at(number, address)]
        finally:
            socket.setdefaulttimeout(timeout)

    return forks.withheld(find)


def _is_at(descriptor: int, address: str | tuple[Any, ...]) -> bool:
    try:
        found = socket.socket(fileno=descriptor)
    except OSError:
        return False
    try:
        local = found.getsockname() if found.type == socket.SOCK_STREAM else None
    except OSError:
        return False
    finally:
        found.detach()
    if isinstance(address, str) or not isinstance(local, tuple):
        return local == address
    host, port = address[:2]
    return local[1] == port and (is_wildcard(host) or local[0] in (host, f"::ffff:{host}"))


class StallMeter:
    """Tells a reader that has stopped from one that is only slow. Ask it at intervals."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._unsent = 0
        self._since = 0.0

    def stalled(self, transport: asyncio.WriteTransport) -> bool:
        unsent = transport.get_write_buffer_size()
        if not unsent or not self._unsent or unsent < self._unsent:
            self._since = monotonic()
        self._unsent = unsent
        return monotonic() - self._since > self._limit
