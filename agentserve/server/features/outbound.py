"""The server's own outgoing calls: `ctx.call`, and what other features fetch or post."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from agentserve.client.guard import Guard
from agentserve.client.trust import client_context
from agentserve.server.setting_types import Several

if TYPE_CHECKING:
    import ssl

    import httpx2

    from agentserve.server.runtime import Runtime


class OutboundSettings(BaseModel):
    ca: Path | None = Field(
        None, description="PEM certificates that the server's own calls trust, beside the system's."
    )
    allow_networks: Several = Field(
        (), description="Private networks (CIDR) that the server's own calls may reach."
    )


class Outgoing:
    """One server's way out. Each part is made on first use, and closed last at shutdown."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.guard = Guard(runtime.settings.allow_networks)
        if runtime.settings.ca is not None:
            self.ssl_context = client_context(runtime.settings.ca)  # a bad file stops start-up
        runtime.stack.push_async_callback(self._close)

    @cached_property
    def ssl_context(self) -> ssl.SSLContext:
        return client_context()

    @cached_property
    def http(self) -> httpx2.AsyncClient:
        """Shared. It follows no redirect, and its requests may raise HostNotFound or AddressRefused."""
        return self.guard.http_client(self.ssl_context)

    async def _close(self) -> None:
        if "http" in vars(self):
            await self.http.aclose()


def outgoing(runtime: Runtime) -> Outgoing:
    """Any feature may ask, whether it is installed before this one or after."""
    found: Outgoing | None = vars(runtime).get("outgoing")
    if found is None:
        found = vars(runtime)["outgoing"] = Outgoing(runtime)
    return found


def install(runtime: Runtime) -> None:
    outgoing(runtime)
