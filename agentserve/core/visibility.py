"""What a caller is shown in a list of agents or skills, whichever protocol asks for it."""

from __future__ import annotations

from agentserve.core.access import Gate
from agentserve.core.calls import Call
from agentserve.core.catalog import CompiledAgent, CompiledSkill
from agentserve.core.principals import Authenticator, Principal
from agentserve.core.problems import Problem


def is_in_view(agent: CompiledAgent, named: bool) -> bool:
    """Whether anyone may know of the agent. `named` says that the caller came by the agent's own address."""
    return not agent.private or (named and agent.gate.open)


class Viewer:
    """One call's caller. Its credentials are checked once for each set of authenticators, and never refused."""

    def __init__(self, call: Call, named: bool = False) -> None:
        self._call = call
        self._named = named
        self._found: dict[tuple[Authenticator, ...], Principal | None] = {}

    async def may_know_of(self, agent: CompiledAgent) -> bool:
        return is_in_view(agent, self._named) or await self._passes(agent.gate)

    async def is_shown_agent(self, agent: CompiledAgent) -> bool:
        """A list for the whole server does not tell strangers who its tenants are."""
        if agent.retired:
            return False
        if agent.gate.tenant is None or agent.gate.open or self._named:
            return await self.may_know_of(agent)
        return await self._passes(agent.gate)

    async def is_shown_skill(self, skill: CompiledSkill) -> bool:
        """Only one that the caller may call."""
        gate = skill.gate
        if skill.retired or not await self.may_know_of(skill.agent):
            return False
        return gate.open or gate.public or await self._passes(gate)

    async def _passes(self, gate: Gate) -> bool:
        if gate.authenticators not in self._found:
            try:
                self._found[gate.authenticators] = self._call.principal or await gate.identify(self._call)
            except Problem:
                self._found[gate.authenticators] = None
        principal = self._found[gate.authenticators]
        return principal is not None and gate.permits(principal)
