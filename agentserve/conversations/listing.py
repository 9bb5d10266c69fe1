"""`conversation.list`: the latest first, in pages that never repeat one."""

from __future__ import annotations

import math

from agentserve.conversations import record
from agentserve.conversations.access import ConversationAccess, Known
from agentserve.conversations.models import ConversationFilter, view
from agentserve.conversations.record import KIND, StoredConversation
from agentserve.conversations.repository import ConversationRepository
from agentserve.core.calls import Call, Emit, Event
from agentserve.core.definition.catalog import Catalog
from agentserve.core.dispatch.operators import may_operate
from agentserve.core.principals import LOCAL_USER, OPERATE, OPERATE_ALL, owner_of
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext

# A place in a list. A turn only ever moves a conversation to the front, so a cursor stays good.
Position = tuple[float, str]

_MOST_SCANNED = 1000
_SHOWN_OF_KEY = 16


class Listing:
    """`most_bytes` bounds a page."""

    def __init__(
        self,
        catalog: Catalog,
        repository: ConversationRepository,
        access: ConversationAccess,
        most_bytes: int,
    ) -> None:
        self._catalog = catalog
        self._repository = repository
        self._access = access
        self._most_bytes = most_bytes

    async def conversations(self, call: Call, emit: Emit) -> Event:
        asked: ConversationFilter = call.operands
        known: Known = call.subject
        indexes, position, size = self._indexes(call), _position_in(asked.cursor), 0
        batch = max(asked.limit + 1, 20)
        views: list[object] = []

        def page(last: Position | None) -> Event:
            cursor = last and f"{-last[0]!r}_{last[1]}"
            return Event("result", jsontext.dumps({"conversations": views, "next": cursor}))

        for _ in range(_MOST_SCANNED // batch):
            found = [stored for index in indexes for stored in await self._after(index, position, batch)]
            for stored in sorted({one.key: one for one in found}.values(), key=_position)[:batch]:
                operator = self._access.operator(stored, known) is not None
                visible = operator or self._access.of(stored).is_of(known)
                if visible and asked.owner in (None, "*", stored.subject):
                    size += len(jsontext.dumps(shown := view(stored, operator))) + 1
                    if len(views) == asked.limit or (views and size > self._most_bytes):
                        return page(position)
                    views.append(shown)
                position = _position(stored)
            if len(found) < batch:
                return page(None)
        return page(position)

    def _indexes(self, call: Call) -> set[str]:
        """Also marks the call, if it is an operator's."""
        owner, principals = call.operands.owner, call.subject.values()
        agent = call.agent = self._catalog.find(call.agent).key
        operators = [*filter(may_operate, principals)]
        if not operators and owner not in (None, *(principal.subject for principal in principals)):
            detail = f"Only an operator may list others' conversations. That takes the scope {OPERATE}."
            raise Problem.of("forbidden", detail, missing_scopes=[OPERATE])
        if not (operators and (owner or call.principal is LOCAL_USER)):
            return {record.owner_list(owner_of(principal), agent) for principal in principals}
        call.principal, call.role = operators[0], "operator"
        if any(OPERATE_ALL in principal.scopes for principal in operators):
            return {record.tenant_list("", agent), record.any_tenant_list(agent)}
        return {record.tenant_list(principal.tenant or "", agent) for principal in operators}

    async def _after(self, index: str, position: Position, count: int) -> list[StoredConversation]:
        """At least `count`, unless the list ends. Some that it names may have moved or gone since."""
        repository, wanted = self._repository, count + 1
        oldest = repository.clock.now() - repository.limits.conversation_retention
        while True:
            keys = await repository.store.due(KIND, index, -oldest, wanted, since=position[0])
            listed = map(StoredConversation.decode, await repository.store.get_many(KIND, keys))
            found = [stored for stored in listed if _position(stored) > position]
            if len(found) >= count or len(keys) < wanted:
                return found
            wanted *= 2


def _position(stored: StoredConversation) -> Position:
    return -stored.updated, stored.key[:_SHOWN_OF_KEY]


def _position_in(cursor: str | None) -> Position:
    updated, _, key = (cursor or "").partition("_")
    return -float(updated) if updated else -math.inf, key
