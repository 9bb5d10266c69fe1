"""Reads conversations from a store, and puts what a turn has done into one."""

from __future__ import annotations

import hashlib
from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple

from pydantic_core import from_json

from agentserve.conversations.record import (
    FIRST,
    KIND,
    NEXT,
    STATE,
    ConversationLimits,
    StoredConversation,
    message_entry,
)
from agentserve.core.messages import Message
from agentserve.core.problems import Problem
from agentserve.core.values.blob_references import without_ids
from agentserve.core.values.decoder import reader_for
from agentserve.core.values.encoder import ValueEncoder, to_json
from agentserve.storage.contract import Logged, Write
from agentserve.tasks.repository import TaskRepository

_PAGE = 256
_SAVED_KEPT = 8

encode_message = ValueEncoder(Message).write
_read_message = reader_for(Message).read


class Addition(NamedTuple):
    """What a turn adds to its conversation."""

    base: int  # how many of the stored messages stay
    seed: Sequence[Message]  # a front end's history, for a new conversation
    messages: Sequence[Message]
    state: bytes | None = None  # if it has changed


class Found(NamedTuple):
    """A stored message."""

    number: int
    message: Message
    task: str | None


class ConversationRepository:
    """Every coroutine raises StoreError when the store fails."""

    def __init__(self, tasks: TaskRepository, limits: ConversationLimits) -> None:
        self.tasks = tasks
        self.store = tasks.store
        self.clock = tasks.clock
        self.limits = limits

    async def load(self, key: str) -> StoredConversation | None:
        while (record := await self.store.get(KIND, key)) is not None:
            stored = StoredConversation.decode(record)
            if stored.queue or stored.updated + self.limits.conversation_retention > self.clock.now():
                return stored
            # The retention has been shortened, or a test has moved the clock.
            await self.store.write(Write(record, record.revision, delete=True))
        return None

    async def state(self, stored: StoredConversation) -> bytes | None:
        return await self.store.entry(KIND, stored.key, STATE) if stored.state_size else None

    async def log(self, stored: StoredConversation, after: int, until: int) -> AsyncGenerator[Logged, None]:
        while after < until and (
            page := await self.store.log(KIND, stored.key, after, min(_PAGE, until - after))
        ):
            for item in page:
                yield item
            after = page[-1].seq

    async def log_backwards(
        self, stored: StoredConversation, after: int, until: int
    ) -> AsyncGenerator[Logged, None]:
        for end in range(until, after, -_PAGE):
            for item in reversed([one async for one in self.log(stored, max(after, end - _PAGE), end)]):
                yield item

    async def history(self, stored: StoredConversation, until: int, most: int) -> list[Message]:
        """The latest whole turns."""
        messages: list[Message] = []
        async for item in self.log(stored, max(0, until - most), until):
            if messages or item.kind == FIRST:
                messages.append(decode_message(item.data))
        return messages

    async def find(self, stored: StoredConversation, message_id: str) -> Found | None:
        number, task = await self.place_of(stored, message_id)
        async for item in self.log(stored, max(0, number - 1), number):
            return Found(number, decode_message(item.data), task)
        return None

    async def place_of(self, stored: StoredConversation, message_id: str) -> tuple[int, str | None]:
        """A message's number, or 0 if it is not stored, and the task of its turn."""
        entry = stored.messages and await self.store.entry(KIND, stored.key, message_entry(message_id))
        number, task = from_json(entry) if entry else (0, None)
        return number, task

    def check_room(self, stored: StoredConversation, more: int) -> None:
        if stored.size + stored.state_size + more > (most := self.limits.max_conversation):
            detail = (
                f"The conversation would pass its limit of {most} bytes (max_conversation). Begin another."
            )
            raise Problem.of("too-large", detail)

    async def add(
        self, stored: StoredConversation, addition: Addition, task: str | None, bounded: bool = True
    ) -> None:
        """Make it part of the conversation's next write, for the turn under way. Raises `too-large` if `bounded`."""
        if addition.base < stored.messages:
            await self._cut(stored, addition.base)
        if addition.state is not None:
            stored.entries[STATE], stored.state_size = addition.state, len(addition.state)
        stored.updated = self.clock.now()
        for number, message in enumerate(addition.seed):
            first = message.role == "user" or not number
            stored.turns += first
            self._append(stored, message, first, None)
        for number, message in enumerate(addition.messages):
            self._append(stored, message, not number, task)
        stored.turns += 1
        stored.saved = [*stored.saved[1 - _SAVED_KEPT :], stored.queue[0].id]
        if bounded:
            self.check_room(stored, 0)

    def write_of(self, stored: StoredConversation) -> Write:
        return stored.write(self.store.clock(), self.limits.conversation_retention)

    def _append(self, stored: StoredConversation, message: Message, first: bool, task: str | None) -> None:
        data = encode_message(message)
        stored.messages += 1
        stored.size += len(data)
        stored.appended.append(Logged(stored.messages, FIRST if first else NEXT, data, stored.updated))
        stored.entries[message_entry(message.id)] = to_json([stored.messages, task])

    async def _cut(self, stored: StoredConversation, base: int) -> None:
        async for item in self.log(stored, base, stored.messages):
            stored.size -= len(item.data)
            stored.turns -= item.kind == FIRST
            stored.entries[message_entry(from_json(item.data)["id"])] = None
        stored.messages = stored.cut_after = base


def decode_message(data: bytes) -> Message:
    message: Message = _read_message(data, "A stored message")
    return message


def content_digest(message: Message) -> str:
    """Equal for two messages that say the same, whatever their ids and metadata."""
    parts = [part.model_dump(exclude={"id", "metadata"}) for part in message.parts]
    return hashlib.blake2b(without_ids(to_json([message.role, parts])), digest_size=16).hexdigest()
