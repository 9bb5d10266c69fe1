"""Socket chores that several listeners share."""

from __future__ import annotations

import asyncio
import errno
import socket
from time import monotonic

from agentserve.core.problems import SetupError
from agentserve.security.hosts import authority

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
