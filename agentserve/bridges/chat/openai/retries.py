"""The SDKs send a request again when no reply comes, with a count and no key. Such a retry finds its turn."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from agentserve.conversations.plan import repeated
from agentserve.conversations.record import key_of
from agentserve.conversations.replies import reply_id
from agentserve.conversations.repository import ConversationRepository
from agentserve.core import meta
from agentserve.core.calls import Call
from agentserve.core.principals import ANONYMOUS
from agentserve.core.problems import Problem
from agentserve.storage.contract import ANY, VALUE, Record, StoreError, Write
from agentserve.tasks.engine import TaskEngine
from agentserve.tasks.idempotency import Key
from agentserve.tasks.record import Change

COUNT = "x-stainless-retry-count"

# For so long after a response has ended, its client may still be waiting. The SDKs give up after ten minutes.
_WINDOW_SECONDS = 15 * 60.0
# The SDKs wait for longer than this before a retry, and replicas' clocks differ by less.
_LEAST_PAUSE_SECONDS = 0.25


@dataclass
class Try:
    """One sending of a request: the first, or a retry."""

    key: Key
    is_first: bool
    arrived: float
    names_conversation: bool
    raced: bool = False  # its write has met another's

    @property
    def is_identified(self) -> bool:
        """Only a conversation's id tells one anonymous caller from another."""
        return self.key.owner != ANONYMOUS or self.names_conversation


class Retries:
    """For each caller and `Call.fingerprint`, an idempotency record names the latest task that it began."""

    def __init__(self, engine: TaskEngine, conversations: ConversationRepository) -> None:
        self.clock = engine.repository.clock
        self._tasks = engine.repository
        self._store = engine.store
        self._retention = engine.policy.idempotency_retention
        self._conversations = conversations

    async def record(self, tried: Try, change: Change) -> None:
        """Adds the record to the write that stores the task. For a try that has a turn, raises `repeated`."""
        key = tried.key
        if found := await self._store.get(VALUE, key.name):
            task_id = key.read(found.body)["task"]
            if _is_overtaken(tried, found) if tried.is_first else await self._is_awaited(task_id):
                raise repeated(task_id) if tried.is_identified else _whose()
        # First tries give way only once, or many alike would be stored one in each round.
        replacing = ANY if tried.is_first and tried.raced else found.revision if found else None
        tried.raced = True  # if it comes here again
        facts = key.record(task=change.task.id, retried=None if tried.is_first else tried.arrived)
        change.others.append(Write(key.stored(facts, self._store.clock() + self._retention), replacing))

    async def forget(self, tried: Try) -> None:
        """For a first try that was turned away. Its retry must not be given an earlier request's turn."""
        with contextlib.suppress(StoreError):
            if (found := await self._store.get(VALUE, tried.key.name)) and not _is_overtaken(tried, found):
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


def key_for(call: Call) -> Key:
    """No caller's own key has a line break."""
    return Key.of(call, f"retry\n{call.fingerprint}")


def _is_overtaken(first: Try, found: Record) -> bool:
    """Whether it was held up for so long that its own retry has begun the turn."""
    retried = first.key.read(found.body).get("retried")
    return retried is not None and retried > first.arrived + _LEAST_PAUSE_SECONDS


def _whose() -> Problem:
    return Problem.of(
        "conflict",
        "This is a retry, and the same request has begun a turn already. Without credentials, that turn cannot "
        "be told from another caller's, so it is neither shown nor run again. "
        "Send a random Idempotency-Key or conversation with each request.",
    )
