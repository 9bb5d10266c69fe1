"""Calls straight into a dispatcher in this process, through the same frame handler as any other."""

from __future__ import annotations

import asyncio

from agentserve.client.connectors.multiplexer import Multiplexer
from agentserve.client.messages import ClientRequest, Conversation, Update
from agentserve.core.calls import Event
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.frames.connection import Connection
from agentserve.core.frames.encoding import CallId, Frame

# A cancelled skill gets this long for its clean-up before its caller moves on.
_CLEAN_UP_SECONDS = 1.0


class InProcessConnector:
    idle = True

    def __init__(self, dispatcher: Dispatcher, transport: str) -> None:
        self._dispatcher = dispatcher
        self._transport = transport

    async def open(self, request: ClientRequest) -> Conversation:
        return _Loopback(self._dispatcher, self._transport, request)

    async def aclose(self) -> None:
        """The dispatcher owns the calls, and ends them when it drains."""


class _Loopback:
    """A connection of its own for each call, since each has its own parent and principal."""

    def __init__(self, dispatcher: Dispatcher, transport: str, request: ClientRequest) -> None:
        self._frames: asyncio.Queue[Frame] = asyncio.Queue()  # bounded by the call's window
        self._calls = Multiplexer(self._send)
        self._connection = Connection(dispatcher, self._deliver, transport, prepare=request.prepare)
        self._call = self._calls.open(request)
        self._carrier = asyncio.create_task(self._carry())

    async def next(self) -> Update:
        return await self._call.next()

    def answer(self, question: str, data: bytes) -> None:
        self._call.answer(question, data)

    async def aclose(self) -> None:
        self._carrier.cancel()
        self._connection.abandon()
        await self._call.aclose()
        if self._connection.busy:
            waiting = asyncio.create_task(self._connection.wait_idle())
            try:
                await asyncio.wait([waiting], timeout=_CLEAN_UP_SECONDS)
            finally:
                waiting.cancel()

    def _send(self, frame: Frame) -> int:
        self._frames.put_nowait(frame)
        return 0

    async def _carry(self) -> None:
        while True:
            await self._connection.receive(await self._frames.get())

    async def _deliver(self, call_id: CallId, event: Event) -> None:
        await self._calls.receive(call_id, Update.from_event(event))
