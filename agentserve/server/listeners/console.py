"""The web console."""

from __future__ import annotations

from agentserve.console.routes import add_console_routes
from agentserve.server.runtime import Runtime


def install(runtime: Runtime) -> None:
    tls = runtime.tls if runtime.listening else None
    add_console_routes(runtime.http, development_ca=bool(tls and tls.development_ca))
