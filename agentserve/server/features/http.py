"""HTTP and WebSocket."""

from __future__ import annotations

import socket
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from agentserve.server.setting_types import Port, Several
from agentserve.transports.http.routes import add_document_routes, add_health_routes
from agentserve.transports.sockets import bind_tcp
from agentserve.transports.websocket import WebSocketEndpoint

if TYPE_CHECKING:
    from agentserve.server.runtime import Runtime


class HttpSettings(BaseModel):
    port: Port = Field(8443, description="Port for HTTP and WebSocket; 0 takes a free one.")
    trusted_proxies: Several = Field(
        (), description="Addresses or networks whose X-Forwarded-* headers count."
    )
    allow_origins: Several = Field((), description="Origins of web pages that may call, or *.")
    allow_hosts: Several = Field(
        (), description="Host names to answer to, beside loopback and the public URL's."
    )


def install(runtime: Runtime) -> None:
    app, settings = runtime.http, runtime.settings
    websocket = app.websocket = WebSocketEndpoint(runtime.dispatcher)
    add_document_routes(app)
    add_health_routes(app, runtime.troubles)
    if runtime.listening:
        from agentserve.transports.http.listener import HttpListener

        tls = runtime.tls.renewing_context() if runtime.tls else None
        if runtime.shared is None:
            listening = bind_tcp(settings.host, settings.port, "--port")
        else:
            listening = socket.socket(fileno=runtime.shared.http_descriptor)
        runtime.stack.enter_context(listening)
        limits = runtime.dispatcher.limits
        runtime.services["http"] = HttpListener(app, websocket.sessions, limits, runtime.site, listening, tls)
