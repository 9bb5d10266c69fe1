"""One room: whose turn it is to answer there, and a frame handler for each caller's session.

Several processes may share the account. Each sends a claim when it starts, and a request is answered by the
process whose claim was the last before it. All see the room in one order, so exactly one answers, and
none answers what was sent before it started. Once that process says that it is leaving, requests are held
for the next claim.
"""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

from agentserve.core.calls import FINAL_EVENTS, Call, Event
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.frames.connection import FOLLOW_UPS, Connection
from agentserve.core.frames.encoding import CallId, LineSplitter, encode_event
from agentserve.core.frames.outbox import Outbox
from agentserve.core.principals import Peer
from agentserve.core.problems import Problem
from agentserve.core.system.background import TaskSet, cancel_and_wait
from agentserve.core.values import jsontext
from agentserve.security.auth.matrix_senders import TRANSPORT
from agentserve.transports.matrix import events
from agentserve.transports.matrix.events import ChatMessage, RoomEvent
from agentserve.transports.matrix.homeserver import Homeserver, HomeserverError

log = logging.getLogger("agentserve")

# A request that an outage held up for longer has no caller waiting, and is not run.
STALE_SECONDS = 60.0
_MOST_HELD = 256
_VACANT = object()

# A session and its line, or an event's type and its content.
_Outgoing: TypeAlias = "tuple[_Session | str, Any]"
# Takes a person's message. Whatever takes long, it leaves to the room's `replies`.
Chat: TypeAlias = "Callable[[Room, ChatMessage], Awaitable[None]]"


class Room:
    def __init__(self, room_id: str, homeserver: Homeserver, dispatcher: Dispatcher, instance: str) -> None:
        self.id = room_id
        self.claimed = False  # our first claim has come back
        self.dispatcher = dispatcher
        self.outbox = Outbox[_Outgoing]()
        self.replies = TaskSet()  # to people's messages, while they are being made
        self._homeserver = homeserver
        self._instance = instance
        self._answerer: object = None
        self._unanswered_since: float | None = None
        self._held: deque[Callable[[], Awaitable[None]]] = deque(maxlen=_MOST_HELD)
        self._sessions: dict[tuple[str, str], _Session] = {}

    async def claim(self) -> None:
        self._unanswered_since = None
        if not self.dispatcher.draining:
            await self._announce(leaving=False)

    async def leave(self) -> None:
        if self._answerer == self._instance:
            await self._announce(leaving=True)

    async def note(self, event: RoomEvent) -> None:
        """Take an event from our own account."""
        instance, leaving = event.content.get("instance"), event.content.get("leaving")
        if event.type != events.CLAIM:
            if instance == self._answerer:
                self._unanswered_since = None
            return
        if not leaving:
            self._answerer, self._unanswered_since = instance, None
            self.claimed = self.claimed or instance == self._instance
        elif instance == self._answerer:
            self._answerer = _VACANT
            await self.claim()
        held, self._held = self._held, deque(maxlen=_MOST_HELD)
        if instance == self._instance:
            for answer in held:
                await answer()

    async def request(self, sender: str, name: str, frames: bytes, age: float) -> None:
        lines = list(LineSplitter(self.dispatcher.limits.max_message).feed(frames))
        if self._answerer == self._instance:
            await self._answer(sender, name, lines, age)
            return
        self._unanswered_since = self._unanswered_since or monotonic()
        session, new = self._sessions.get((sender, name)), []
        for line in lines:
            if not _is_follow_up(line):
                new.append(line)
            elif session is not None:  # calls that began here stay here
                await session.connection.receive_line(line)
        if new:
            await self._hold(partial(self._answer, sender, name, new, age))

    async def hear(self, message: ChatMessage, chat: Chat) -> None:
        if self._answerer == self._instance:
            await chat(self, message)
            return
        self._unanswered_since = self._unanswered_since or monotonic()
        await self._hold(partial(chat, self, message))

    async def reply(self, message: ChatMessage, text: str) -> None:
        for content in events.notices(text):
            await self._say(message, content)

    async def attach(self, message: ChatMessage, content: bytes, media_type: str, name: str) -> None:
        try:
            url = await self._homeserver.upload(content, media_type, name)
        except HomeserverError as error:
            await self.reply(message, f"The file {name} could not be sent to the homeserver: {error}.")
        else:
            await self._say(message, events.attachment(url, media_type, name, len(content)))

    async def tend(self, lease: float) -> None:
        """Take over from a silent process. If it was only busy, no harm is done."""
        self._sessions = {key: session for key, session in self._sessions.items() if session.connection.busy}
        if self._unanswered_since is not None and monotonic() - self._unanswered_since > lease:
            await self.claim()

    async def write(self) -> None:
        """Until the room is finished or abandoned."""
        await self.outbox.pump(self._write)

    async def finish(self) -> None:
        """Wait for the calls' last events, and let `write` end after them."""
        for session in list(self._sessions.values()):
            await session.connection.wait_idle()
        if self.replies:
            await asyncio.wait(self.replies)
        self.outbox.close()

    async def abandon(self) -> None:
        self.outbox.close()
        for session in self._sessions.values():
            session.connection.abandon()
        await cancel_and_wait([*self.replies])
        await self.finish()

    async def _hold(self, answer: Callable[[], Awaitable[None]]) -> None:
        if self._answerer is _VACANT:
            self._held.append(answer)
            if self.dispatcher.draining:  # if no other process claims them first, they get our 503
                await self._announce(leaving=True)

    async def _say(self, message: ChatMessage, content: dict[str, Any]) -> None:
        reply = message.reply(content) | {"instance": self._instance}
        await self.outbox.put((events.MESSAGE, reply), len(content["body"]))

    async def _announce(self, leaving: bool) -> None:
        await self.outbox.put((events.CLAIM, {"instance": self._instance, "leaving": leaving}), 64)

    async def _answer(self, sender: str, name: str, lines: list[bytes | Problem], age: float) -> None:
        session = self._sessions.get((sender, name))
        if session is None or session.broken:
            session = self._sessions[sender, name] = _Session(self, sender, name)
        session.age = age
        for line in lines:
            await session.connection.receive_line(line)

    async def _write(self, items: list[_Outgoing]) -> None:
        grouped: dict[_Session | str, list[Any]] = {}
        for session, item in items:
            grouped.setdefault(session, []).append(item)
        for claim in grouped.pop(events.CLAIM, ()):
            if not await self._post(events.CLAIM, claim):
                self._unanswered_since = monotonic()  # so it is tried again
        for message in grouped.pop(events.MESSAGE, ()):
            await self._post(events.MESSAGE, message)
        for session, lines in grouped.items():
            assert isinstance(session, _Session)
            for frames in events.packed(lines):
                reply = {"to": session.sender, "session": session.name, "instance": self._instance}
                if not session.broken and not await self._post(events.REPLY, reply | {"frames": frames}):
                    session.broken = True  # a stream with a gap must not reach its result
                    session.connection.abandon()

    async def _post(self, kind: str, content: dict[str, Any]) -> bool:
        try:
            await self._homeserver.send(self.id, kind, content, self.dispatcher.limits.stall_timeout)
        except HomeserverError as error:
            log.warning("An event could not be sent to the Matrix homeserver: %s.", error)
            return False
        return True


class _Session:
    """One caller's calls. Another sender has another session, so it cannot reach them by their ids."""

    age = 0.0  # of the request that is being read
    broken = False

    def __init__(self, room: Room, sender: str, name: str) -> None:
        self.sender = sender
        self.name = name
        self._outbox = room.outbox
        self.connection = Connection(
            room.dispatcher, self._send, TRANSPORT, peer=Peer(sender), brokered=True, prepare=self._prepare
        )

    def _prepare(self, call: Call) -> None:
        refuse_stale(self.age)

    async def _send(self, call_id: CallId, event: Event) -> None:
        line = encode_event(call_id, event)
        if events.size_in_event(line) > events.MOST_FRAME_BYTES:
            problem = events.too_large_for_an_event("The reply")
            if event.kind not in FINAL_EVENTS and event.kind != "rejected":
                raise problem  # within the call, which it ends
            line = encode_event(
                call_id, Event.error(problem, "rejected" if event.kind == "rejected" else "error")
            )
        await self._outbox.put((self, line), len(line))


def refuse_stale(age: float) -> None:
    if age > STALE_SECONDS:
        raise Problem.of("timeout", f"The request took {age:.0f} s to arrive, so it was not run.")


def _is_follow_up(line: bytes | Problem) -> bool:
    return isinstance(line, bytes) and str((jsontext.object_in(line) or {}).get("op")) in FOLLOW_UPS
