"""Messages that wait for the broker. They outlast a connection, so a reconnect loses no reply."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from time import monotonic

from agentserve.transports.brokered import BrokerError
from agentserve.transports.mqtt.connection import BrokerConnection
from agentserve.transports.mqtt.messages import MqttMessage, Refusal

_MOST_MESSAGES = 1024
_MOST_BYTES = 4 * 1024 * 1024
# A broker may answer a message that it dislikes by hanging up. Sent for ever, it would keep us offline.
_MOST_ATTEMPTS = 3
# Mosquitto's message_size_limit shows in no other way. It is a guess, so it is forgotten again.
_GUESS_SECONDS = 600


class MqttOutbox:
    def __init__(self) -> None:
        self._link: BrokerConnection | None = None
        self._queue: deque[MqttMessage] = deque()
        self._bytes = 0
        self._largest_taken = 0
        self._fatal_size = 0
        self._fatal_until = 0.0
        self._turn = asyncio.Lock()  # writers wait in order, and only the first of them is woken
        self._room = asyncio.Event()

    @property
    def idle(self) -> bool:
        return not self._queue and (self._link is None or self._link.idle)

    @property
    def full(self) -> bool:
        return len(self._queue) >= _MOST_MESSAGES or self._bytes >= _MOST_BYTES

    def attach(self, link: BrokerConnection) -> None:
        self._link = link
        self.flush()

    def detach(self) -> None:
        """What the broker did not acknowledge goes first on the next connection."""
        link, self._link = self._link, None
        if link is None:
            return
        self._largest_taken = max(self._largest_taken, link.largest_taken)
        for message in reversed(link.unacknowledged.values()):
            self._queue.appendleft(message)
            self._bytes += message.size

    async def wait_for_room(self) -> None:
        """Waits while the broker is behind or away."""
        if self.full or self._turn.locked():
            async with self._turn:
                while self.full:
                    self._room.clear()
                    await self._room.wait()

    async def put_refusal(self, message: MqttMessage) -> None:
        """Never waits for an acknowledgement, which may lie unread behind the requests being refused."""
        if not self.full:
            self.push(message)
        elif (link := self._link) is not None:
            with contextlib.suppress(BrokerError):
                await link.wait_for_room(0)
                message.qos = 0
                self._publish(link, message)

    def push(self, message: MqttMessage) -> None:
        """Call `wait_for_room` first, unless the number of such messages is bounded in another way."""
        self._queue.append(message)
        self._bytes += message.size
        self.flush()

    def flush(self) -> None:
        link = self._link
        while self._queue and link is not None and link.has_room(self._queue[0].qos):
            if link.unacknowledged and next(iter(link.unacknowledged.values())).attempts > 1:
                break  # a message that is sent again goes alone, so that no other is blamed for a hang-up
            message = self._queue.popleft()
            self._bytes -= message.size
            self._room.set()
            self._publish(link, message)

    def _publish(self, link: BrokerConnection, message: MqttMessage) -> None:
        if message.attempts >= _MOST_ATTEMPTS and message.size > self._largest_taken:
            self._fatal_size, self._fatal_until = message.size, monotonic() + _GUESS_SECONDS
        if message.size >= self._fatal_size > 0 and monotonic() < self._fatal_until:
            reason = f"it hangs up on a packet of {self._fatal_size} bytes"
            message.refused(message, Refusal(reason, too_large=True))
        elif message.size > link.largest_packet:
            reason = f"its largest packet is {link.largest_packet} bytes"
            message.refused(message, Refusal(reason, too_large=True))
        elif message.attempts >= _MOST_ATTEMPTS:
            message.refused(message, Refusal("the connection broke each time that it was sent"))
        else:
            link.send(message)
