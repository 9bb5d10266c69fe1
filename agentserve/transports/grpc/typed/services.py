"""Finds each agent's typed service by name. One is built, off the loop, when first called or asked about."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pool import DescriptorPool

from agentserve.core.definition.catalog import CompiledAgent
from agentserve.core.problems import Problem, quoted, suggestion
from agentserve.core.system.background import BuiltOnThread
from agentserve.descriptors.proto.names import file_of, package_of, service_of
from agentserve.descriptors.proto.types import typed_service
from agentserve.transports.grpc.callers import Rpc, conclude
from agentserve.transports.grpc.service import AgentService
from agentserve.transports.grpc.typed.call import TypedCall
from agentserve.transports.grpc.typed.codec import TypedCodec

log = logging.getLogger("agentserve")

# By whether the request and the response are streams.
_SHAPES: dict[tuple[bool, bool], Callable[..., grpc.RpcMethodHandler[Any, Any]]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


class TypedServices:
    def __init__(self, host: AgentService) -> None:
        self._host = host
        agents = host.dispatcher.catalog.every_version
        # A client made for an exact version goes on working when that becomes the newest of its major.
        self._agents = {_name(agent, exact): agent for agent in agents for exact in (True, False)}
        self._public = {package_of(agent): agent for agent in agents if not agent.private}
        self._codecs = {agent: BuiltOnThread(partial(_codec_of, agent)) for agent in agents}
        self._handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}

    def names(self, tenants: bool) -> list[str]:
        """Those of agents that are not private."""
        return [_name(agent) for agent in self._public.values() if tenants or not agent.definition.tenant]

    async def file_for(self, name: str) -> FileDescriptor | None:
        """The public file that has this name, or would hold this symbol."""
        for package, agent in self._public.items():
            if name == file_of(package) or name.startswith(f"{package}."):
                codec = await self._codecs[agent].get()
                return None if isinstance(codec, Problem) else codec.file
        return None

    async def find(self, path: str) -> grpc.RpcMethodHandler[Any, Any] | None:
        if path in self._handlers:
            return self._handlers[path]
        service, _, name = path.removeprefix("/").partition("/")
        if (agent := self._agents.get(service)) is None:
            return None
        codec = await self._codecs[agent].get()
        if isinstance(codec, Problem) or name not in codec.service.methods:
            return grpc.stream_stream_rpc_method_handler(partial(self._refuse, agent, name))
        method = codec.service.methods[name]
        reads, streams = method.skill.signature.input is not None, method.skill.signature.streams
        full_name = f"{service}/{name}"

        async def handle(request: Any, rpc: Rpc) -> bytes | None:
            response = await TypedCall(self._host, codec, method, rpc).answer(
                None if reads else request, full_name
            )
            return None if streams else response

        handler = self._handlers[path] = _SHAPES[reads, streams](handle)
        return handler

    async def _refuse(self, agent: CompiledAgent, name: str, _: object, rpc: Rpc) -> None:
        codec = await self._codecs[agent].get()
        if isinstance(codec, Problem):
            problem = Problem.from_dict(codec.to_dict())
        else:
            detail = f"Agent {agent.key!r} has no method {quoted(name)}."
            problem = Problem.of("skill-not-found", detail + suggestion(name, codec.service.methods))
        call = self._host.new_call(rpc, agent.key, None)
        conclude(
            rpc, await self._host.dispatcher.refuse_at(agent.gate if agent.private else None, call, problem)
        )


class ReflectedPool:
    """What reflection takes for a pool. A typed service's file joins it just before it is looked for."""

    def __init__(self, pool: DescriptorPool, services: TypedServices) -> None:
        self._pool = pool
        self._services = services
        self._added: set[str] = set()

    async def add_file_for(self, name: str) -> None:
        file = await self._services.file_for(name)
        if file is not None and file.name not in self._added:
            self._pool.AddSerializedFile(file.serialized_pb)
            self._added.add(file.name)

    def FindFileContainingSymbol(self, name: str) -> Any:
        try:
            return self._pool.FindFileContainingSymbol(name)
        except KeyError:  # the pool does not count a method as a symbol, but clients ask for one
            return self._pool.FindMethodByName(name).containing_service.file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)


def _codec_of(agent: CompiledAgent) -> TypedCodec | Problem:
    try:
        return TypedCodec(typed_service(agent))
    except Problem as problem:
        log.error("Agent %r: %s", agent.key, problem.detail)
        return problem


def _name(agent: CompiledAgent, exact: bool = False) -> str:
    return f"{package_of(agent, exact)}.{service_of(agent)}"
