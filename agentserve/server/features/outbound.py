"""What the server's own calls trust and may reach."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from agentserve.server.setting_types import Several

if TYPE_CHECKING:
    from agentserve.server.runtime import Runtime


class OutboundSettings(BaseModel):
    ca: Path | None = Field(
        None, description="PEM certificates that the server's own calls trust, beside the system's."
    )
    allow_networks: Several = Field(
        (), description="Private networks (CIDR) that the server's own calls may reach."
    )


def install(runtime: Runtime) -> None:
    runtime.dispatcher.resources.outbound = runtime.outgoing
