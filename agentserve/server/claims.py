"""The listeners that a supervisor holds for its workers, so that they outlive any one of them."""

from __future__ import annotations

import socket
from contextlib import AsyncExitStack

from agentserve.server.features import grpc, mqtt, unix
from agentserve.server.server import Server
from agentserve.server.shared import Shared
from agentserve.transports.sockets import BACKLOG, bind_tcp


class Claims:
    def __init__(self, server: Server, folder: str, stack: AsyncExitStack) -> None:
        settings = server.settings
        self._folder = folder
        # A socket each, since the kernel spreads connections evenly over sockets but not over processes.
        # Connections to a worker that has died wait in its socket for the next.
        self._http = _share(bind_tcp(settings.host, settings.port, "--port"), settings.workers, stack)
        for listening in self._http:
            listening.listen(BACKLOG)
        self._grpc_port = 0
        if not settings.no_grpc:  # gRPC binds for itself, so its port is only kept from others
            self._grpc_port = _share(grpc.claim_port(settings), 1, stack)[0].getsockname()[1]
        self._unix = None
        if not settings.no_unix:
            file = unix.claim_socket(settings.unix, server.catalog)
            stack.callback(file.close)
            self._unix = file.socket
        self.broker = mqtt.resolve_broker(settings, stack)

    @property
    def settings(self) -> dict[str, str]:
        """What workers must be told in place of the operator's own settings."""
        return {"mqtt": self.broker.url or "off"}

    def for_worker(self, index: int) -> Shared:
        unix_descriptor = self._unix.fileno() if self._unix else None
        return Shared(index, self._folder, self._http[index].fileno(), unix_descriptor, self._grpc_port)

    def stop_accepting(self) -> None:
        for listening in filter(None, [*self._http, self._unix]):
            listening.close()


def _share(claimed: socket.socket, count: int, stack: AsyncExitStack) -> list[socket.socket]:
    """The port is claimed alone first, since SO_REUSEPORT would hide a clash with another server."""
    with claimed:
        family, address = claimed.family, claimed.getsockname()
        only_v6 = family == socket.AF_INET6 and claimed.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
    shared = [stack.enter_context(socket.socket(family)) for _ in range(count)]
    for each in shared:
        each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if family == socket.AF_INET6:
            each.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, only_v6)
        each.bind(address)
    return shared
