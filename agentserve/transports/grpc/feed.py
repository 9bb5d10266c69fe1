"""Hands an RPC's requests to the frame handler."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from agentserve.core.calls import Call, Event
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.frames.connection import Connection
from agentserve.core.frames.encoding import CallId
from agentserve.core.frames.live_call import Send
from agentserve.core.problems import Problem, too_large
from agentserve.transports.grpc import codec


class Feed:
    """Adds what protobuf makes possible: a request that is too large or unreadable still has its id.

    `prepare` and the options are those of `Connection`.
    """

    def __init__(
        self, dispatcher: Dispatcher, send: Send, prepare: Callable[[Call], None], **options: Any
    ) -> None:
        self.connection = Connection(dispatcher, self._forward, "grpc", prepare=self._started, **options)
        self._limit = dispatcher.limits.max_message
        self._send = send
        self._prepare = prepare
        self._live: dict[CallId, Call] = {}
        self._arriving: CallId = None

    async def receive(self, request: Any, size: int) -> None:
        """Take a parsed Request from a message of `size` bytes. Returns when the next may be read."""
        call_id = self._arriving = request.id or None
        try:
            if size > self._limit and (problem := self._excess(request)):
                if request.HasField("input_json"):
                    if call_id in self._live:
                        self._live[call_id].cancel(problem)  # going on without the item would lose it
                    return
                raise problem
            frame = codec.frame_of(request)
        except Problem as problem:
            if call_id in self._live:
                await self.connection.refuse(call_id, problem, "rejected")
            elif not request.HasField("answer"):  # a follow-up for a finished call is dropped
                await self.connection.refuse(call_id, problem)
        else:
            await self.connection.receive(frame)

    def close(self) -> None:
        """Cancel the calls. The feed cannot be used afterwards."""
        self.connection.abandon()
        self._live.clear()

    def _excess(self, request: Any) -> Problem | None:
        for what, text in (
            ("The input", request.call.params_json),
            ("An item of the input stream", request.input_json),
            ("The answer", request.answer.data_json),
            ("The frame", request.frame_json),
        ):
            if len(text) > self._limit:
                return too_large(what, self._limit)
        return None

    def _started(self, call: Call) -> None:
        self._prepare(call)
        self._live[self._arriving] = call

    def _forward(self, call_id: CallId, event: Event) -> Awaitable[None]:
        if (call := self._live.get(call_id)) is not None and call.finished:
            del self._live[call_id]
        return self._send(call_id, event)
