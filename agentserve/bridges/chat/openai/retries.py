"""The SDKs send a request again when no reply comes, with a count and no key. Such a retry finds its turn."""

from __future__ import annotations

import contextlib

from agentserve.conversations.plan import repeated
from agentserve.conversations.record import key_of
from agentserve.conversations.replies import reply_id
from agentserve.conversations.repository import ConversationRepository
from agentserve.core import meta
from agentserve.core.calls import Call
from agentserve.core.principals import ANONYMOUS
from agentserve.core.problems import Problem
from agentserve.storage.contract import ANY, VALUE, StoreError, Write
from agentserve.tasks.engine import TaskEngine
from agentserve.tasks.idempotency import Key
from agentserve.tasks.record import Change

COUNT = "x-stainless-retry-count"

# For so long after a response has ended, its client may still be waiting. The SDKs give up after ten minutes.
_WINDOW_SECONDS = 15 * 60.0


class Retries:
    """For each caller and `Call.fingerprint`, an idempotency record names the latest task that it began."""

    def __init__(self, engine: TaskEngine, conversations: ConversationRepository) -> None:
        self._tasks = engine.repository
        self._store = engine.store
        self._retention = engine.policy.idempotency_retention
        self._conversations = conversations

    async def record(self, call: Call, change: Change, names_conversation: bool) -> None:
        """Adds the record to the write that stores the task. For a retry that has a turn, raises `repeated`."""
        key = _key(call)
        replacing: int | None = ANY
        if call.meta[COUNT] != "0":
            found = await self._store.get(VALUE, key.name)
            if found and await self._is_awaited(task_id := key.read(found.body)["task"]):
                # Only a conversation's id tells one anonymous caller from another.
                raise repeated(task_id) if key.owner != ANONYMOUS or names_conversation else _whose()
            replacing = found.revision if found else None
        record = key.stored(key.record(task=change.task.id), self._store.clock() + self._retention)
        change.others.append(Write(record, replacing))

    async def forget(self, call: Call) -> None:
        """For a first try that was turned away. Its retry must not be given an earlier request's turn."""
        if call.meta[COUNT] == "0" and call.target is not None:
            with contextlib.suppress(StoreError):
                if found := await self._store.get(VALUE, _key(call).name):
                    await self._store.write(Write(found, found.revision, delete=True))

    async def _is_awaited(self, task_id: str) -> bool:
        """False once its client has gone on from its response, or has long given up on it."""
        if (task := await self._tasks.load(task_id)) is None:
            return False
        if not task.finished and (task.question is None or task.question.scope is not None):
            return True
        if self._tasks.clock.now() > task.updated + _WINDOW_SECONDS:
            return False
        stored = await self._conversations.load(key_of(task.owner, task.agent, task.meta[meta.CONVERSATION]))
        if stored is None:
            return True
        place, _ = await self._conversations.place_of(stored, reply_id(task_id))
        return place in (0, stored.messages)


def _key(call: Call) -> Key:
    """No caller's own key has a line break."""
    return Key.of(call, f"retry\n{call.fingerprint}")


def _whose() -> Problem:
    return Problem.of(
        "conflict",
        "This is a retry, and the same request has begun a turn already. Without credentials, that turn cannot "
        "be told from another caller's, so it is neither shown nor run again. "
        "Send a random Idempotency-Key or conversation with each request.",
    )
