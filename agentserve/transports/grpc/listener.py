"""The gRPC server: its limits, and its part in start-up and drain."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

import grpc

from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.limits import Limits
from agentserve.core.ports import Service
from agentserve.core.problems import SetupError
from agentserve.core.system import open_files
from agentserve.core.system.background import BuiltOnThread
from agentserve.core.values import saved
from agentserve.descriptors.addresses import Site
from agentserve.security.hosts import authority
from agentserve.security.tls import Renewal, TlsFiles
from agentserve.transports.lines import FLUSH_SECONDS

if TYPE_CHECKING:
    from google.protobuf.descriptor import ServiceDescriptor

    from agentserve.transports.grpc.routes import GrpcRoutes, Handler

# A message this far over the limit is still read, so that its caller gets a problem and keeps its session.
SLACK = 1024 * 1024

_INT_MAX = 2**31 - 1
_MOST_METADATA = 64 * 1024
# `close` sets the real end of the drain, so the first request to stop only has to outlast it.
_UNTIL_CLOSED = 365 * 24 * 3600.0


class GrpcListener(Service, grpc.aio.ServerInterceptor):
    """`claim` holds the port until gRPC, which cannot be handed a socket, binds it.

    Workers that are to `share` a port bind it side by side.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        site: Site,
        address: tuple[str, int],
        tls: TlsFiles | None,
        ready: Callable[[], bool],
        *,
        claim: socket.socket | None = None,
        share: bool = False,
    ) -> None:
        self._dispatcher = dispatcher
        self._site = site
        self._ready = ready
        self._address = authority(*address)
        self._tls = tls
        self._claim = claim
        self._options = [*_options(dispatcher.limits), ("grpc.so_reuseport", int(share))]
        self._routes: GrpcRoutes | None = None
        self._imports = BuiltOnThread(_import_routes)
        self._server: grpc.aio.Server | None = None
        self._stopping: asyncio.Task[None] | None = None

    def add_service(self, service: ServiceDescriptor, handlers: Mapping[str, Handler]) -> None:
        """Serve async handlers by method name, and publish the service to reflection and health checks.

        The descriptor may come from any pool. Call this before the listener starts.
        """
        if self._server is not None:
            raise RuntimeError("A gRPC service must be added before the listener starts.")
        self._loaded_routes().add(service, handlers)

    async def intercept_service(self, continuation: Any, details: grpc.HandlerCallDetails) -> Any:
        """Finds each RPC's handler. gRPC's usual way to do that could not wait for one to be built."""
        if (routes := self._routes) is None:
            await self._imports.get()
            routes = self._loaded_routes()
        return routes.handlers.get(details.method) or await routes.build(details.method)

    async def open(self, stack: AsyncExitStack) -> None:
        self._credentials = server_credentials(self._tls) if self._tls else None
        self._site.announce(grpc=f"{'grpcs' if self._tls else 'grpc'}://{self._address}")

    async def start(self) -> None:
        # gRPC accepts for itself, and leaves callers waiting when it cannot. Past this, it turns them away.
        room = ("grpc.max_allowed_incoming_connections", open_files.room_for_connections())
        server = grpc.aio.server(interceptors=[self], options=[*self._options, room])
        if self._claim is not None:
            with contextlib.suppress(OSError):
                self._claim.shutdown(socket.SHUT_RDWR)  # a child that a lifespan forked has a copy
            self._claim.close()
        try:
            if self._credentials is None:
                server.add_insecure_port(self._address)
            else:
                server.add_secure_port(self._address, self._credentials)
        except RuntimeError:
            raise SetupError(
                f"gRPC cannot listen on {self._address}. Choose another port with --grpc-port, or use --no-grpc."
            ) from None
        self._server = server
        await server.start()

    async def stop_accepting(self) -> None:
        if self._routes is not None:
            self._routes.health.drain()
        if self._server is not None and self._stopping is None:
            self._stopping = asyncio.create_task(self._server.stop(_UNTIL_CLOSED))

    async def close(self) -> None:
        await self.stop_accepting()
        if self._server is None or self._stopping is None:
            return
        if self._routes is not None:
            self._routes.agents.end_sessions()
        await self._server.stop(FLUSH_SECONDS)
        tasks = self._routes.agents.tasks if self._routes else set()
        await asyncio.wait([self._stopping, *tasks], timeout=FLUSH_SECONDS)
        for task in tasks:
            task.cancel()

    def _loaded_routes(self) -> GrpcRoutes:
        if self._routes is None:
            certified = bool(self._tls and self._tls.client_ca)
            self._routes = _import_routes()(self._dispatcher, self._site, certified, self._ready)
            if self._stopping is not None:
                self._routes.health.drain()
        return self._routes


def _import_routes() -> type[GrpcRoutes]:
    """Protobuf takes megabytes and tens of milliseconds to import, which a server that gets no RPC is spared."""
    with open_files.reserve.lent():
        from agentserve.transports.grpc.routes import GrpcRoutes

    return GrpcRoutes


def _options(limits: Limits) -> list[tuple[str, int]]:
    options = {
        "grpc.max_receive_message_length": limits.max_message + SLACK,
        "grpc.max_send_message_length": -1,  # the dispatcher bounds what a skill produces
        "grpc.max_metadata_size": _MOST_METADATA,
        "grpc.absolute_max_metadata_size": _MOST_METADATA,
        "grpc.max_concurrent_streams": limits.max_connection_calls,
        # Otherwise finished streams count until they are freed, and a caller within the limit is refused.
        "grpc.http.overload_protection": 0,
        # By default, a burst beyond 1,000 calls is cancelled before the dispatcher can answer it.
        "grpc.server.max_pending_requests": max(limits.max_calls, 1000),
        "grpc.server.max_pending_requests_hard_limit": max(limits.max_calls, 3000),
        # Pings keep quiet streams open through proxies, and find callers that vanished.
        "grpc.keepalive_time_ms": max(limits.heartbeat, 1) * 1000,
        "grpc.keepalive_timeout_ms": max(limits.stall_timeout, 1) * 1000,
        "grpc.http2.ping_timeout_ms": max(limits.stall_timeout, 1) * 1000,
        "grpc.http2.max_pings_without_data": 0,
        # By default, a caller that pings more than once in five minutes is cut off.
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": 500,
        "grpc.enable_channelz": 0,  # counters for a service that is not offered
    }
    return [(name, min(int(value), _INT_MAX)) for name, value in options.items()]


def server_credentials(files: TlsFiles) -> grpc.ServerCredentials:
    """A renewal reaches the next handshake. Raises SetupError naming the file that is wrong."""

    def load() -> grpc.ServerCertificateConfiguration:
        files.server_context()  # gRPC would not say what is wrong
        paths = filter(None, (files.cert, files.key, files.client_ca))
        cert, key, *roots = (saved.read_pem(path.read_bytes()).encode() for path in paths)
        return grpc.ssl_server_certificate_configuration([(key, cert)], *roots)

    def renewed() -> grpc.ServerCertificateConfiguration | None:
        """gRPC calls this before each handshake, from a thread of its own."""
        return renewal.current if renewal.refresh() else None

    renewal = Renewal(files, load, "gRPC")
    # The type stubs do not know that None means "no change".
    return grpc.dynamic_ssl_server_credentials(renewal.current, renewed, files.client_ca is not None)  # type: ignore[arg-type]
