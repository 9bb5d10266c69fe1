"""Socket chores that several listeners share."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import socket
import stat
from collections.abc import Iterator
from time import monotonic
from typing import Any

from agentserve.core.problems import SetupError
from agentserve.core.system import forks
from agentserve.security.hosts import authority, is_wildcard

Address = str | tuple[Any, ...]

BACKLOG = 2048

_withheld: list[Address] = []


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


@contextlib.contextmanager
def withheld_at(address: Address) -> Iterator[None]:
    """Keeps a listener and its callers' connections out of forked children, while the block runs.

    They are known by their local address, which also finds those that gRPC makes in C.
    """
    _withheld.append(address)
    try:
        yield
    finally:
        _withheld.remove(address)


def _find_withheld() -> list[int]:
    if not _withheld:
        return []
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # with one, a look at a socket would make it non-blocking
    try:
        bound = {n: _local_address(n) for n, file in forks.descriptors() if stat.S_ISSOCK(file.st_mode)}
    finally:
        socket.setdefaulttimeout(timeout)
    ours = {local for local in set(bound.values()) if any(_covers(each, local) for each in _withheld)}
    return [number for number, local in bound.items() if local in ours]


def _local_address(descriptor: int) -> Address | None:
    with contextlib.suppress(OSError):
        found = socket.SocketType(fileno=descriptor)
        try:
            return found.getsockname() if found.type == socket.SOCK_STREAM else None
        finally:
            found.detach()
    return None


def _covers(listener: Address, local: Address | None) -> bool:
    if isinstance(listener, str) or not isinstance(local, tuple):
        return local == listener
    host, port = listener[:2]
    return local[1] == port and (is_wildcard(host) or local[0] in (host, f"::ffff:{host}"))


forks.withhold(_find_withheld)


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
