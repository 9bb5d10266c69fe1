"""The retained messages: each public agent's descriptor, and this process's presence."""

from __future__ import annotations

import logging
from time import monotonic

from paho.mqtt.client import MQTTMessage

from agentserve.core.values.encoder import to_json
from agentserve.descriptors.publisher import Publisher
from agentserve.transports.mqtt import messages, topics
from agentserve.transports.mqtt.messages import MqttMessage, Refusal
from agentserve.transports.mqtt.outbox import MqttOutbox

log = logging.getLogger("agentserve")

# A broker that crashes publishes no Will, yet may keep what was retained. So presence also expires.
_PRESENCE_SECONDS = 90


class Retained:
    def __init__(self, publisher: Publisher, outbox: MqttOutbox, instance: str) -> None:
        self._publisher = publisher
        self._outbox = outbox
        self._instance = instance
        self._public = [agent for agent in publisher.catalog if not agent.private]
        self._private_topics = [topics.descriptor(agent.key) for agent in publisher.catalog if agent.private]
        self._published: dict[str, bytes] = {}
        self._presence_due = 0.0

    @property
    def filters(self) -> list[str]:
        """What `notice` wants to hear of."""
        return [topics.EVERY_PRESENCE, *self._private_topics]

    def forget(self) -> None:
        """On a new connection, the broker may have none of it."""
        self._published.clear()
        self._presence_due = 0.0

    def refresh(self) -> None:
        """Publish whatever has changed or is about to expire."""
        for agent in self._public:
            body = self._publisher.descriptor(agent).body
            if self._published.get(agent.key) != body:
                self._published[agent.key] = body
                self._retain(topics.descriptor(agent.key), body)
        if self._public and monotonic() >= self._presence_due:
            self._presence_due = monotonic() + _PRESENCE_SECONDS / 3
            body = to_json({"instance": self._instance, "agents": [agent.key for agent in self._public]})
            self._retain(topics.presence(self._instance), body, messages.message_expiry(_PRESENCE_SECONDS))

    def withdraw(self) -> None:
        """The descriptors stay, since other replicas may be serving them."""
        self._retain(topics.presence(self._instance), b"")

    def notice(self, message: MQTTMessage) -> None:
        if message.topic not in self._private_topics:
            if not message.payload:  # a replica has left, and the descriptor may be its own
                self._published.clear()
        elif message.payload and message.retain:  # from when the agent was public
            self._retain(message.topic, b"")

    def _retain(self, topic: str, payload: bytes, properties: bytes = b"") -> None:
        self._outbox.push(MqttMessage(topic, payload, 1, _log_refusal, properties, retain=True))


def _log_refusal(message: MqttMessage, refusal: Refusal) -> None:
    log.warning("The MQTT broker refused to retain %s: %s.", message.topic, refusal.reason)
