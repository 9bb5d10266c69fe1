"""Authentication at one address for many skills, where a request need not name any of them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence

from agentserve.core.access import Gate
from agentserve.core.calls import Call
from agentserve.core.catalog import CompiledAgent, CompiledSkill
from agentserve.core.principals import Principal
from agentserve.core.problems import Problem
from agentserve.core.visibility import is_in_view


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
