"""A chat skill in Matrix rooms: a plain message gets a plain reply.

Each turn is a task, and is followed until it ends or asks. Nothing is held while a question is open, so
whichever process gets the next message can take it as the answer.
"""

from __future__ import annotations

import base64
import contextlib
import hmac
import secrets
from typing import Any

from agentserve.bridges.waiting import answer_in_text, approval_message
from agentserve.conversations.queue import TurnQueue
from agentserve.conversations.record import key_of
from agentserve.conversations.replies import Piece, Reply
from agentserve.core import meta
from agentserve.core.calls import FINAL_EVENTS, Call, Event, discard
from agentserve.core.definition.catalog import CompiledSkill
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.dispatch.failures import error_event
from agentserve.core.dispatch.following import FollowedTask, FollowUps, owners_question
from agentserve.core.dispatch.identity import Identity
from agentserve.core.principals import Peer, owner_of
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.core.values.blob_links import url_of
from agentserve.core.values.schemas import admitted_types
from agentserve.security.auth.matrix_senders import TRANSPORT, sender_of
from agentserve.storage.contract import StoreError
from agentserve.tasks.engine import TaskEngine
from agentserve.tasks.file_urls import TaskUrls
from agentserve.tasks.record import event_of
from agentserve.tasks.repository import refusing_outages
from agentserve.transports.matrix.events import ChatMessage
from agentserve.transports.matrix.rooms import Room, refuse_stale

STOP = "!stop"
_LONGEST_DRAIN = 24 * 3600.0


class MatrixChat:
    def __init__(
        self,
        dispatcher: Dispatcher,
        engine: TaskEngine,
        turns: TurnQueue,
        skill: CompiledSkill,
        urls: TaskUrls,
    ) -> None:
        self._urls = urls
        self._dispatcher = dispatcher
        self._engine = engine
        self._conversations = turns.repository
        self._skill = skill
        self._secret = ""

    async def hear(self, room: Room, message: ChatMessage) -> None:
        """Returns once the message has its place, so that turns keep the room's order."""
        call = Call(self._skill.agent.key, self._skill.id, b"{}", {}, TRANSPORT, Peer(message.sender))
        try:
            await self._take(room, message, call)
        except Exception as error:  # the room's other messages must still be read
            await room.reply(message, error_event(call, error).value["detail"])

    async def _take(self, room: Room, message: ChatMessage, call: Call) -> None:
        refuse_stale(message.age)
        if (text := message.text) is None:
            raise Problem.of("unsupported-media-type", "Only text is read here.")
        conversation = await self._conversation_id(room, message)
        turns = await self._turns(call, conversation)
        if text.strip() == STOP:
            for task in reversed(turns):  # or each would begin as the one before it ends
                await task.cancel()
            await room.reply(message, "Stopped." if turns else "There is nothing to stop.")
        elif turns and (answered := await self._answer(turns[0], message, text)):
            room.replies.spawn(_Follower(self._engine, self._urls, room, message, turns[0], answered).run())
        else:
            call.meta = {meta.CONVERSATION: conversation, "prefer": "respond-async"}
            call.payload = jsontext.dumps({self._skill.signature.message_name: text})
            event = await self._dispatcher.dispatch(call, discard)
            if event.problem is not None:
                raise event.problem
            task = self._task(call, event.value["id"])
            room.replies.spawn(_Follower(self._engine, self._urls, room, message, task, None).run())

    async def _conversation_id(self, room: Room, message: ChatMessage) -> str:
        """The whole room knows a thread's id, and a turn's anonymous child would answer to whoever has ours."""
        if not self._secret:
            self._secret = await self._engine.setdefault("matrix-conversations", secrets.token_hex(32))
        place = jsontext.dumps([room.id, message.thread, message.sender])
        return "matrix-" + hmac.new(self._secret.encode(), place, "sha256").hexdigest()[:40]

    async def _turns(self, call: Call, conversation: str) -> list[FollowedTask]:
        """Those that have not ended, in order. Each operation on one still checks the sender."""
        owner = owner_of(await Identity(call).first([self._skill.gate]) or sender_of(call))
        with refusing_outages():
            stored = await self._conversations.load(key_of(owner, self._skill.agent.key, conversation))
        tickets = stored.queue if stored else ()
        return [self._task(call, ticket.task) for ticket in tickets if ticket.task and ticket.base is None]

    async def _answer(self, task: FollowedTask, message: ChatMessage, text: str) -> str | None:
        """The id of the question that it has answered. What was sent before a question is no answer to it."""
        record = await task.get()
        if (question := owners_question(record)) is None or await self._open_for(record) < message.age:
            return None
        try:
            await task.answer(question["id"], answer_in_text(text, question["schema"]))
        except Problem as problem:
            if problem.code == "invalid-input":
                problem.detail = f"That does not answer the question. {_prompt(question)} Or say {STOP}."
            raise
        return str(question["id"])

    async def _open_for(self, task: Any) -> float:
        """The seconds since a task's last question."""
        with refusing_outages():
            for after in reversed(range(task["seq"])):
                for event in await self._engine.repository.events(task["id"], after, 1):
                    if event.kind == "ask":
                        return self._engine.repository.clock.now() - event.at
        return 0.0

    def _task(self, call: Call, task_id: str) -> FollowedTask:
        return FollowedTask(FollowUps(self._dispatcher, call), task_id)


class _Follower:
    """Posts what a turn says from its start, or from the question `answered`, up to its end or its next question."""

    def __init__(
        self,
        engine: TaskEngine,
        urls: TaskUrls,
        room: Room,
        message: ChatMessage,
        task: FollowedTask,
        answered: str | None,
    ) -> None:
        self._engine = engine
        self._urls = urls
        self._seen = 0
        self._room = room
        self._message = message
        self._task = task
        self._answered = answered
        self._reply = Reply("")
        self._posted: list[Piece] = []
        self._question: Any = None

    async def run(self) -> None:
        last = await self._task.watch(self._emit)
        if last.seq is None and self._question is None and self._room.dispatcher.draining:
            with contextlib.suppress(Problem, StoreError):
                last = await self._see_out() or last
        if self._question is not None:
            await self._post(_prompt(self._question))
        elif last.problem is None:
            self._reply.finish(last.data)
            await self._post()
        elif last.seq is None:  # only the watch has ended
            await self._post(f"The turn goes on, but its reply cannot be posted here ({last.problem.code}).")
        else:
            await self._post("" if last.problem.code == "cancelled" else last.problem.detail)

    async def _see_out(self) -> Event | None:
        """A drain ends a watch, but lets a turn that is running here finish. Gives its last event, if it does."""
        repository, attempts = self._engine.repository, self._engine.worker.attempts
        task = await repository.wait_until(
            self._task.id,
            lambda now: now.needs_caller or now.status == "queued" or now.id not in attempts,
            _LONGEST_DRAIN,
        )
        if task is None:
            return None
        async for stored in repository.log(task.id, self._seen, task.seq):
            logged = stored._replace(data=await self._urls.sign(task, stored.data))
            if logged.kind in FINAL_EVENTS:
                return event_of(logged)
            await self._emit(event_of(logged))
        return None

    async def _emit(self, event: Event) -> None:
        if event.kind == "chunk":
            with contextlib.suppress(ValueError):  # a turn of a skill that is no chat
                self._reply.add(event.data)
        elif event.kind == "restarted":
            self._reply = Reply("")
        elif event.kind == "truncated":
            self._reply.add(jsontext.dumps(" [The rest outgrew the task's log (max_task_log).]"))
        elif event.kind == "ask":
            await self._note_question(event.value)
        self._seen = event.seq or self._seen

    async def _note_question(self, asked: Any) -> None:
        if asked["id"] == self._answered:
            self._posted = self._reply.parts()
        elif ((await self._task.get())["question"] or {}).get("id") == asked["id"]:
            if "scope" not in asked:
                self._question = asked
                raise Problem.of("input-required", "The task has a question.")
            await self._post(approval_message(asked))

    async def _post(self, ending: str = "") -> None:
        earlier, self._posted = self._posted, self._reply.parts()
        text = _text_of(self._posted).removeprefix(_text_of(earlier)).strip()
        if text := "\n\n".join(filter(None, [text, ending])):
            await self._room.reply(self._message, text)
        for part in self._posted:
            if part["type"] == "file" and part not in earlier:
                await self._post_file(part["file"])

    async def _post_file(self, file: Any) -> None:
        name = file["name"] or "file"
        if "data" in file:
            await self._room.attach(self._message, base64.b64decode(file["data"]), file["media_type"], name)
        else:  # it may be of any size
            await self._room.reply(self._message, f"{name}: {url_of(file)}")


def _text_of(parts: list[Piece]) -> str:
    return "\n\n".join(part["text"] for part in parts if part["type"] == "text")


def _prompt(question: Any) -> str:
    schema = question["schema"]
    types = admitted_types(schema, schema)
    if "enum" in schema:
        return f"{question['text']} ({', '.join(map(str, schema['enum']))})"
    if "string" in types:
        return str(question["text"])
    if "boolean" in types:
        return f"{question['text']} (yes or no)"
    members = f" with {', '.join(schema['properties'])}" if "properties" in schema else ""
    return f"{question['text']} (a JSON {' or '.join(sorted(types))}{members})"
