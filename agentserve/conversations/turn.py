"""One turn in memory: what its skill is given, and what that has said and changed."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from agentserve.conversations.plan import Plan
from agentserve.conversations.replies import Reply, chunk_of, reply_id
from agentserve.conversations.repository import Addition, decode_message, encode_message
from agentserve.conversations.state import EMPTY, StateModel, overwrite
from agentserve.core.calls import Call, Emit, Event
from agentserve.core.conversation import Conversation
from agentserve.core.dispatch.runner import BadOutput
from agentserve.core.messages import Message
from agentserve.core.problems import Problem, too_large


class ActiveTurn:
    """Fills the ports `Turn` and `SharedState`. `name` is the same for every attempt at a task, and its retries."""

    def __init__(
        self, call: Call, name: str, plan: Plan, model: StateModel, state: bytes, history: Sequence[Message]
    ) -> None:
        self.plan = plan
        self.writes = False  # it holds the conversation, so a skill that it calls may share it
        self.is_new = False  # no state is stored yet
        self.model = model
        self.messages = history
        self._call = call
        self._name = name
        self._stored = state
        self._known = EMPTY  # what the model makes of that
        self._owning: Conversation[Any] | None = None  # the one whose state is saved
        self._added: list[Message] = []
        self._ids: Counter[str | None] = Counter()
        self._replayed: list[bytes | None] = []  # the state before each outcome that a rerun has recalled

    def conversation(self, model: Any) -> Conversation[Any]:
        """Raises `conflict` for a state that does not fit."""
        if model is None and self.model.declared is not None:
            return self._view(from_json(self.state_now() or self._stored))
        if self._owning is None:
            self._owning = self._view(self.model.read(self._stored))
            self._known = self.model.write(self._owning.state)
        return self._owning

    def new_id(self) -> str:
        """For a message or a part. Each step counts its own, since a rerun skips the steps that are recorded."""
        step = self._call.journal.record_name if self._call.journal else None
        self._ids[step] += 1
        return hashlib.blake2b(f"{self._name} {step} {self._ids[step]}".encode(), digest_size=12).hexdigest()

    def add(self, *messages: Message) -> None:
        self._added += messages

    def state_now(self) -> bytes | None:
        """None while it does not fit its model."""
        try:
            return self._stored if self._owning is None else self.model.write(self._owning.state)
        except ValueError:
            return None

    def addition(self, base: int, seed: Sequence[Message], said: Sequence[Message]) -> Addition:
        """After a success. `said` is a chat's message and its reply, which go around what the skill added."""
        state = self.model.to_save(self._owning.state, self._stored, self._known) if self._owning else None
        if state == (EMPTY if self.is_new else self._stored):
            state = None
        messages = {message.id: message for message in [*said[:1], *self._added, *said[1:]]}
        return Addition(base, seed, [*messages.values()], state)

    def mark(self) -> tuple[bytes | None, int, int]:
        return self.state_now(), len(self._added), len(self._replayed)

    def changes(self, mark: tuple[bytes | None, int, int]) -> dict[str, Any] | None:
        before, added, _ = mark
        found: dict[str, Any] = {}
        if (state := self.state_now()) is not None and state != before:
            found |= {"state": state.decode(), "from": self._origin()}
        if len(self._added) > added:
            found["messages"] = [encode_message(message).decode() for message in self._added[added:]]
        return found or None

    def restore(self, mark: tuple[bytes | None, int, int], changes: dict[str, Any] | None) -> None:
        """A state that the rerun has reached by itself was the work of another branch, and not of the step."""
        self._replayed.append(self.state_now())
        if changes is None:
            return
        self._added += [decode_message(text.encode()) for text in changes.get("messages", ())]
        if "state" in changes and (state := changes["state"].encode()) not in self._replayed[mark[2] :]:
            if changes["from"] != self._origin():
                raise Problem.of(
                    "conflict",
                    "The conversation's state has changed since this task's steps ran. Submit it again.",
                )
            owning = self.conversation(self.model.declared)
            owning.state = overwrite(owning.state, self.model.read_recorded(state))

    def _origin(self) -> str:
        return "" if self.is_new else hashlib.blake2b(self._stored, digest_size=8).hexdigest()

    def _view(self, state: Any) -> Conversation[Any]:
        view = Conversation(self.plan.id, state, self.messages)
        view.added = self._added
        return view


class Speech:
    """A chat skill's message, and its reply as that goes by. `limit` is in bytes."""

    def __init__(self, call: Call, message: Message, emit: Emit, limit: int) -> None:
        self.message = message
        self._reply = Reply(reply_id(call.task_id or call.request_id))
        self._skill = call.target
        self._emit = emit
        self._limit = self._room = limit

    async def emit(self, event: Event) -> None:
        if event.kind == "chunk":
            if text := self._reply.add_text(event.data):
                self._room -= len(text)
            else:
                event = self._add(event)
            if self._room < 0:
                raise too_large("The reply", self._limit)
        await self._emit(event)

    def _add(self, event: Event) -> Event:
        """Gives the chunk as callers get it."""
        try:
            piece = self._reply.add(event.data)
        except ValueError as error:
            raise BadOutput(f"Chat skill {self._skill} sent neither text nor a part. {error}") from None
        self._room -= len(event.data) if "text" not in piece else len(piece["text"])
        return event if event.data.startswith(b'"') else Event("chunk", chunk_of(piece))

    def said(self, result: bytes | None) -> list[Message]:
        """With no result, the turn was stopped."""
        if result is not None:
            self._reply.finish(result)
        reply = self._reply.message()
        return [self.message, reply] if reply.parts or result is not None else [self.message]
