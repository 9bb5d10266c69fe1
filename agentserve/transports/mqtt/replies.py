"""A call's events, as messages to its Response Topic."""

from __future__ import annotations

import logging
from collections.abc import Callable

from agentserve.core.calls import Call, Event
from agentserve.core.dispatch.failures import error_event
from agentserve.core.frames.encoding import CallId, encode_event
from agentserve.core.problems import Problem, quoted
from agentserve.transports.mqtt import messages, topics
from agentserve.transports.mqtt.messages import MqttMessage, Refusal
from agentserve.transports.mqtt.outbox import MqttOutbox
from agentserve.transports.mqtt.requests import MqttRequest

log = logging.getLogger("agentserve")


class Replies:
    """`on_failure` is told if the broker refuses an event. The caller then gets that error and no more."""

    on_failure: Callable[[Problem], object] | None = None

    def __init__(self, outbox: MqttOutbox, request: MqttRequest, follow_up_topic: str) -> None:
        self._outbox = outbox
        self._topic = request.reply_to
        self._qos = request.qos
        self._properties = messages.response_topic(follow_up_topic)
        if request.correlation is not None:
            self._properties += messages.correlation_data(request.correlation)
        self._id: CallId = None
        self._count = 0
        self._failed = False

    async def send(self, call_id: CallId, event: Event) -> None:
        await self._outbox.wait_for_room()
        if not self._failed:
            self._id = call_id
            self._count += 1
            number = messages.user_property(topics.EVENT_NUMBER, str(self._count))
            self._outbox.push(self._message(call_id, event, self._refused, number))

    async def refuse(self, call_id: CallId, event: Event) -> None:
        """Answer a frame that started nothing."""
        await self._outbox.put_refusal(self._message(call_id, event, _log_refusal))

    def _message(
        self,
        call_id: CallId,
        event: Event,
        refused: Callable[[MqttMessage, Refusal], None],
        number: bytes = b"",
    ) -> MqttMessage:
        payload = encode_event(None if call_id == "" else call_id, event)[:-1]
        return MqttMessage(self._topic, payload, self._qos, refused, self._properties + number)

    def _refused(self, message: MqttMessage, refusal: Refusal) -> None:
        if self._failed:
            return
        self._failed = True
        _log_refusal(message, refusal)
        detail = f"The MQTT broker refused an event of {message.size} bytes: {refusal.reason}."
        problem = Problem.of("too-large" if refusal.too_large else "bad-gateway", detail)
        self._outbox.push(self._message(self._id, failure(problem), lambda *_: None))
        if self.on_failure is not None:
            self.on_failure(problem)


def failure(error: Exception) -> Event:
    return error_event(Call(None, None, b"", {}, "mqtt"), error)


def _log_refusal(message: MqttMessage, refusal: Refusal) -> None:
    log.warning("The MQTT broker refused an event for %s: %s.", quoted(message.topic), refusal.reason)
