"""The routes that tell of a server's health."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from agentserve.core.values import jsontext
from agentserve.transports.http.app import HttpApp
from agentserve.transports.http.replies import respond
from agentserve.transports.http.requests import HttpRequest

_HEALTH_HEADERS = {"content-type": "application/json", "cache-control": "no-store"}


def add_health_routes(app: HttpApp, troubles: Callable[[], Mapping[str, str]]) -> None:
    """They pass no limit and no gate, so that a busy server is not taken for a dead one."""

    async def alive(request: HttpRequest) -> None:
        await respond(request, 200, _HEALTH_HEADERS, b'{"status":"ok"}')

    async def ready(request: HttpRequest) -> None:
        found = troubles()
        body = {"status": "unavailable", "checks": found} if found else {"status": "ok"}
        await respond(request, 503 if found else 200, _HEALTH_HEADERS, jsontext.dumps(body))

    app.route("/healthz", alive)
    app.route("/readyz", ready)
