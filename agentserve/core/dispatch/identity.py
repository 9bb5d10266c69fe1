"""Who a caller is, where its request names no one skill whose gate could say."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from agentserve.core.calls import Call
from agentserve.core.definition.catalog import CompiledAgent, CompiledSkill
from agentserve.core.gate import Gate
from agentserve.core.principals import Authenticator, Principal
from agentserve.core.problems import Problem


class Identity:
    """One call's caller, to each set of authenticators: two sets may give one name to different people.

    Each set is asked once. `credentials` are judged in place of the call's own. `named` says that the
    caller came by an agent's own address.
    """

    def __init__(self, call: Call, credentials: Mapping[str, str] | None = None, named: bool = False) -> None:
        self.refusals: list[Problem] = []  # of the sets that have turned the credentials down
        self._call = call
        self._credentials = credentials
        self._named = named
        self._found: dict[tuple[Authenticator, ...], Principal | None] = {}

    async def at(self, gate: Gate) -> Principal | None:
        """None also for bad credentials."""
        if self._credentials is None and self._call.principal is not None:
            return self._call.principal
        if gate.authenticators not in self._found:
            try:
                self._found[gate.authenticators] = await gate.identify(self._call, self._credentials)
            except Problem as problem:
                self._found[gate.authenticators] = None
                self.refusals.append(problem)
        return self._found[gate.authenticators]

    async def first(self, gates: Iterable[Gate]) -> Principal | None:
        for gate in gates:
            if principal := await self.at(gate):
                return principal
        return None

    async def among(self, gates: Iterable[Gate]) -> dict[Gate, Principal]:
        """The caller at each gate that knows it. Raises for credentials that are bad, and good at none."""
        known = {gate: principal for gate in gates if (principal := await self.at(gate))}
        if self.refusals and not known:
            raise self.refusals[0]
        return known

    async def passes(self, gate: Gate) -> bool:
        principal = await self.at(gate)
        return principal is not None and gate.permits(principal)

    async def matches(self, credentials: Mapping[str, str], gates: Iterable[Gate]) -> bool:
        """Whether other credentials, such as a follow-up's on a shared channel, are this same caller's."""
        other = Identity(self._call, credentials)
        for gate in (gate for gate in gates if gate.authenticators):
            own, theirs = await self.at(gate), await other.at(gate)
            if self.refusals or other.refusals or (own and own.identity) != (theirs and theirs.identity):
                return False
        return True

    async def may_know_of(self, agent: CompiledAgent) -> bool:
        return is_in_view(agent, self._named) or await self.passes(agent.gate)

    async def is_shown_agent(self, agent: CompiledAgent) -> bool:
        """A list for the whole server does not tell strangers who its tenants are."""
        if agent.retired:
            return False
        if agent.gate.tenant is None or agent.gate.open or self._named:
            return await self.may_know_of(agent)
        return await self.passes(agent.gate)

    async def is_shown_skill(self, skill: CompiledSkill) -> bool:
        """Only one that the caller may call."""
        gate = skill.gate
        if skill.retired or not await self.may_know_of(skill.agent):
            return False
        return gate.open or gate.public or await self.passes(gate)


def is_in_view(agent: CompiledAgent, named: bool) -> bool:
    """Whether anyone may know of the agent. `named` says that the caller came by the agent's own address."""
    return not agent.private or (named and agent.gate.open)
