"""Listens on the topic of an `on=` skill.

Each skill has a connection of its own. MQTT acknowledges in order, so on a shared one a flood on one topic
would hold up all the others.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import logging
import math
import os
import ssl
from time import monotonic
from typing import NamedTuple

from paho.mqtt.client import MQTTMessage

from agentserve.core.dispatch.triggers import Trigger
from agentserve.core.outbound.publishing import TopicMessage
from agentserve.core.ports import Service
from agentserve.core.problems import Problem
from agentserve.core.system.background import TaskSet, cancel_and_wait
from agentserve.transports.brokered import BrokeredListener, BrokerError
from agentserve.transports.mqtt.brokers import Broker
from agentserve.transports.mqtt.connection import STEADY_SECONDS, BrokerConnection, largest_accepted
from agentserve.transports.mqtt.messages import properties_of

log = logging.getLogger("agentserve")

_START_SECONDS = 5.0
_STOP_SECONDS = 2.0


class SubscriberAccess(NamedTuple):
    broker: Broker
    tls: ssl.SSLContext | None
    device: str | None


class Subscriber(BrokeredListener):
    def __init__(self, trigger: Trigger, access: SubscriberAccess) -> None:
        super().__init__(f"MQTT broker at {access.broker.url} (for {trigger.skill})", _START_SECONDS)
        self._trigger = trigger
        self._access = access
        self._live: BrokerConnection | None = None
        self._accepting = True

    async def close(self) -> None:
        await self._connecting.stop()

    def trouble(self) -> str | None:
        return None if self._live or not self._accepting else "not subscribed to a skill's topic"

    async def _listen(self) -> None:
        raise NotImplementedError

    async def _serve(self) -> None:
        began = monotonic()
        try:
            await self._listen()
        finally:
            self._live = None
            if monotonic() - began > STEADY_SECONDS:
                self._failures = 0

    def _connection(self, name: str, session: int = 0) -> contextlib.closing[BrokerConnection]:
        largest = largest_accepted(self._trigger.dispatcher.limits.max_message)
        broker, tls, _ = self._access
        return contextlib.closing(BrokerConnection(broker, tls, name, largest, session=session))

    def _filter(self, scope: bytes = b"") -> str:
        """A device gets every message, and replicas take turns."""
        if self._access.device is not None:
            return self._trigger.pattern.filter
        named = self._trigger.mark.encode() + scope
        return f"$share/agentserve-{hashlib.sha256(named).hexdigest()[:16]}/{self._trigger.pattern.filter}"

    async def _subscribe(self, link: BrokerConnection, topic_filter: str) -> None:
        if await link.subscribe_all([topic_filter]):
            reason = f"it refused the subscription to {self._trigger.pattern.filter}; check its access rules"
            raise BrokerError(reason, lasting=True)
        self._live = link
        self._recover()
        self._tried.set()

    def _unless_expired(self, message: MQTTMessage) -> TopicMessage | None:
        properties = properties_of(message)
        # The broker counts in whole seconds, so it may pass one on with none left.
        if message.timestamp + properties.get("MessageExpiryInterval", math.inf) + 1 < monotonic():
            self._trigger.drop(message.topic, Problem.of("timeout", "The message expired before its turn."))
            return None
        entries = dict(properties.get("UserProperty", ()))
        return TopicMessage(message.topic, bytes(message.payload), message.qos, meta=entries)


class CallSubscriber(Subscriber):
    """For a skill that is not a task. Nothing is stored, and at most `room` calls run at once."""

    def __init__(self, trigger: Trigger, access: SubscriberAccess, room: int) -> None:
        super().__init__(trigger, access)
        self._name = f"agentserve-on-{os.urandom(6).hex()}"
        self._room = asyncio.Semaphore(room)
        self._calls = TaskSet()

    async def stop_accepting(self) -> None:
        """Leave the group, and start what the broker has given to this process already."""
        self._accepting = False
        if (link := self._live) is not None:
            try:
                async with asyncio.timeout(_STOP_SECONDS):
                    await leave(link, self._filter())
            except BrokerError:
                pass
            except TimeoutError:
                log.warning("Skill %s drops the messages that still wait for it.", self._trigger.skill)
        await self._connecting.stop()

    async def close(self) -> None:
        await super().close()
        await cancel_and_wait([*self._calls])

    async def _listen(self) -> None:
        with self._connection(self._name) as link:
            await link.connect()
            await self._subscribe(link, self._filter())
            while True:
                received = await link.receive()
                await self._room.acquire()
                self._calls.spawn(self._run(received)).add_done_callback(lambda _: self._room.release())
                link.acknowledge(received)
                await asyncio.sleep(0)  # one a turn of the loop, so that calls get theirs

    async def _run(self, received: MQTTMessage) -> None:
        if (message := self._unless_expired(received)) is not None:
            self._trigger.report(message.topic, await self._trigger.run(message))


class Subscribers(Service):
    """Starts and stops them together, so that a broker that is away delays start-up only once."""

    def __init__(self, members: list[Subscriber]) -> None:
        self._members = members

    async def start(self) -> None:
        for outcome in await asyncio.gather(*(one.start() for one in self._members), return_exceptions=True):
            if outcome is not None:
                raise outcome

    async def stop_accepting(self) -> None:
        await asyncio.gather(*(one.stop_accepting() for one in self._members))

    async def close(self) -> None:
        await asyncio.gather(*(one.close() for one in self._members))

    def trouble(self) -> str | None:
        return next(filter(None, (one.trouble() for one in self._members)), None)


async def leave(link: BrokerConnection, topic_filter: str, quiet: float = 0.02) -> None:
    """Unsubscribe, and return once whoever reads the connection has acknowledged all that the broker had for it.

    A broker sends more for each acknowledgement, ahead of its answer to a later request.
    """
    while True:
        before = link.received
        await link.unsubscribe_all([topic_filter])
        await asyncio.sleep(quiet)
        if before == link.received == link.acknowledged:
            return
