"""HTTP and WebSocket."""

from __future__ import annotations

import socket

from agentserve.server.runtime import Runtime
from agentserve.transports.http.listener import HttpListener
from agentserve.transports.http.routes import add_health_routes
from agentserve.transports.sockets import bind_tcp
from agentserve.transports.websocket import WebSocketEndpoint


def install(runtime: Runtime) -> None:
    app, settings = runtime.http, runtime.settings
    websocket = app.websocket = WebSocketEndpoint(runtime.dispatcher)
    add_health_routes(app, runtime.troubles)
    if runtime.listening:
        tls = runtime.tls.renewing_context() if runtime.tls else None
        if runtime.shared is None:
            listening = bind_tcp(settings.host, settings.port, "--port")
        else:
            listening = socket.socket(fileno=runtime.shared.http_descriptor)
        runtime.stack.enter_context(listening)
        runtime.services["http"] = HttpListener(app, websocket.sessions, runtime.site, listening, tls)
