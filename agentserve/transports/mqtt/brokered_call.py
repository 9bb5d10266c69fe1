"""One call that came through the broker."""

from __future__ import annotations

import asyncio
from typing import Any, Protocol

from agentserve.core.calls import FINAL_EVENTS, Call, Event
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.frames.connection import Connection
from agentserve.core.frames.encoding import CallId
from agentserve.core.problems import Problem
from agentserve.transports.mqtt.replies import Replies
from agentserve.transports.mqtt.reply_cache import CachedReply
from agentserve.transports.mqtt.requests import MqttRequest


class Owner(Protocol):
    dispatcher: Dispatcher

    def ended(self, live: BrokeredCall, event: Event) -> None:
        """The call has its last event."""

    def answered(self, live: BrokeredCall) -> None:
        """The outbox has taken that event."""


class BrokeredCall:
    call: Call | None = None  # None if the frame handler refused the frame, and once it is answered
    task: asyncio.Task[Any] | None = None  # set while the last event waits for the outbox

    def __init__(
        self, owner: Owner, request: MqttRequest, replies: Replies, fingerprint: bytes | None
    ) -> None:
        self.id: CallId = request.frame["id"]
        self.key = request.key
        self.fingerprint = fingerprint
        self.record = None if fingerprint is None else CachedReply()
        self._owner = owner
        self._replies = replies
        self._deadline = request.deadline
        self.connection = Connection(
            owner.dispatcher,
            self._send,
            "mqtt",
            meta=request.meta,
            agent=request.agent,
            brokered=True,
            prepare=self._prepare,
        )

    def _prepare(self, call: Call) -> None:
        self.call = call
        call.deadline = self._deadline
        self._replies.on_failure = self._stop

    def _stop(self, problem: Problem) -> None:
        if self.call is not None:  # on a later turn of the loop, since a call cannot interrupt itself
            asyncio.get_running_loop().call_soon(self.call.cancel, problem)

    async def _send(self, call_id: CallId, event: Event) -> None:
        if self.call is None or event.kind == "rejected":
            await self._replies.refuse(call_id, event)
            return
        if self.record is not None:
            self.record.add(event)
        if event.kind not in FINAL_EVENTS:
            await self._replies.send(call_id, event)
            return
        self._owner.ended(self, event)
        self.task = asyncio.current_task()
        try:
            await self._replies.send(call_id, event)
        finally:
            self._owner.answered(self)
            self.call = self.task = self.record = None  # free the payloads without waiting for the collector
