"""Every gRPC service of a server, found by the path of a method."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeAlias

import grpc
from google.protobuf.descriptor import FileDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pool import DescriptorPool

from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.problems import SetupError
from agentserve.descriptors.addresses import Site
from agentserve.transports.grpc import agent_pb2, health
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
        self._handlers: dict[str, Handler] = {}
        self.add(agent_pb2.DESCRIPTOR.services_by_name["AgentService"], agents.handlers())
        self.add(health.SERVICE, self.health.handlers())

    def add(self, service: ServiceDescriptor, handlers: Mapping[str, Handler]) -> None:
        if service.full_name in self._names:
            raise SetupError(f"Two gRPC services are named {service.full_name}. Rename one.")
        self._names.add(service.full_name)
        self._services.append(service)
        self._handlers |= {f"/{service.full_name}/{name}": handler for name, handler in handlers.items()}

    def find(self, path: str) -> Handler | None:
        if path in self._handlers:
            return self._handlers[path]
        return self._reflection if path in _REFLECTION else self._typed.find(path)

    @cached_property
    def _reflection(self) -> Handler:
        from grpc_reflection.v1alpha import reflection, reflection_pb2

        pool = DescriptorPool()
        for file in (*(service.file for service in self._services), reflection_pb2.DESCRIPTOR):
            _publish(file, pool)
        # As in agents.json, a tenant's agents are described to those who know its name, but not listed.
        added = (service.full_name for service in self._services)
        listed = [*added, *self._typed.names(tenants=False), reflection.SERVICE_NAME]
        return grpc.stream_stream_rpc_method_handler(
            reflection.aio.ReflectionServicer(listed, ReflectedPool(pool, self._typed)).ServerReflectionInfo,
            reflection_pb2.ServerReflectionRequest.FromString,
            reflection_pb2.ServerReflectionResponse.SerializeToString,
        )


def _publish(file: FileDescriptor, pool: DescriptorPool) -> None:
    for dependency in file.dependencies:
        _publish(dependency, pool)
    pool.AddSerializedFile(file.serialized_pb)
