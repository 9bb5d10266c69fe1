"""The gRPC server: its services, its limits, and its part in start-up and drain."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from typing import Any

import grpc
from google.protobuf.descriptor import FileDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha import reflection, reflection_pb2

from agentserve.core.dispatcher import Dispatcher
from agentserve.core.limits import Limits
from agentserve.core.ports import Service
from agentserve.core.problems import SetupError
from agentserve.descriptors.addresses import Site
from agentserve.security.hosts import authority
from agentserve.security.tls import TlsFiles
from agentserve.transports.grpc import agent_pb2, health
from agentserve.transports.grpc.credentials import server_credentials
from agentserve.transports.grpc.service import AgentService
from agentserve.transports.grpc.typed_services import ReflectedPool, TypedServices
from agentserve.transports.lines import FLUSH_SECONDS

# A message this far over the limit is still read, so that its caller gets a problem and keeps its session.
SLACK = 1024 * 1024

_INT_MAX = 2**31 - 1
_MOST_METADATA = 64 * 1024
# `close` sets the real end of the drain, so the first request to stop only has to outlast it.
_UNTIL_CLOSED = 365 * 24 * 3600.0


class GrpcListener(Service):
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
        self._site = site
        self._address = authority(*address)
        self._tls = tls
        self._claim = claim
        self._options = [*_options(dispatcher.limits), ("grpc.so_reuseport", int(share))]
        self._services: dict[str, Mapping[str, grpc.RpcMethodHandler[Any, Any]]] = {}
        self._pool = DescriptorPool()
        self._server: grpc.aio.Server | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._agents = AgentService(dispatcher, site, certified=bool(tls and tls.client_ca))
        self._typed = TypedServices(self._agents)
        self._names = set(self._typed.names(tenants=True))
        self._health = health.Health(self._names, ready)
        self.add_service(agent_pb2.DESCRIPTOR.services_by_name["AgentService"], self._agents.handlers())
        self.add_service(health.SERVICE, self._health.handlers())

    def add_service(
        self, service: ServiceDescriptor, handlers: Mapping[str, grpc.RpcMethodHandler[Any, Any]]
    ) -> None:
        """Serve async handlers by method name, and publish the service to reflection and health checks.

        The descriptor may come from any pool. Call this before the listener starts.
        """
        if self._server is not None:
            raise RuntimeError("A gRPC service must be added before the listener starts.")
        if service.full_name in self._names:
            raise SetupError(f"Two gRPC services are named {service.full_name}. Rename one.")
        self._publish(service.file)
        self._services[service.full_name] = handlers
        self._names.add(service.full_name)

    async def open(self, stack: AsyncExitStack) -> None:
        self._credentials = server_credentials(self._tls) if self._tls else None
        self._site.announce(grpc=f"{'grpcs' if self._tls else 'grpc'}://{self._address}")

    async def start(self) -> None:
        server = grpc.aio.server(options=self._options)
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(name, dict(each)) for name, each in self._services.items()]
        )
        self._publish(reflection_pb2.DESCRIPTOR)
        # As in agents.json, a tenant's agents are described to those who know its name, but not listed.
        listed = [*self._services, *self._typed.names(tenants=False), reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, server, ReflectedPool(self._pool, self._typed))
        server.add_generic_rpc_handlers([self._typed])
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
        self._health.drain()
        if self._server is not None and self._stopping is None:
            self._stopping = asyncio.create_task(self._server.stop(_UNTIL_CLOSED))

    async def close(self) -> None:
        await self.stop_accepting()
        if self._server is None or self._stopping is None:
            return
        self._agents.end_sessions()
        await self._server.stop(FLUSH_SECONDS)
        await asyncio.wait([self._stopping, *self._agents.tasks], timeout=FLUSH_SECONDS)
        for task in self._agents.tasks:
            task.cancel()

    def _publish(self, file: FileDescriptor) -> None:
        for dependency in file.dependencies:
            self._publish(dependency)
        self._pool.AddSerializedFile(file.serialized_pb)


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
    }
    return [(name, min(int(value), _INT_MAX)) for name, value in options.items()]
