"""Who may read or delete a conversation: its owner or an operator."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

from pydantic_core import from_json

from agentserve.conversations.models import NamedConversation
from agentserve.conversations.record import KIND, StoredConversation, key_of, namesakes
from agentserve.conversations.repository import ConversationRepository
from agentserve.core.calls import Call
from agentserve.core.definition.catalog import Catalog
from agentserve.core.dispatch.access import Owned, Owner
from agentserve.core.dispatch.identity import Identity
from agentserve.core.dispatch.operators import may_operate, operator_of
from agentserve.core.gate import Gate, presents_credentials
from agentserve.core.principals import ANONYMOUS, Principal, owner_of
from agentserve.core.problems import Problem

Known = Mapping[Gate, Principal]

_MOST_NAMESAKES = 10_000


class Admitted(NamedTuple):
    stored: StoredConversation
    operator: bool


class ConversationAccess(Owner):
    """The rule for an operation whose operands are a `NamedConversation`. The subject is an `Admitted`."""

    def __init__(self, catalog: Catalog, repository: ConversationRepository) -> None:
        self._missing = conversation_not_found  # all that `check` needs, as `_admit` does its own finding
        self._catalog = catalog
        self._repository = repository

    def of(self, stored: StoredConversation) -> Owned:
        """It is guarded as the skill of its last turn is, in the latest version that has that."""
        skills = []
        with contextlib.suppress(Problem):
            versions = self._catalog.find(stored.agent).versions
            skills = [agent.skills[stored.skill] for agent in versions if stored.skill in agent.skills]
        return Owned(stored, stored.owner, skills[-1].gate if skills else None)

    def operator(self, stored: StoredConversation, known: Known) -> Principal | None:
        return operator_of(self._catalog, self.of(stored), stored.tenant, known)

    async def _admit(self, call: Call, catalog: Catalog) -> Admitted:
        agent = call.agent = catalog.find(call.agent).key
        # Bad credentials are refused further on, unless the skill is open and so would have ignored them.
        identity = Identity(call)
        known = {gate: principal for gate in catalog.gates if (principal := await identity.at(gate))}
        if call.operands.owner is not None and any(map(may_operate, known.values())):
            stored = await self._another_callers(call.operands, agent, known)
        else:
            stored = await self._own(call, agent, known)
        if stored is not None and (operator := self.operator(stored, known)) is not None:
            call.principal = operator
            call.role = None if stored.owner == owner_of(operator) else "operator"
            return Admitted(stored, True)
        if stored is not None and (owner := self.of(stored).proven(known)) is not None:
            call.principal = owner  # so that no authenticator is asked again
        return Admitted(await self.check(call, catalog, self.of(stored) if stored else None), False)

    async def _own(self, call: Call, agent: str, known: Known) -> StoredConversation | None:
        """An id is unique only for one caller, so the caller's own comes before an anonymous one."""
        asked: NamedConversation = call.operands
        stand_in = [] if call.stand_in is None or presents_credentials(call.meta) else [call.stand_in]
        unproven = [*map(owner_of, stand_in), ANONYMOUS]
        for owner in dict.fromkeys([*map(owner_of, known.values()), *unproven]):
            stored = await self._repository.load(key_of(owner, agent, asked.conversation))
            if stored and _fits(stored, asked) and (owner in unproven or self.of(stored).proven(known)):
                return stored
        return None

    async def _another_callers(
        self, asked: NamedConversation, agent: str, known: Known
    ) -> StoredConversation | None:
        index = namesakes(asked.owner or "", agent, asked.conversation)
        listed = map(
            StoredConversation.decode, await self._repository.store.find(KIND, index, None, _MOST_NAMESAKES)
        )
        found = [
            stored
            for stored in listed
            if _fits(stored, asked) and (self.operator(stored, known) or self.of(stored).proven(known))
        ]
        if len(found) > 1:
            detail = "Several callers with that subject have such a conversation. Give issuer and tenant too."
            raise Problem.of("conflict", detail)
        return await self._repository.load(found[0].key) if found else None


def _fits(stored: StoredConversation, asked: NamedConversation) -> bool:
    identity = from_json(stored.owner) if stored.owner else [None] * 3
    wanted = (asked.tenant, asked.issuer, asked.owner)
    return all(one in (None, found) for one, found in zip(wanted, identity, strict=True))


def conversation_not_found() -> Problem:
    return Problem.of(
        "not-found", "There is no such conversation. It may have been deleted, or have expired."
    )
