"""What a request's headers alone decide, so that no large body is read for a caller who will be refused.

A screen lets through whatever some body could make right. The call that follows still passes its own gate,
where the authenticators' verdicts are remembered: see `Call.screened`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from agentserve.core.calls import Call
from agentserve.core.definition.catalog import Catalog
from agentserve.core.dispatch.identity import Identity
from agentserve.core.dispatch.versions import select_agent
from agentserve.core.gate import Gate
from agentserve.core.problems import Problem


async def screen_skill(catalog: Catalog, call: Call) -> None:
    """For a request whose address names the skill."""
    agent = select_agent(catalog, call)
    if agent.private and agent.named(call.skill) is None:
        await agent.gate.admit(call)  # or the refusal would suggest its skills to anyone
    skill = call.target = agent.find(call.skill)
    call.agent, call.skill = agent.key, skill.id
    if not skill.gate.open:
        await skill.gate.admit(call)


async def screen_agent(catalog: Catalog, call: Call) -> None:
    """For a request whose body may choose among an agent's skills and versions."""
    versions = catalog.find(call.agent).versions
    await screen_gates(call, (skill.gate for agent in versions for skill in agent.skills.values()))


async def screen_gates(call: Call, gates: Iterable[Gate]) -> None:
    """Raises unless one of the gates knows the caller, or takes a stranger."""
    listed = list(gates)
    if not listed or any(gate.open for gate in listed):
        return
    # A variant's challenge names no one skill's scope.
    distinct = [gate.variant() for gate in {gate.authenticators: gate for gate in listed}.values()]
    caller = Identity(call)
    call.principal = await caller.first(distinct)
    if call.principal is not None:
        return
    for gate in (gate for gate in listed if gate.public):
        with contextlib.suppress(Problem):  # credentials that are bad at one gate may be ignored at another
            return await gate.variant(public=True).admit(call)
    if caller.refusals:
        raise caller.refusals[0]
    await distinct[0].admit(call)
