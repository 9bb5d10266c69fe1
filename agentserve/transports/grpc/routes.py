"""Every gRPC service of a server, found by the path of a method."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, TypeAlias

import grpc
from google.protobuf.descriptor import FileDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pool import DescriptorPool

from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.problems import SetupError
from agentserve.core.system.background import BuiltOnThread
from agentserve.descriptors.addresses import Site
from agentserve.transports.grpc import agent_pb2, health
from agentserve.transports.grpc.callers import Rpc
from agentserve.transports.grpc.service import AgentService
from agentserve.transports.grpc.typed.services import ReflectedPool, TypedServices

Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"

# The two versions have the same messages.
_REFLECTION = {f"/grpc.reflection.{v}.ServerReflection/ServerReflectionInfo" for v in ("v1", "v1alpha")}


class GrpcRoutes:
    def __init__(
        self, dispatcher: Dispatcher, site: Site, certified: bool, ready: Callable[[], bool]
    ) -> None:
        self.agents = agents = AgentService(dispatcher, site, certified)
        self._typed = TypedServices(agents)
        self._names = set(self._typed.names(tenants=True))
        self.health = health.Health(self._names, ready)
        self._services: list[ServiceDescriptor] = []
        self.handlers: dict[str, Handler] = {}  # by path
        self._reflection = BuiltOnThread(self._reflection_handler)
        self.add(agent_pb2.DESCRIPTOR.services_by_name["AgentService"], agents.handlers())
        self.add(health.SERVICE, self.health.handlers())

    def add(self, service: ServiceDescriptor, handlers: Mapping[str, Handler]) -> None:
        if service.full_name in self._names:
            raise SetupError(f"Two gRPC services are named {service.full_name}. Rename one.")
        self._names.add(service.full_name)
        self._services.append(service)
        self.handlers |= {f"/{service.full_name}/{name}": handler for name, handler in handlers.items()}

    async def build(self, path: str) -> Handler | None:
        """For a path that is not among `handlers`. Each is built once."""
        return await (self._reflection.get() if path in _REFLECTION else self._typed.find(path))

    def _reflection_handler(self) -> Handler:
        from grpc_reflection.v1alpha import reflection, reflection_pb2

        pool = DescriptorPool()
        for file in (*(service.file for service in self._services), reflection_pb2.DESCRIPTOR):
            _publish(file, pool)
        # As in agents.json, a tenant's agents are described to those who know its name, but not listed.
        added = (service.full_name for service in self._services)
        listed = [*added, *self._typed.names(tenants=False), reflection.SERVICE_NAME]
        reflected = ReflectedPool(pool, self._typed)
        servicer = reflection.aio.ReflectionServicer(listed, reflected)

        async def with_files(requests: AsyncIterator[Any]) -> AsyncIterator[Any]:
            async for request in requests:
                await reflected.add_file_for(request.file_by_filename or request.file_containing_symbol)
                yield request

        async def reflect(requests: AsyncIterator[Any], rpc: Rpc) -> AsyncIterator[Any]:
            async for response in servicer.ServerReflectionInfo(with_files(requests), rpc):
                yield response

        return grpc.stream_stream_rpc_method_handler(
            reflect,
            reflection_pb2.ServerReflectionRequest.FromString,
            reflection_pb2.ServerReflectionResponse.SerializeToString,
        )


def _publish(file: FileDescriptor, pool: DescriptorPool) -> None:
    for dependency in file.dependencies:
        _publish(dependency, pool)
    pool.AddSerializedFile(file.serialized_pb)
