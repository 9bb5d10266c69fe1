"""What a protocol does with a request: find or begin a turn, and answer with its stream."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from agentserve.bridges.chat import events
from agentserve.bridges.chat.caller import Caller
from agentserve.bridges.chat.events import ChatEvent
from agentserve.bridges.chat.following import NOTE
from agentserve.bridges.chat.lookup import LATEST, TASK_OF
from agentserve.bridges.chat.turns import DirectTurn, TaskTurn, Turn, not_open
from agentserve.conversations.repository import encode_message
from agentserve.core import meta
from agentserve.core.conversation import TurnOptions
from agentserve.core.messages import Message
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.tasks.record import Change
from agentserve.transports.http.streams import StreamedResponse

# Gives an event's server-sent events, whole.
Encode = Callable[[ChatEvent], Iterable[bytes]]


class ChatRequest(Caller):
    """`admit` comes first, except that `read` may come before it. Each method raises Problem."""

    async def conversation(self, conversation_id: str) -> Mapping[str, Any] | None:
        """The caller's, as `conversation.get` gives it."""
        found: Mapping[str, Any] | None = await self._found("conversation.get", conversation=conversation_id)
        return found

    async def messages(self, conversation_id: str) -> list[Any]:
        """The latest, as JSON has them, with that of the turn under way."""
        return await self._found(LATEST, conversation=conversation_id) or []

    async def task_of(self, conversation_id: str, message_id: str) -> str | None:
        """That of a message's turn, which is stored or in the queue."""
        task: str | None = await self._found(TASK_OF, conversation=conversation_id, message=message_id)
        return task

    async def turn(self, task_id: str | None) -> TaskTurn | None:
        """None unless that is the caller's task, and the skill's."""
        if task_id is None:
            return None
        turn = TaskTurn(self, task_id, repeated=True)
        try:
            task = await turn.get()
        except Problem as problem:
            if problem.status != 404:
                raise
            return None
        return turn if (task["agent"], task["skill"]) == (self.skill.agent.key, self.skill.id) else None

    async def under_way(self, conversation_id: str) -> TaskTurn | None:
        found = await self.conversation(conversation_id)
        return await self.turn(found["task"]) if found else None

    async def asking(self, conversation_id: str, question_id: str) -> TaskTurn:
        """The conversation's turn that has asked it, or else `conflict`. It may have ended since."""
        if (turn := await self.under_way(conversation_id)) and turn.owns(question_id):
            return turn
        reply = question_id.rpartition("-")[0]
        if turn := await self.turn(await self.task_of(conversation_id, reply)):
            return turn
        raise not_open(question_id)

    async def begin(
        self,
        message: Message,
        conversation_id: str | None,
        options: TurnOptions | None = None,
        params: Mapping[str, Any] = {},
        note: bytes | None = None,
    ) -> TaskTurn:
        """Stores the turn as a task, or finds the one that has the same message or idempotency key.

        `params` are the skill's others. A new conversation's id is afterwards in `headers`.
        `note` is JSON to keep with the task.
        """
        named = {} if conversation_id is None else {meta.CONVERSATION: conversation_id}
        call = self.call(self._payload(message, params), {"prefer": "respond-async", **named})
        made = None

        async def amend(change: Change) -> None:
            nonlocal made
            made = change.task.id
            if note is not None:
                change.entries[NOTE] = note
            await self._storing(change)

        call.turn_options, call.amend = options, amend
        event = await self.dispatch(call, brief=True)
        if (problem := event.problem) is None:
            task = event.value["id"]
            return TaskTurn(self, task, repeated=task != made)
        if problem.extensions.get("repeated") and (turn := await self.turn(problem.extensions["task"])):
            return turn
        raise problem

    async def begin_unstored(
        self, message: Message, history: Iterable[Message], params: Mapping[str, Any] = {}
    ) -> Turn:
        """In no conversation. It is a task only if the skill always is."""
        options = TurnOptions([*history], stored=False)
        if self.skill.task:
            return await self.begin(message, None, options, params)
        call = self.call(self._payload(message, params))
        call.turn_options = options
        return DirectTurn(self, call)

    async def follow(self, turn: Turn, send: events.Send, stop_if_gone: bool = False) -> None:
        """As `Turn.follow`, and notices a client that goes away."""
        with self.http.watching(self.leave):
            await turn.follow(send)
        if self.gone and stop_if_gone:
            await turn.stop()

    async def stream(
        self, turn: Turn, encode: Encode, stop_if_gone: bool = False, eager: bool = False
    ) -> None:
        """Answer with server-sent events, and heartbeats.

        Unless `eager`, the response waits for the event after `Begun` or for a heartbeat. A failure before
        that is raised, to be a plain HTTP error.
        """
        response, failure = _Response(self), None

        async def send(event: ChatEvent) -> None:
            nonlocal failure
            if response.begun:
                data = b"".join(encode(event))
            elif isinstance(event, events.Failed):
                failure = event.problem
                return
            else:
                data = response.first(b"".join(encode(event)), isinstance(event, events.Begun) and not eager)
            if data and not response.put_nowait(data):
                try:
                    await response.put(data)
                except Problem:  # the reader has stalled
                    self.leave()

        try:
            await self.follow(turn, send, stop_if_gone)
            if failure is not None:
                raise failure
            if not self.gone:
                await response.end()
        finally:
            response.close()

    async def _storing(self, change: Change) -> None:
        """A protocol may add to the write that stores its turn, or refuse it."""

    async def _found(self, op: str, **operands: Any) -> Any:
        try:
            return await self.operate(op, agent=self.skill.agent.key, **operands)
        except Problem as problem:
            if problem.status != 404:
                raise
            return None

    def _payload(self, message: Message, params: Mapping[str, Any]) -> bytes:
        name = self.skill.signature.message_name
        return jsontext.dumps({**params, name: jsontext.loads(encode_message(message))})


class _Response(StreamedResponse):
    def __init__(self, request: ChatRequest) -> None:
        super().__init__(request.http, request.dispatcher.limits, lambda: request.headers)
        self._held = b""
        self._lost = request.leave  # type: ignore[method-assign]

    def first(self, data: bytes, hold: bool) -> bytes:
        """What the response is to begin with, which is nothing while it is held."""
        data = self._held + data
        self._held = data if hold else b""
        return b"" if hold else data

    def _is_due(self) -> bool:
        """What is held goes out in place of the first heartbeat."""
        if self._held:
            self._begin().offer(self._held)
            self._held = b""
        return True
