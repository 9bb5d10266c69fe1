"""The caller's half of the frame protocol: many calls on one connection, without sockets."""

from __future__ import annotations

import asyncio
import re
from collections import deque
from collections.abc import AsyncIterator, Callable
from time import monotonic

from agentserve.client.messages import ClientRequest, Unreachable, Update, bad_reply
from agentserve.core.calls import FINAL_EVENTS
from agentserve.core.frames.encoding import Frame
from agentserve.core.limits import Limits
from agentserve.core.meta import seconds
from agentserve.core.problems import Problem
from agentserve.core.system.background import wake

WINDOW = 128
# Narrower, since the server must hold all the input that it has given credit for.
INPUT_WINDOW = 32
# Credit bounds chunks. This bounds the events that need none, and a server that ignores the window.
_MOST_UNREAD = 2048
# Through a broker only follow-ups renew a call's timeout, so credit is not saved up for longer.
_RENEW_SECONDS = 0.05
_STATED_LIMIT = re.compile(r"limit of (\d+) bytes")

# A watch resumes without loss, so it is renewed often, which is how a lost agent is noticed.
_WATCH_SECONDS = 20.0


class Multiplexer:
    """`send` queues a frame without waiting and returns its size. Windows bound what can be queued."""

    def __init__(self, send: Callable[[Frame], int], brokered: bool = False) -> None:
        self.send = send
        self.brokered = brokered
        self.live: dict[str, FrameCall] = {}  # until the server ends them, also when cancelled
        self._last_id = 0
        self._paused: asyncio.Event | None = None

    def open(self, request: ClientRequest, **routing: object) -> FrameCall:
        """`routing` goes in the first frame, for `send` to take out."""
        self._last_id += 1
        window = request.window or (WINDOW if request.inputs is None else INPUT_WINDOW)
        call = FrameCall(self, str(self._last_id), window)
        frame: Frame = {"id": call.id, "meta": {**request.meta, "window": str(window)}, **routing}
        if request.op != "call":
            frame |= {"op": request.op, **(request.operands or {})}
        else:
            frame["params"] = request.params
            if request.agent is not None:
                frame["agent"] = request.agent
            if request.skill is not None:
                frame["skill"] = request.skill
        call.largest = self.send(frame)
        self.live[call.id] = call
        if request.inputs is not None:
            call.feed_from(request.inputs)
        self.resume()
        return call

    async def receive(self, call_id: object, update: Update) -> None:
        """Returns when the next event may be read."""
        call = self.live.get(call_id) if type(call_id) is str else None
        if call is None:
            if call_id is None and update.kind == "error":
                self._blame(update.data)
            return
        if update.kind in FINAL_EVENTS:
            del self.live[call.id]
        elif call.full:
            while call.full and len(self.live) == 1:  # a pause holds back no other call
                self._paused = self._paused or asyncio.Event()
                await self._paused.wait()
            if call.full and not call.drop_oldest_progress():
                call.fail(bad_reply("The agent sent events faster than they were read, ignoring the window."))
        call.put(update)

    def resume(self) -> None:
        if self._paused is not None:
            self._paused.set()
            self._paused = None

    def lose(self, call_id: str, error: BaseException) -> None:
        """Nothing more will be heard of this call."""
        if (call := self.live.pop(call_id, None)) is not None:
            call.fail(error)

    def _blame(self, problem: Problem) -> None:
        """The server could not read a frame, and so could not say whose it was."""
        suspects = list(self.live.values())
        if problem.code == "too-large" and (stated := _STATED_LIMIT.search(problem.detail)):
            suspects = [call for call in suspects if call.largest > int(stated[1])]
        for call in suspects:
            call.abort(Problem.from_dict(problem.to_dict()))


class FrameCall:
    """One call's unread events, its credit in both directions and the task that feeds its input."""

    largest = 0  # of the frames sent
    _error: BaseException | None = None
    _closed = False
    _waiter: asyncio.Future[None] | None = None
    _feeder: asyncio.Task[None] | None = None
    _consumed = 0
    _credited_at = 0.0

    def __init__(self, owner: Multiplexer, call_id: str, window: int) -> None:
        self.id = call_id
        self._owner = owner
        self._window = window
        self._unread: deque[Update] = deque()

    @property
    def full(self) -> bool:
        return len(self._unread) >= _MOST_UNREAD + self._window and self._error is None

    async def next(self) -> Update:
        while not self._unread:
            if self._error is not None:
                raise self._error
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        update = self._unread.popleft()
        if update.kind == "chunk":
            self._return_credit()
        self._owner.resume()
        return update

    def answer(self, question: str, data: bytes) -> None:
        self._follow_up({"op": "answer", "question": question, "data": data})

    def cancel(self) -> None:
        self._follow_up({"op": "cancel"})

    def abort(self, problem: Problem) -> None:
        """Cancel it, and fail it without waiting for the server to end it."""
        self.cancel()
        self._owner.lose(self.id, problem)

    async def aclose(self) -> None:
        self.cancel()
        self._closed = True
        self._unread.clear()
        self._owner.resume()
        if self._feeder is not None and self._feeder.cancel():
            await asyncio.wait([self._feeder])

    def put(self, update: Update) -> None:
        if self._closed or self._error is not None:
            return
        if update.kind in ("credit", "opened") and self._feeder is not None:
            amount = self._window if update.kind == "opened" and self._owner.brokered else update.data
            self._credit += amount if type(amount) is int else 0
            self._credited.set()
            return
        self._unread.append(update)
        self._wake()

    def fail(self, error: BaseException) -> None:
        """Raised to the reader once it has had the events that came before."""
        self._error = self._error or error
        self._wake()
        self._owner.resume()

    def drop_oldest_progress(self) -> bool:
        """A later report says all that an earlier one did."""
        for position, update in enumerate(self._unread):
            if update.kind == "progress":
                del self._unread[position]
                return True
        return False

    def feed_from(self, items: AsyncIterator[bytes]) -> None:
        # Through a broker, `opened` tells which replica takes the input.
        self._credit: int = 0 if self._owner.brokered else self._window
        self._credited = asyncio.Event()
        self._feeder = asyncio.create_task(self._feed(items))

    async def _feed(self, items: AsyncIterator[bytes]) -> None:
        try:
            await self._wait_for_credit()
            async for item in items:
                await self._wait_for_credit()
                self._credit -= 1
                self._follow_up({"op": "input", "data": item})
            self._follow_up({"op": "end"})
        except Exception as error:
            self.cancel()  # a stream that broke off must not pass for a whole one
            self.fail(error)

    async def _wait_for_credit(self) -> None:
        while self._credit <= 0:
            self._credited.clear()
            await self._credited.wait()

    def _return_credit(self) -> None:
        self._consumed += 1
        overdue = self._owner.brokered and monotonic() - self._credited_at > _RENEW_SECONDS
        if overdue or self._consumed * 2 >= self._window:
            self._follow_up({"op": "credit", "data": self._consumed})
            self._consumed, self._credited_at = 0, monotonic()

    def _follow_up(self, frame: Frame) -> None:
        if self.id in self._owner.live and not self._closed:
            self.largest = max(self.largest, self._owner.send({"id": self.id, **frame}))

    def _wake(self) -> None:
        wake(self._waiter)


class OpenCall:
    """A call over MQTT or Matrix, where nothing tells either side that the other has gone.

    Made from the call's first frame, whose timeout it shortens if that is a watch.
    An agent that is still there ends a call by its timeout. One silent for `margin` seconds more has gone.
    """

    def __init__(self, frame: Frame, margin: float) -> None:
        meta = frame["meta"]
        self.timeout = seconds("timeout", meta["timeout"]) if "timeout" in meta else Limits().timeout
        if frame.get("op") == "task.watch":
            self.timeout = min(self.timeout, _WATCH_SECONDS)
            meta["timeout"] = str(self.timeout)
        self.heard = monotonic()
        self._patience = self.timeout + margin
        # An authenticator may read any entry, and a follow-up must prove the same caller as its call.
        self._proof = {name: text for name, text in meta.items() if name not in ("window", "timeout")}

    def follow_up(self, frame: Frame) -> Frame:
        self.heard = monotonic()  # it renews the server's timeout too
        return {**frame, "meta": self._proof}

    def silence(self, place: str) -> Unreachable | None:
        """The problem to end it with, if the agent has gone."""
        if monotonic() - self.heard <= self._patience:
            return None
        return Unreachable.losing(place, f"no event came for {self._patience:g} s")
