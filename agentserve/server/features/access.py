"""Who may call."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from agentserve.core.principals import Auth
from agentserve.core.problems import SetupError

if TYPE_CHECKING:
    from agentserve.server.runtime import Runtime
    from agentserve.server.settings import Settings


class AccessSettings(BaseModel):
    allow_anonymous: bool = Field(False, description="Serve beyond this machine without an authenticator.")


def server_auth(settings: Settings, given: Auth | None) -> Auth | None:
    """The authenticators of agents that have none of their own."""
    return given


def install(runtime: Runtime) -> None:
    runtime.catalog.require_authenticators()
    if runtime.listening and not runtime.loopback:
        refuse_anonymous(runtime, f"--host {runtime.settings.host}")


def refuse_anonymous(runtime: Runtime, reach: str) -> None:
    """Stop start-up if `reach`, a way in from other machines, leads to a skill that nothing guards."""
    unguarded = [
        skill for skill in runtime.catalog.skills() if not skill.gate.authenticators and not skill.gate.public
    ]
    if unguarded and not runtime.settings.allow_anonymous:
        raise SetupError(
            f"{reach} lets other machines call {unguarded[0]}, which has no authenticator. "
            "Set one with auth=, or pass --allow-anonymous."
        )
