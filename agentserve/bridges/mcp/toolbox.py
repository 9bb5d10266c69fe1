"""The tools behind one address."""

from __future__ import annotations

from collections.abc import Sequence

from agentserve.bridges.mcp.tools import Tool, name_tools
from agentserve.core.calls import Call
from agentserve.core.definition.catalog import CompiledAgent
from agentserve.core.dispatch.identity import Identity, is_in_view
from agentserve.core.principals import Principal


class Toolbox:
    """`named` says that the address names the one agent, rather than the whole server."""

    def __init__(self, agents: Sequence[CompiledAgent], named: bool) -> None:
        self.agents = agents
        skills = [skill for agent in agents for skill in agent.skills.values()]
        self.tools = name_tools(skills, qualified=len(agents) > 1)
        self._named = named
        gates = [*(skill.gate for skill in skills), *(agent.gate for agent in agents if agent.private)]
        self._gates = [
            *{gate.authenticators: gate.variant() for gate in gates if gate.authenticators}.values()
        ]
        self._admits_strangers = any(
            (skill.gate.open or skill.gate.public) and is_in_view(skill.agent, named) for skill in skills
        )

    async def identify(self, call: Call, tool: Tool | None) -> Principal | None:
        """Raises a challenge for bad credentials, or for none where nothing is open. Each tool's gate still decides."""
        # The called skill's gate goes first, and need not check again. A private agent's does not, since its
        # challenge would show that the skill exists.
        own = (
            [tool.skill.gate]
            if tool and tool.skill.gate.authenticators and not tool.skill.agent.private
            else []
        )
        caller, gates = Identity(call), [*own, *self._gates]
        call.principal = await caller.first(own)
        if principal := await caller.first(gates):
            return principal
        if caller.refusals:
            raise caller.refusals[0]
        if gates and not self._admits_strangers:
            await gates[0].admit(call)
        return None

    async def shown_agents(self, call: Call) -> list[CompiledAgent]:
        caller = Identity(call, named=self._named)
        return [agent for agent in self.agents if await caller.is_shown_agent(agent)]

    async def shown_tools(self, call: Call) -> list[Tool]:
        caller = Identity(call, named=self._named)
        return [tool for tool in self.tools.values() if await caller.is_shown_skill(tool.skill)]

    async def find(self, name: str, call: Call) -> Tool | None:
        """None also where the caller must not learn that the tool exists."""
        tool = self.tools.get(name)
        return (
            tool if tool and await Identity(call, named=self._named).may_know_of(tool.skill.agent) else None
        )
