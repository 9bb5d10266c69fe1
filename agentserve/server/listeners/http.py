"""HTTP and WebSocket, and the routes that tell of the server's health."""

from __future__ import annotations

import socket
from collections.abc import Callable, Mapping

from agentserve.core.values import jsontext
from agentserve.server.runtime import Runtime
from agentserve.transports.http.app import HttpApp
from agentserve.transports.http.origins import LIVENESS_PATHS, READINESS_PATHS
from agentserve.transports.http.replies import respond
from agentserve.transports.http.requests import HttpRequest
from agentserve.transports.http.uvicorn_import import import_uvicorn_lazily
from agentserve.transports.sockets import bind_tcp, withheld_at
from agentserve.transports.websocket import WebSocketEndpoint

_HEALTH_HEADERS = {"content-type": "application/json", "cache-control": "no-store"}


def install(runtime: Runtime) -> None:
    app, settings = runtime.http, runtime.settings
    websocket = app.websocket = WebSocketEndpoint(runtime.dispatcher)
    _add_health_routes(app, runtime.troubles)
    if runtime.listening:
        import_uvicorn_lazily()
        from agentserve.transports.http.listener import HttpListener

        tls = runtime.tls.renewing_context() if runtime.tls else None
        if runtime.shared is None:
            listening = runtime.passed.http or bind_tcp(settings.host, settings.port, "--port")
        else:
            listening = socket.socket(fileno=runtime.shared.http_descriptor)
        runtime.stack.enter_context(withheld_at(listening.getsockname()))
        runtime.stack.enter_context(listening)
        runtime.services["http"] = HttpListener(
            app, websocket.sessions, runtime.site, listening, tls, settings.keep_alive
        )


def _add_health_routes(app: HttpApp, troubles: Callable[[], Mapping[str, str]]) -> None:
    """They pass no limit and no gate, so that a busy server is not taken for a dead one."""

    async def alive(request: HttpRequest) -> None:
        await respond(request, 200, _HEALTH_HEADERS, b'{"status":"ok"}')

    async def ready(request: HttpRequest) -> None:
        found = troubles()
        body = {"status": "unavailable", "checks": found} if found else {"status": "ok"}
        headers = _HEALTH_HEADERS | ({"retry-after": "1"} if found else {})
        await respond(request, 503 if found else 200, headers, jsontext.dumps(body))

    for paths, endpoint in ((LIVENESS_PATHS, alive), (READINESS_PATHS, ready)):
        for path in paths:
            app.route(path, endpoint)
