"""The tools behind one address."""

from __future__ import annotations

from collections.abc import Sequence

from agentserve.bridges.mcp.tools import Tool, name_tools
from agentserve.core.calls import Call
from agentserve.core.definition.catalog import CompiledAgent
from agentserve.core.dispatch.identity import Entrance, Viewer


class Toolbox:
    """`named` says that the address names the one agent, rather than the whole server."""

    def __init__(self, agents: Sequence[CompiledAgent], named: bool) -> None:
        self.agents = agents
        self.entrance = Entrance(agents, named)
        skills = [skill for agent in agents for skill in agent.skills.values()]
        self.tools = name_tools(skills, qualified=len(agents) > 1)
        self._named = named

    async def shown_agents(self, call: Call) -> list[CompiledAgent]:
        viewer = Viewer(call, self._named)
        return [agent for agent in self.agents if await viewer.is_shown_agent(agent)]

    async def shown_tools(self, call: Call) -> list[Tool]:
        viewer = Viewer(call, self._named)
        return [tool for tool in self.tools.values() if await viewer.is_shown_skill(tool.skill)]

    async def find(self, name: str, call: Call) -> Tool | None:
        """None also where the caller must not learn that the tool exists."""
        tool = self.tools.get(name)
        return tool if tool and await Viewer(call, self._named).may_know_of(tool.skill.agent) else None
