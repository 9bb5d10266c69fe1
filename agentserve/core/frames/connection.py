"""The frame handler: many calls on one connection, written once and without sockets."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import orjson
from pydantic_core import to_json

from agentserve.core.calls import Call, Handler
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.dispatch.failures import error_event
from agentserve.core.frames.encoding import CallId, Frame, decode_frame, with_reply_meta
from agentserve.core.frames.live_call import LiveCall, Send
from agentserve.core.limits import SPARE_CONTROLS, at_capacity
from agentserve.core.memory import SMALL, Claim
from agentserve.core.principals import NO_PEER, Peer
from agentserve.core.problems import Problem, quoted
from agentserve.core.system.exits import must_propagate

FOLLOW_UPS = frozenset({"input", "end", "answer", "cancel", "credit"})

_ENVELOPE = frozenset({"id", "op", "meta", "agent", "skill"})
_LONGEST_ID = 256
# A skill that is reading gets this many turns of the loop to make room before its queue counts as full.
_TURNS_TO_CATCH_UP = 8


class Connection:
    """Feed it frames from one reader; it sends events through `send`.

    `send` should wait while the caller is behind, and must not raise. `meta`, `agent` and `skill` are
    the defaults for every call. `prepare` may set more on each call before it starts. A `brokered`
    connection is a channel that others can write to, so each follow-up must prove its caller.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        send: Send,
        transport: str,
        *,
        peer: Peer = NO_PEER,
        meta: Mapping[str, str] | None = None,
        agent: str | None = None,
        skill: str | None = None,
        brokered: bool = False,
        prepare: Callable[[Call], None] | None = None,
    ) -> None:
        self._dispatcher = dispatcher
        self._limits = dispatcher.limits
        self._send = send
        self._transport = transport
        self._peer = peer
        self._meta = meta or {}
        self._agent = agent
        self._skill = skill
        self._brokered = brokered
        self._prepare = prepare
        self._live: dict[CallId, LiveCall] = {}
        self._tasks: set[asyncio.Task[None]] = set()  # a call's task outlives its id, to send its last event
        self._spare: set[asyncio.Task[None]] = set()  # those that run controls beyond the limit
        self._closed = False
        self.claim: Claim | None = None  # that the next frame was read under; a large call takes it over
        self._loop = asyncio.get_running_loop()

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def receive_line(self, line: bytes | Problem) -> Awaitable[None]:
        """Take what a LineSplitter gives."""
        try:
            if isinstance(line, Problem):
                raise line
            frame = decode_frame(line)
        except Problem as problem:
            return self.refuse(None, problem)
        return self.receive(frame)

    async def receive(self, frame: Frame) -> None:
        """Returns when the next frame may be read, which is how reading is paused."""
        call_id = frame.get("id")
        if type(call_id) is not int and (type(call_id) is not str or len(call_id) > _LONGEST_ID):
            detail = f"A frame needs an id: an integer, or a string of up to {_LONGEST_ID} characters."
            await self.refuse(None, Problem.of("malformed", detail))
            return
        op = frame.get("op") or "call"
        live = self._live.get(call_id)
        try:
            if type(op) is not str:
                raise Problem.of("malformed", "A frame's op is a string.")
            if op in FOLLOW_UPS:
                if live is not None:
                    await self._follow_up(live, op, frame)
            elif live is not None:
                raise Problem.of(
                    "conflict", f"The id {quoted(call_id)} belongs to a call that is still running."
                )
            elif not self._closed:
                if len(self._tasks) < self._limits.max_connection_calls:
                    self._start(call_id, op, frame)
                elif self._dispatcher.counts_as(op, self._meta_of(frame)) == "control":
                    await self._start_spare(call_id, op, frame)
                else:
                    await self._make_room()
                    self._start(call_id, op, frame)
        except Problem as problem:
            if live is None:
                await self.refuse(call_id, problem)
            elif self._live.get(call_id) is live:
                await self.refuse(call_id, problem, "rejected")

    async def refuse(self, call_id: CallId, problem: Problem, kind: str = "error") -> None:
        """Answer a frame that starts no call."""
        event = self._dispatcher.refuse(
            Call(self._agent, None, b"", self._meta, self._transport, self._peer), problem
        )
        event.kind = kind
        await self._send(call_id, event)

    def release_claim(self) -> None:
        """For when no call has taken it over."""
        if self.claim is not None:
            self.claim.release()
            self.claim = None

    def end_of_frames(self) -> None:
        """The caller will send nothing more, but still reads."""
        for live in self._live.values():
            live.go_mute()

    async def wait_idle(self) -> None:
        """Until every call has handed its last event to `send`."""
        while self._tasks:
            await asyncio.wait(self._tasks)

    def abandon(self) -> None:
        """The caller is gone: cancel its calls. Tasks that it submitted go on."""
        self._closed = True
        for live in self._live.values():
            live.call.cancel(Problem.of("cancelled", "The caller went away."))

    async def _make_room(self) -> None:
        # A burst is read before any of its calls has run, and most of them need only one turn.
        await asyncio.sleep(0)
        limit = self._limits.max_connection_calls
        while len(self._tasks) >= limit > len(self._live):  # some only wait for the caller to read
            finishing = self._tasks - {live.task for live in self._live.values()}
            await asyncio.wait(finishing, return_when=asyncio.FIRST_COMPLETED)
        if len(self._tasks) >= limit:
            raise self._full()

    async def _start_spare(self, call_id: CallId, op: str, frame: Frame) -> None:
        """A control passes a full connection. Since each is brief, a flood of them only pauses reading."""
        while len(self._spare) >= SPARE_CONTROLS:
            if self._brokered:  # a pause would hold up other callers
                raise self._full()
            await asyncio.wait(self._spare, return_when=asyncio.FIRST_COMPLETED)
        if not self._closed:
            self._spare.add(task := self._start(call_id, op, frame))
            task.add_done_callback(self._spare.discard)

    def _full(self) -> Problem:
        limit = self._limits.max_connection_calls
        detail = f"This connection is at its limit of {limit} calls (max_connection_calls)."
        return at_capacity(detail, "max_connection_calls", limit)

    def _start(self, call_id: CallId, op: str, frame: Frame) -> asyncio.Task[None]:
        agent, skill = frame.get("agent"), frame.get("skill")
        if (agent is not None and type(agent) is not str) or (skill is not None and type(skill) is not str):
            raise Problem.of("malformed", "A frame's agent and skill are strings.")
        if not skill and (not agent or agent == self._agent):
            skill = self._skill
        meta = self._meta_of(frame) if "meta" in frame else self._meta
        if "sessionId" in frame and type(frame["sessionId"]) is str:  # draft -01 puts it in the envelope
            meta = {**self._meta, "sessionid": frame["sessionId"], **self._own_meta(frame)}
        payload = _json_text(frame.get("params")) if op == "call" else _operands(frame)
        call = Call(agent or self._agent, skill, payload, meta, self._transport, self._peer)
        live = call.input = call.respondent = LiveCall(call_id, call, self._send, self._dispatcher.resources)
        if op != "call":
            call.op = op
        if self._brokered:
            call.brokered = True
        if "window" in meta:
            live.open_window(meta["window"])
        if self._prepare is not None:
            self._prepare(call)
        self._live[call_id] = live
        dispatch: Handler = self._dispatcher.dispatch
        if len(payload) > SMALL:
            dispatch, self.claim = partial(self._dispatcher.dispatch_large, claim=self.claim), None
        live.task = self._loop.create_task(self._run(live, dispatch))
        self._tasks.add(live.task)
        return live.task

    async def _run(self, live: LiveCall, dispatch: Handler) -> None:
        call = live.call
        try:
            try:
                event = await dispatch(call, live.emit)
            except GeneratorExit as error:  # from a skill's own task, it closes all the coroutines in between
                if must_propagate(error, live.task):
                    raise
                event = error_event(call, error)
            finally:
                del self._live[live.id]
                call.input = call.respondent = None  # no cycle is left for the collector
                live.close()
            if not self._closed:
                await self._send(live.id, with_reply_meta(event, call) if call.reply_meta else event)
        finally:
            self._tasks.discard(live.task)

    async def _follow_up(self, live: LiveCall, op: str, frame: Frame) -> None:
        call = live.call
        if not call.started:
            await asyncio.sleep(0)  # let it be routed
        if self._brokered:
            if not await self._dispatcher.is_same_caller(call, self._meta_of(frame)):
                raise Problem.of(
                    "forbidden", "A follow-up must carry the credentials of the call's own caller."
                )
            call.renew()
        if op == "cancel":
            call.cancel()
        elif op == "credit":
            live.grant(frame.get("data"))
        elif op == "answer":
            await live.answer(frame.get("question"), _json_text(frame.get("data"), b"null"))
        elif op == "end":
            live.end()
        else:
            await self._feed(live, _json_text(frame.get("data"), b"null"))

    async def _feed(self, live: LiveCall, item: bytes) -> None:
        call = live.call
        if not self._dispatcher.reads_input(call):
            raise Problem.of("malformed", "This call reads no input stream.")
        if live.ended:
            raise Problem.of("malformed", "The input stream has already ended.")
        for _ in range(_TURNS_TO_CATCH_UP if live.full else 0):
            await asyncio.sleep(0)
        if live.full and len(self._live) == 1 and not self._brokered:
            await live.wait_for_room()
        if call.finished or call.stopped is not None:
            return
        if not live.full:
            live.put(item)
        else:
            detail = "Input arrived faster than the skill read it. Set meta.window and wait for credit."
            call.cancel(Problem.of("too-large", detail))

    def _own_meta(self, frame: Frame) -> dict[str, str]:
        given = frame.get("meta") or {}
        if type(given) is not dict or not all(
            isinstance(value, str | int | float) for value in given.values()
        ):
            raise Problem.of("malformed", "A frame's meta is an object of strings.")
        return {name.lower(): str(value) for name, value in given.items()}

    def _meta_of(self, frame: Frame) -> Mapping[str, str]:
        own = self._own_meta(frame)
        if self._brokered and (frame.get("op") or "call") in FOLLOW_UPS:
            return own  # the connection's defaults came with the call, and prove nothing about this frame
        return {**self._meta, **own}


def _json_text(value: Any, absent: bytes = b"{}") -> bytes:
    if value is None:
        return absent
    return value if type(value) is bytes else to_json(value)


def _operands(frame: Frame) -> bytes:
    """An operation's arguments are the members of its frame."""
    members = {
        name: orjson.Fragment(_json_text(value, b"null"))
        for name, value in frame.items()
        if name not in _ENVELOPE or (name in ("agent", "skill") and value)
    }
    return orjson.dumps(members)
