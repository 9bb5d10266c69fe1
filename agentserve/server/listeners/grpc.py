"""gRPC."""

from __future__ import annotations

import socket

from agentserve.server.runtime import Runtime
from agentserve.server.shared import claim_port
from agentserve.transports.grpc.listener import GrpcListener
from agentserve.transports.sockets import withheld_at


def install(runtime: Runtime) -> None:
    settings, shared = runtime.settings, runtime.shared
    claim = None
    if shared is None:
        claim = runtime.stack.enter_context(claim_port(settings))
        address = claim.getsockname()[:2]
        if settings.grpc_port not in (0, address[1]):
            runtime.notes.append(f"Port {settings.grpc_port} is in use, so gRPC took {address[1]}.")
    else:
        address = (settings.host, shared.grpc_port)
    # gRPC binds each address that a name has.
    for *_, resolved in socket.getaddrinfo(address[0], address[1], type=socket.SOCK_STREAM):
        runtime.stack.enter_context(withheld_at(resolved))
    runtime.services["grpc"] = GrpcListener(
        runtime.dispatcher,
        runtime.site,
        address,
        runtime.tls,
        lambda: not runtime.troubles(),
        claim=claim,
        share=shared is not None,
    )
