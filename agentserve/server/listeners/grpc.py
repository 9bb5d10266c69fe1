"""gRPC."""

from __future__ import annotations

import socket
from typing import TYPE_CHECKING

from agentserve.core.definition.catalog import CompiledAgent
from agentserve.core.problems import SetupError
from agentserve.descriptors.addresses import Addresses
from agentserve.descriptors.publications import Publication
from agentserve.security.hosts import is_loopback
from agentserve.server.features.documents import publish
from agentserve.transports.sockets import bind_tcp

if TYPE_CHECKING:
    from agentserve.server.runtime import Runtime
    from agentserve.server.settings.model import Settings


def install(runtime: Runtime) -> None:
    settings, shared = runtime.settings, runtime.shared
    if settings.no_grpc:
        return
    publish(runtime, Publication("proto", "text/plain; charset=utf-8", of_agent=_proto, path="/agent.proto"))
    if not runtime.listening:
        return
    from agentserve.transports.grpc.listener import GrpcListener

    claim = None
    if shared is None:
        claim = runtime.stack.enter_context(claim_port(settings))
        address = claim.getsockname()[:2]
        if settings.grpc_port not in (0, address[1]):
            runtime.notes.append(f"Port {settings.grpc_port} is in use, so gRPC took {address[1]}.")
    else:
        address = (settings.host, shared.grpc_port)
    runtime.services["grpc"] = GrpcListener(
        runtime.dispatcher,
        runtime.site,
        address,
        runtime.tls,
        lambda: not runtime.troubles(),
        claim=claim,
        share=shared is not None,
    )


def _proto(agent: CompiledAgent, addresses: Addresses) -> str:
    from agentserve.descriptors.proto.text import proto

    return proto(agent, addresses)


def claim_port(settings: Settings) -> socket.socket:
    """Beyond loopback, callers are set up for a known port, so no other is taken in its place."""
    try:
        return bind_tcp(settings.host, settings.grpc_port, "--grpc-port")
    except SetupError:
        if "grpc_port" in settings.model_fields_set or not is_loopback(settings.host):
            raise
        return bind_tcp(settings.host, 0, "--grpc-port")
