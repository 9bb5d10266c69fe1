"""The web console."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from agentserve.console.routes import add_console_routes

if TYPE_CHECKING:
    from agentserve.server.runtime import Runtime


class ConsoleSettings(BaseModel):
    console: bool = Field(False, description="Serve the web console at /console.")


def install(runtime: Runtime) -> None:
    if runtime.settings.console:
        tls = runtime.tls if runtime.listening else None
        add_console_routes(runtime.http, development_ca=bool(tls and tls.development_ca))
