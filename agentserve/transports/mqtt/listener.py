"""Keeps a connection to the broker for as long as the server runs."""

from __future__ import annotations

import asyncio
import contextlib
import os
import ssl
from collections.abc import Callable
from time import monotonic

from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.frames.encoding import FRAME_OVERHEAD
from agentserve.descriptors.publisher import Publisher
from agentserve.transports.brokered import BrokeredListener, BrokerError
from agentserve.transports.mqtt import topics
from agentserve.transports.mqtt.brokers import Broker
from agentserve.transports.mqtt.calls import Calls
from agentserve.transports.mqtt.connection import BrokerConnection
from agentserve.transports.mqtt.outbox import MqttOutbox
from agentserve.transports.mqtt.requests import MqttRequest
from agentserve.transports.mqtt.retained import Retained

_START_SECONDS = 5.0
_STEADY_SECONDS = 30.0  # a connection that ends sooner counts as another failure in a row
_STOP_SECONDS = 2.0
_REFRESH_SECONDS = 1.0
# The broker drops without a word what is larger than we accept. Up to here, the caller gets `too-large`.
_LEAST_ACCEPTED = 32 * 1024 * 1024


class MqttListener(BrokeredListener):
    """`revive` runs on a thread before each attempt to connect again."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        publisher: Publisher,
        broker: Broker,
        tls: ssl.SSLContext | None = None,
        revive: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(f"MQTT broker at {broker.url}", _START_SECONDS)
        self._broker = broker
        self._tls = tls
        self._revive = revive
        self._site = publisher.site
        self._largest = max(2 * dispatcher.limits.max_message, _LEAST_ACCEPTED) + FRAME_OVERHEAD
        self._instance = instance = os.urandom(6).hex()
        self._outbox = MqttOutbox()
        self._calls = Calls(dispatcher, self._outbox, instance)
        self._retained = Retained(publisher, self._outbox, instance)
        keys = [agent.key for agent in dispatcher.catalog]
        self._invoke_topics = {topics.invoke(key): key for key in keys}
        self._follow_up_topics = {topics.follow_ups(key, to): key for key in keys for to in (instance, None)}
        self._shared = [topics.shared(topic) for topic in self._invoke_topics]
        self._live: BrokerConnection | None = None
        self._accepting = True

    async def stop_accepting(self) -> None:
        """Other replicas get the new calls. Follow-ups still arrive."""
        self._accepting = False
        if self._live is not None:
            with contextlib.suppress(BrokerError, TimeoutError):
                async with asyncio.timeout(_STOP_SECONDS):
                    await self._live.unsubscribe_all(self._shared)
            self._retained.withdraw()

    async def close(self) -> None:
        self._accepting = False
        deadline = monotonic() + _STOP_SECONDS
        while self._live and (self._calls.busy or not self._outbox.idle) and monotonic() < deadline:
            await asyncio.sleep(0.005)
        await self._connecting.stop()
        await self._calls.close()

    def trouble(self) -> str | None:
        return None if self._live else "not connected to the MQTT broker"

    async def _serve(self) -> None:
        if self._revive is not None and self._tried.is_set():
            await asyncio.to_thread(self._revive)
        # One name for every attempt: the broker then ends a half-dead connection, and publishes its
        # Will, before the new one says that we are present.
        name, will = f"agentserve-{self._instance}", topics.presence(self._instance)
        link = BrokerConnection(
            self._broker, self._tls, name, self._largest, will=will, on_room=self._outbox.flush
        )
        began = monotonic()
        try:
            await link.connect()
            self._outbox.attach(link)
            async with asyncio.TaskGroup() as group:
                group.create_task(self._read(link))
                await self._subscribe(link)
                self._live = link
                self._site.announce(mqtt=self._broker.url)
                self._recover()
                await self._keep_current()
        finally:
            self._live = None
            self._site.announce(mqtt=None)
            link.close()
            self._outbox.detach()
            if monotonic() - began > _STEADY_SECONDS:
                self._failures = 0

    async def _subscribe(self, link: BrokerConnection) -> None:
        await link.subscribe_all(self._retained.filters, retained=True)  # calls work without these
        wanted = [*self._follow_up_topics, *(self._shared if self._accepting else ())]
        if refused := await link.subscribe_all(wanted):
            raise BrokerError(
                f"it refused the subscription to {refused[0]}; check its access rules", lasting=True
            )
        if not self._accepting:  # a drain may have begun meanwhile
            await link.unsubscribe_all(self._shared)

    async def _keep_current(self) -> None:
        self._retained.forget()
        while True:
            if self._accepting and not self._outbox.full:
                self._retained.refresh()
            self._tried.set()
            self._calls.records.prune()
            await asyncio.sleep(_REFRESH_SECONDS)

    async def _read(self, link: BrokerConnection) -> None:
        while True:
            message = await link.receive()
            topic = message.topic
            agent = self._invoke_topics.get(topic) or self._follow_up_topics.get(topic)
            if agent is None:
                self._retained.notice(message)
            elif not message.retain:  # set on a stored copy, which has had its turn
                await self._calls.receive(MqttRequest(message, agent), may_start=topic in self._invoke_topics)
            link.acknowledge(message)
