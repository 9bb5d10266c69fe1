"""Authentication at one address for many skills, where a request need not name any of them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence

from agentserve.core.calls import Call
from agentserve.core.definition.catalog import CompiledAgent, CompiledSkill
from agentserve.core.gate import Gate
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


class Entrance:
    """It only says who a caller is. Each skill's gate still decides on its calls."""

    def __init__(self, agents: Sequence[CompiledAgent], named: bool) -> None:
        skills = [skill for agent in agents for skill in agent.skills.values()]
        gates = [*(skill.gate for skill in skills), *(agent.gate for agent in agents if agent.private)]
        self._doors = {gate.authenticators: _door(gate) for gate in gates if gate.authenticators}
        self._admits_strangers = any(
            (skill.gate.open or skill.gate.public) and is_in_view(skill.agent, named) for skill in skills
        )

    async def identify(self, call: Call, skill: CompiledSkill | None) -> Principal | None:
        """Raises a gate's challenge for bad credentials, or for none where nothing is open.

        The gate of the `skill` that is being called goes first, and need not check again. A private
        agent's does not, since its challenge would show that the skill exists.
        """
        doors = self._doors
        own = skill.gate if skill and not skill.agent.private else None
        if own is not None and own.authenticators:
            doors = {own.authenticators: own} | {
                key: doors[key] for key in doors if key != own.authenticators
            }
        refusal = None
        for door in doors.values():
            try:
                principal = await door.identify(call)
            except Problem as problem:
                refusal = refusal or problem
                continue
            if principal is not None:
                if door is own:
                    call.principal = principal
                return principal
        if refusal is not None:
            raise refusal
        if doors and not self._admits_strangers:
            await next(iter(doors.values())).admit(call)
        return None


def _door(gate: Gate) -> Gate:
    """The gate with a challenge that names no scope.

    A client then asks for all that the metadata lists. Told one skill's, it would never see the others.
    """
    door = copy.copy(gate)
    door.public = False
    if gate.hints is not None:
        door.hints = functools.partial(_without_scope, gate.hints)
    return door


def _without_scope(hints: Callable[[Call], Mapping[str, str]], call: Call) -> dict[str, str]:
    return {name: text for name, text in hints(call).items() if name != "scope"}
