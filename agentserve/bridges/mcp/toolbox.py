"""The tools behind one address, and which of them a caller is shown. The skills' own gates decide."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence

from agentserve.bridges.mcp.tools import Tool, name_tools
from agentserve.core.access import Gate
from agentserve.core.calls import Call
from agentserve.core.catalog import CompiledAgent
from agentserve.core.principals import Authenticator, Principal
from agentserve.core.problems import Problem


class Toolbox:
    """`named` says that the address names the one agent, rather than the whole server."""

    def __init__(self, agents: Sequence[CompiledAgent], named: bool) -> None:
        self.agents = agents
        self.named = named
        skills = [skill for agent in agents for skill in agent.skills.values()]
        self.tools = name_tools(skills, qualified=len(agents) > 1)
        gates = [*(skill.gate for skill in skills), *(agent.gate for agent in agents if agent.private)]
        self._doors = {gate.authenticators: _door(gate) for gate in gates if gate.authenticators}
        self._admits_strangers = any(
            (skill.gate.open or skill.gate.public)
            and (not skill.agent.private or (named and skill.agent.gate.open))
            for skill in skills
        )

    async def identify(self, call: Call, tool: Tool | None) -> Principal | None:
        """Who sent a message. Raises a gate's challenge for bad credentials, or where some are needed.

        `tool` is the one that the message calls. Its gate goes first, and need not check again.
        """
        doors = self._doors
        own = tool.skill.gate if tool and not tool.skill.agent.private else None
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
                if tool is not None and door.authenticators == tool.skill.gate.authenticators:
                    call.principal = principal
                return principal
        if refusal is not None:
            raise refusal
        if doors and not self._admits_strangers:
            await next(iter(doors.values())).admit(call)
        return None

    async def shown_agents(self, call: Call) -> list[CompiledAgent]:
        passes = _Verdicts(call).passes
        return [
            agent
            for agent in self.agents
            # As in the registry, the server's own list does not tell strangers who its tenants are.
            if (self._in_view(agent) and (self.named or agent.gate.open or agent.gate.tenant is None))
            or await passes(agent.gate)
        ]

    async def shown_tools(self, call: Call) -> list[Tool]:
        passes = _Verdicts(call).passes
        return [
            tool
            for tool in self.tools.values()
            if not tool.retired
            and (self._in_view(tool.skill.agent) or await passes(tool.skill.agent.gate))
            and ((gate := tool.skill.gate).open or gate.public or await passes(gate))
        ]

    async def is_secret(self, tool: Tool, call: Call) -> bool:
        """Whether the caller must not learn that the tool exists."""
        agent = tool.skill.agent
        if self._in_view(agent):
            return False
        return not await _Verdicts(call).passes(agent.gate)

    def _in_view(self, agent: CompiledAgent) -> bool:
        return not agent.private or (self.named and agent.gate.open)


class _Verdicts:
    """Checks the credentials once for each set of authenticators, however many gates share it."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._found: dict[tuple[Authenticator, ...], Principal | None] = {}

    async def passes(self, gate: Gate) -> bool:
        if gate.authenticators not in self._found:
            try:
                self._found[gate.authenticators] = await gate.identify(self._call)
            except Problem:
                self._found[gate.authenticators] = None
        principal = self._found[gate.authenticators]
        return principal is not None and gate.permits(principal)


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
