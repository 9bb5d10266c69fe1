"""What is stored about a conversation. Its messages are the record's log, and its state is an entry."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic_core import from_json, to_json

from agentserve.core.principals import ANONYMOUS
from agentserve.storage.contract import Logged, Record, StoreError, Write, new_revision
from agentserve.tasks.queues import digest
from agentserve.tasks.record import owner_index

KIND = "conversation"
STATE = "state"
# The kinds of item in the log: a message that begins a turn, and any other.
FIRST, NEXT = "turn", "message"
# Lists those with a turn under way, by when to look whether it has lost its holder.
UNDER_WAY = "under-way"
# A turn that nobody waits behind is looked at seldom, and only so that its conversation can expire.
_UNWATCHED_SECONDS = 3600.0


class ConversationLimits(NamedTuple):
    conversation_retention: float
    max_conversation: int
    max_conversations_per_caller: int
    max_anonymous_conversations: int
    max_waiting_turns: int


@dataclass
class Ticket:
    """A turn's place in the queue. The first is the turn under way."""

    id: str
    task: str | None = None  # its task holds it, until that has ended
    holder: str | None = None  # or else this process does, while it runs
    message: list[str] | None = None  # in a chat, digests of its message's id and content
    parked: bool = False  # its task is yet to be woken
    stop: bool = False  # a later turn interrupts it
    question: str | None = None  # what a direct call is asking
    base: int | None = None  # once a stopped task's turn is saved: how many messages came before it


@dataclass
class StoredConversation:
    """Small, as each turn rewrites it. The fields after `queue` are not in the body."""

    id: str
    owner: str
    agent: str
    tenant: str  # its owner's, or else its agent's; empty for none
    skill: str  # of its last turn
    created: float
    updated: float
    turns: int = 0
    messages: int = 0
    size: int = 0  # of the messages, in bytes
    state_size: int = 0
    saved: list[str] = field(default_factory=list)  # the last few tickets, for a write that is in doubt
    moved: float = 0.0  # when its queue last changed, by the store's clock
    queue: list[Ticket] = field(default_factory=list)
    revision: int | None = None  # as it was read; None for one that is not stored yet
    appended: list[Logged] = field(default_factory=list)
    entries: dict[str, bytes | None] = field(default_factory=dict)
    cut_after: int | None = None

    @property
    def key(self) -> str:
        return key_of(self.owner, self.agent, self.id)

    @property
    def subject(self) -> str | None:
        """Its owner's."""
        return from_json(self.owner)[2] if self.owner else None

    def ticket(self, ticket_id: str) -> Ticket | None:
        return next((ticket for ticket in self.queue if ticket.id == ticket_id), None)

    def tickets_for(self, message_id: str) -> list[Ticket]:
        """Those of the turns that are yet to be saved, and have a message with that id."""
        entry = message_entry(message_id)
        return [one for one in self.queue if one.base is None and one.message and one.message[0] == entry]

    def indexes(self, now: float) -> dict[str, float]:
        """Lists are by the negative of `updated`, so that the latest comes first."""
        found = {owner_index(self.owner): 0.0, tenant_list(self.tenant, self.agent): -self.updated}
        if self.tenant:
            found[any_tenant_list(self.agent)] = -self.updated
        if self.owner != ANONYMOUS:
            found[owner_list(self.owner, self.agent)] = -self.updated
            found[namesakes(self.subject or "", self.agent, self.id)] = 0.0
        if self.queue:
            found[UNDER_WAY] = now + self.pause(now)
        return found

    def pause(self, now: float) -> float:
        """Until the next look at its turn. A task ends its own, unless it is erased, and may wait for days."""
        head = self.queue[0]
        if head.stop and head.base is None:
            return 0.0
        if len(self.queue) == 1:
            return _UNWATCHED_SECONDS
        return min(max(1.0, (now - self.moved) / 2), _UNWATCHED_SECONDS) if head.task else 0.0

    def write(self, now: float, retention: float) -> Write:
        """It does not expire while a turn waits, and is not kept if none has succeeded."""
        body = to_json({name: value for name, value in vars(self).items() if name not in _UNSTORED})
        expires = None if self.queue else self.updated + retention
        record = Record(KIND, self.key, new_revision(), body, self.indexes(now), expires)
        if not (self.queue or self.turns):
            return Write(record, self.revision, delete=True)
        return Write(record, self.revision, self.appended, self.entries, cut_after=self.cut_after)

    @classmethod
    def decode(cls, record: Record) -> StoredConversation:
        fields = from_json(record.body)
        try:
            queue = [Ticket(**ticket) for ticket in fields.pop("queue")]
            return cls(**fields, queue=queue, revision=record.revision)
        except TypeError:
            raise StoreError("a conversation's record is in another version's format") from None


_UNSTORED = frozenset({"revision", "appended", "entries", "cut_after"})


def key_of(owner: str, agent: str, conversation_id: str) -> str:
    return hashlib.sha256(to_json([owner, agent, conversation_id])).hexdigest()


def message_entry(message_id: str) -> str:
    """It holds the message's number in the log, and the task of its turn if that had one."""
    return f"message:{hashlib.blake2b(message_id.encode(), digest_size=16).hexdigest()}"


def owner_list(owner: str, agent: str) -> str:
    return f"of:{hashlib.sha256(to_json([owner, agent])).hexdigest()}"


def tenant_list(tenant: str, agent: str) -> str:
    return f"in:{digest(tenant)}:{digest(agent)}"


def any_tenant_list(agent: str) -> str:
    """With the `tenant_list` of no tenant, it has all of the agent's."""
    return f"in:any:{digest(agent)}"


def namesakes(subject: str, agent: str, conversation_id: str) -> str:
    """An operator names an owner by its subject alone, which is not enough for a key."""
    return f"named:{key_of(subject, agent, conversation_id)[:32]}"
