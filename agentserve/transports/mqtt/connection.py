"""One connection to the broker, driven by the event loop.

It uses paho directly. aiomqtt hides what the bounds here rest on: the broker's limits, the reason
codes of acknowledgements, and control over when a message is acknowledged.
"""

from __future__ import annotations

import asyncio
import logging
import socket
import ssl
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from paho.mqtt.client import Client, DisconnectFlags, MQTTMessage, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import MalformedPacket, Properties  # type: ignore[attr-defined]
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from agentserve.transports.mqtt.brokers import Broker
from agentserve.transports.mqtt.messages import MqttMessage, Refusal

log = logging.getLogger("agentserve")

LARGEST_PACKET = 268_435_455
_KEEPALIVE = 20
_PATIENCE = 10.0
_MOST_UNACKNOWLEDGED = 256  # in each direction
# Reading pauses beyond these. They are for QoS 0, which no acknowledgement holds back.
_INBOX_MESSAGES = 4 * _MOST_UNACKNOWLEDGED
_INBOX_BYTES = 32 * 1024 * 1024
_PACKETS_PER_TURN = 32
_BAD_CREDENTIALS = (0x86, 0x87)
# What a broker lacks, by the reason code with which it refuses a connection.
_LACKS = {0x84: "MQTT 5", 0x9A: "retained messages", 0x9B: "QoS 1"}
_NO_SUBSCRIBERS = 0x10
_TOO_LARGE = 0x95


class LinkError(Exception):
    """`lasting` marks a fault in the settings, which trying again will not mend."""

    def __init__(self, reason: str, lasting: bool = False) -> None:
        super().__init__(reason)
        self.lasting = lasting


class _PahoClient(Client):
    def _handle_publish(self) -> MQTTErrorCode:
        """paho fails on some text that brokers pass on, such as U+FEFF. That must not cost the connection."""
        try:
            return super()._handle_publish()
        except MalformedPacket as error:
            log.warning("Ignored an MQTT message whose properties cannot be read (%s).", error)
            packet = self._in_packet["packet"]
            after_topic = 2 + int.from_bytes(packet[:2])
            qos = self._in_packet["command"] >> 1 & 3
            return self.ack(int.from_bytes(packet[after_topic : after_topic + 2]), qos)


class BrokerConnection:
    """Good for one connection. `on_room` is called whenever it may be able to take more."""

    needs_subscriber = False  # whether a message that nobody listens for counts as refused

    def __init__(
        self,
        broker: Broker,
        tls: ssl.SSLContext | None,
        name: str,
        will: str | None,
        on_room: Callable[[], None],
    ) -> None:
        self.largest_packet = LARGEST_PACKET
        self.largest_taken = 0
        self.unacknowledged: dict[int, MqttMessage] = {}
        self.lost: LinkError | None = None
        self._broker = broker
        self._on_room = on_room
        self._loop = asyncio.get_running_loop()
        self._window = _MOST_UNACKNOWLEDGED
        self._best_qos = self._shares = self._wildcards = 1
        self._inbox: deque[MQTTMessage] = deque()
        self._inbox_bytes = 0
        self._refusals: list[tuple[MqttMessage, Refusal]] = []
        self._answers: dict[int, Any] = {}  # by packet id; 0 is the CONNACK
        self._changed = asyncio.Event()
        self._descriptor: int | None = None
        self._reading = self._writing = False
        self._timer: asyncio.TimerHandle | None = None
        client = self._client = _PahoClient(
            CallbackAPIVersion.VERSION2, name, protocol=MQTTv5, reconnect_on_failure=False, manual_ack=True
        )
        client.max_inflight_messages = 0  # the window is kept here, at the size that the broker gives
        if will is not None:
            client.will_set(will, b"", qos=1, retain=True)
        if broker.username is not None:
            client.username_pw_set(broker.username, broker.password)
        if tls is not None:
            client.tls_set_context(tls)

    async def connect(self, largest_incoming: int, opened: socket.socket | None = None) -> None:
        """`opened` is a connection to the broker that has been dialled already."""
        properties: Any = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        properties.ReceiveMaximum = _MOST_UNACKNOWLEDGED
        properties.MaximumPacketSize = min(largest_incoming, LARGEST_PACKET)
        client, broker = self._client, self._broker
        if opened is not None:
            opened.setblocking(True)  # for paho's TLS handshake, on a thread
            client._create_socket_connection = lambda: opened  # type: ignore[method-assign]
        try:
            await asyncio.to_thread(
                client.connect, broker.host, broker.port, _KEEPALIVE, clean_start=True, properties=properties
            )
        except ssl.SSLCertVerificationError as error:
            reason = f"its certificate is not trusted ({error.verify_message}); name its CA with --mqtt-ca"
            raise LinkError(reason, lasting=True) from None
        except OSError as error:
            raise LinkError(error.strerror or str(error)) from None
        self._attach()
        code, granted = await self._answer(0)
        if code.value in _BAD_CREDENTIALS:
            raise LinkError(f"it said {str(code)!r}; check the user and password in --mqtt", lasting=True)
        if code.value in _LACKS:
            raise LinkError(f"it does not support {_LACKS[code.value]}", lasting=True)
        if code.is_failure:
            raise LinkError(f"it said {str(code)!r}")
        self._shares = getattr(granted, "SharedSubscriptionAvailable", 1)
        self._wildcards = getattr(granted, "WildcardSubscriptionAvailable", 1)
        self.largest_packet = getattr(granted, "MaximumPacketSize", LARGEST_PACKET)
        self._window = min(self._window, getattr(granted, "ReceiveMaximum", self._window))
        self._best_qos = min(1, getattr(granted, "MaximumQoS", 1))

    async def subscribe(self, filters: Sequence[str], retained: bool = False) -> list[str]:
        """Returns the filters that the broker refused."""
        options = SubscribeOptions(qos=1, retainHandling=0 if retained else 2)
        refused = []
        for name in filters:  # one by one, since brokers limit how many a packet may hold
            # A broker hangs up on a kind of filter that it has said it lacks (MQTT 5, section 3.2.2.3).
            if name.startswith("$share/") and not self._shares:
                raise LinkError("it does not support shared subscriptions", lasting=True)
            if ("+" in name or "#" in name) and not self._wildcards:
                refused.append(name)
                continue
            _, packet_id = self._client.subscribe(name, options=options)
            if (await self._answer(packet_id))[0].is_failure:
                refused.append(name)
        return refused

    async def unsubscribe(self, filters: Sequence[str]) -> None:
        for packet_id in [self._client.unsubscribe(name)[1] for name in filters]:
            await self._answer(packet_id)

    async def receive(self) -> MQTTMessage:
        """The next message, which the broker holds against our quota until `acknowledge`."""
        while not self._inbox:
            await self._wait()
        message = self._inbox.popleft()
        self._inbox_bytes -= len(message.payload)
        if not self._reading:
            self._watch()
            self._loop.call_soon(self._read)  # TLS may hold bytes that the socket no longer shows
        return message

    def acknowledge(self, message: MQTTMessage) -> None:
        if message.qos and self.lost is None:
            self._client.ack(message.mid, message.qos)
            self._watch()

    @property
    def idle(self) -> bool:
        return not (self.unacknowledged or self._inbox or self._writing)

    def has_room(self, qos: int) -> bool:
        return (
            self.lost is None and not self._writing and (not qos or len(self.unacknowledged) < self._window)
        )

    async def wait_writable(self) -> None:
        while not self.has_room(0):
            await self._wait()

    def publish(self, message: MqttMessage) -> None:
        """Only when it `has_room`."""
        qos = min(message.qos, self._best_qos)
        message.attempts += 1
        sent = self._client.publish(message.topic, message.payload, qos, message.retain, message.properties)
        if qos:
            self.unacknowledged[sent.mid] = message
        self._watch()

    def close(self) -> None:
        """Hang up, so that the broker publishes the Will."""
        attached = self._descriptor is not None
        self._lose("the connection was closed")
        if attached and (connection := self._client.socket()) is not None:
            self._client.disconnect(ReasonCode(PacketTypes.DISCONNECT, "Disconnect with will message"))
            connection.close()

    def _attach(self) -> None:
        client = self._client
        connection = client.socket()
        if not isinstance(connection, socket.socket):
            raise LinkError("it closed the connection")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._descriptor = connection.fileno()
        client.on_connect = lambda _, __, flags, code, granted: self._answers.update({0: (code, granted)})
        client.on_subscribe = client.on_unsubscribe = self._on_answer
        client.on_message = self._on_message
        client.on_publish = self._on_publish
        client.on_socket_close = lambda *_: self._lose("it closed the connection")
        client.on_disconnect = self._on_disconnect
        self._tick()

    def _on_disconnect(self, _: Client, __: Any, flags: DisconnectFlags, code: ReasonCode, ___: Any) -> None:
        """paho has closed the socket by now, so this only improves on the reason that was given then."""
        if flags.is_disconnect_packet_from_server and code.is_failure:
            self.lost = LinkError(f"it hung up, saying {str(code)!r}")

    def _on_answer(self, _: Client, __: Any, packet_id: int, codes: list[ReasonCode], ___: Any) -> None:
        self._answers[packet_id] = codes

    def _on_message(self, _: Client, __: Any, message: MQTTMessage) -> None:
        message.timestamp = monotonic()
        self._inbox.append(message)
        self._inbox_bytes += len(message.payload)

    def _on_publish(self, _: Client, __: Any, packet_id: int, code: ReasonCode, ___: Any) -> None:
        message = self.unacknowledged.pop(packet_id, None)
        if message is not None and self.needs_subscriber and code.value == _NO_SUBSCRIBERS:
            self._refusals.append((message, Refusal("no agent listens there")))
        elif message is not None and code.is_failure:
            self._refusals.append((message, Refusal(f"it said {str(code)!r}", code.value == _TOO_LARGE)))
        elif message is not None:
            self.largest_taken = max(self.largest_taken, message.size)

    async def _answer(self, packet_id: int | None) -> Any:
        self._watch()
        try:
            async with asyncio.timeout(_PATIENCE):
                while packet_id is None or packet_id not in self._answers:
                    await self._wait()
        except TimeoutError:
            raise LinkError(f"it gave no answer in {_PATIENCE:g} s") from None
        return self._answers.pop(packet_id)

    async def _wait(self) -> None:
        if self.lost is not None:
            raise self.lost
        self._changed.clear()
        await self._changed.wait()

    def _read(self) -> None:
        if self._reading:
            self._drive(self._read_packets)

    def _read_packets(self) -> None:
        for _ in range(_PACKETS_PER_TURN):
            before = len(self._inbox)
            self._client.loop_read()
            if len(self._inbox) == before or self._inbox_is_full():
                break
        connection = self._client.socket()
        if isinstance(connection, ssl.SSLSocket) and connection.pending():
            self._loop.call_soon(self._read)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(1, self._tick)
        self._drive(self._client.loop_misc)

    def _drive(self, step: Callable[[], object]) -> None:
        try:
            step()
        except Exception as error:  # paho raises many kinds for a packet that it cannot read
            self._lose(f"it sent something that is not MQTT 5 ({type(error).__name__})")
        self._watch()
        while self._refusals:  # told here, outside paho's callbacks, where it is safe to publish
            message, refusal = self._refusals.pop(0)
            message.refused(message, refusal)
        self._on_room()
        self._changed.set()

    def _inbox_is_full(self) -> bool:
        return len(self._inbox) >= _INBOX_MESSAGES or self._inbox_bytes >= _INBOX_BYTES

    def _watch(self) -> None:
        if self._descriptor is None:
            return
        reading = self.lost is None and not self._inbox_is_full()
        writing = self.lost is None and self._client.want_write()
        if reading and not self._reading:
            self._loop.add_reader(self._descriptor, self._read)
        elif self._reading and not reading:
            self._loop.remove_reader(self._descriptor)
        if writing and not self._writing:
            self._loop.add_writer(self._descriptor, self._drive, self._client.loop_write)
        elif self._writing and not writing:
            self._loop.remove_writer(self._descriptor)
        self._reading, self._writing = reading, writing

    def _lose(self, reason: str) -> None:
        self.lost = self.lost or LinkError(reason)
        if self._timer is not None:
            self._timer.cancel()
        self._watch()
        self._changed.set()
