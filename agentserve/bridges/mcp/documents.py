"""An agent's JSON documents, as resources."""

from __future__ import annotations

from dataclasses import dataclass
from urllib.parse import quote

from agentserve.core.definition.catalog import CompiledAgent


@dataclass(frozen=True, slots=True)
class DocumentResource:
    """`op` is the dispatcher's operation that gives the document of the call's agent, and guards it."""

    name: str
    op: str
    description: str
    media_type: str = "application/json"

    def uri(self, agent: CompiledAgent) -> str:
        return f"agentserve://agents/{quote(agent.key)}/{quote(self.name)}"
