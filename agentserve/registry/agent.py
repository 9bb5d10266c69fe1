"""The registry's own agent. A server that runs it is a registry, and its search is a tool for MCP too."""

from __future__ import annotations

from typing import Any

from agentserve.core.context import Context
from agentserve.core.definition.agents import Agent


def agents() -> list[Agent]:
    registry = Agent(
        "registry",
        description="Finds agents by what they do.",
        capabilities=["discovery"],
        extensions={"x-agentserve-registry": {"agents": "/agents"}},
    )

    @registry.skill(read_only=True, public=True, examples=[{"query": "translate a document"}])
    async def search(
        query: str, ctx: Context, filters: dict[str, Any] | None = None, top: int = 10
    ) -> dict[str, Any]:
        """Find agents by what they do.

        Args:
            query: The work to be done, in plain language.
            filters: Fields that each agent must have, such as {"language": "fr"}.
            top: The most agents to return.
        """
        found: dict[str, Any] = await ctx.state(ctx, {"query": query, "filters": filters, "top": top})
        return found

    return [registry]
