"""Listens for an `on=` skill that is a task, in a persistent session, so that no message is lost or run twice.

A broker goes on giving a session its turn after its process has gone. So the next process to start takes the
session over, and one that is running already empties it and ends it.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import os

from paho.mqtt.client import MQTTMessage

from agentserve.core.backoff import Backoff
from agentserve.core.calls import MessageDelivery
from agentserve.core.dispatch.triggers import Trigger
from agentserve.storage.contract import Store, StoreError
from agentserve.transports.brokered import BrokerError
from agentserve.transports.mqtt.connection import BrokerConnection
from agentserve.transports.mqtt.deliveries import delivery_of
from agentserve.transports.mqtt.pubsub.sessions import KeptSession, SessionList
from agentserve.transports.mqtt.pubsub.subscribers import Subscriber, SubscriberAccess, leave

log = logging.getLogger("agentserve")

_SWEEP_SECONDS = 3.0  # nothing tells of a crash
_QUIET_SECONDS = 0.5  # a session that has brought nothing for so long is empty
_RELEASE_SECONDS = 2.0
_RETRY = Backoff(0.05, 2.0)


class TaskSubscriber(Subscriber):
    """The broker keeps messages for `retention` seconds while no server runs."""

    def __init__(
        self, trigger: Trigger, access: SubscriberAccess, store: Store, lease: float, retention: int
    ) -> None:
        super().__init__(trigger, access)
        self.sessions = SessionList(store, trigger.mark, lease)
        self._store = store
        self._retention = retention
        self._own: KeptSession | None = None

    async def stop_accepting(self) -> None:
        """It stays in the group, since there may be no other member. What is not acknowledged comes again."""
        self._accepting = False
        await self.close()

    async def close(self) -> None:
        await super().close()
        own, self._own = self._own, None
        if own is not None:
            with contextlib.suppress(StoreError, TimeoutError):
                async with asyncio.timeout(_RELEASE_SECONDS):
                    await self.sessions.release(own)

    async def _listen(self) -> None:
        try:
            # A group for each store. In a common one, the sessions of a store that was deleted would keep a turn.
            store_id = await self._store.setdefault("topic-groups", os.urandom(8).hex().encode())
            own = self._hold(await self.sessions.claim(self._filter(store_id), self._own))
            with self._connection(own.client_id, self._retention) as link:
                await link.connect()
                if not link.resumed:
                    own = self._hold(await self.sessions.renumber(own))
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._read(link, own))
                    await self._subscribe(link, own.filter)
                    await self._adopt_orphans(own)
        except StoreError:
            raise BrokerError("the store, which lists its sessions, cannot be used") from None

    def _hold(self, session: KeptSession | None) -> KeptSession:
        if session is None:
            raise BrokerError("another server of this store holds the session")
        self._own = session
        return session

    async def _adopt_orphans(self, own: KeptSession) -> None:
        while True:
            self.sessions.changed.clear()
            try:
                for orphan in await self.sessions.orphans(own):
                    if (taken := await self.sessions.take(orphan)) is not None:
                        await self._empty(taken)
            except* (BrokerError, StoreError) as errors:  # it stays listed, for the next sweep
                log.debug("A session of %s was not emptied: %s", self._trigger.skill, errors.exceptions[0])
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SWEEP_SECONDS):
                    await self.sessions.changed.wait()

    async def _empty(self, session: KeptSession) -> None:
        with self._connection(session.client_id, self._retention) as link:
            await link.connect()
            async with asyncio.TaskGroup() as group:
                reading = group.create_task(self._read(link, session))
                await leave(link, session.filter, _QUIET_SECONDS)
                reading.cancel()
        with self._connection(session.client_id) as link:
            await link.connect()  # a clean start ends the session
        await self.sessions.forget(session)

    async def _read(self, link: BrokerConnection, session: KeptSession) -> None:
        """One at a time, so that tasks are stored in the order of their messages."""
        while True:
            received = await link.receive()
            await self._store_task(link, session, received)
            link.acknowledge(received)
            await asyncio.sleep(0)

    async def _store_task(self, link: BrokerConnection, session: KeptSession, received: MQTTMessage) -> None:
        """Returns once there is a task, or never will be. While the queue is full, the rest wait at the broker."""
        delivery: MessageDelivery | None = None
        for failures in itertools.count(1):
            if link.lost is not None and received.qos:
                return  # it comes again
            if (message := self._unless_expired(received)) is None:
                return
            with contextlib.suppress(StoreError):
                if received.qos and delivery is None:
                    name = f"{session.client_id}:{session.epoch}"
                    delivery = await delivery_of(received, self._store, name, self._retention)
                outcome = await asyncio.create_task(self._trigger.run(message, delivery))
                problem = outcome.problem
                if problem is None or not received.qos or problem.status not in (503, 504):
                    return self._trigger.report(message.topic, outcome)
                if failures == 1:
                    log.info("Messages for %s wait at the broker: %s", self._trigger.skill, problem.detail)
            await asyncio.sleep(_RETRY.delay(failures))
