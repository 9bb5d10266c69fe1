"""MQTT 5: many calls on one connection to the broker, each known by its Correlation Data."""

from __future__ import annotations

import asyncio
import math
import os
from time import monotonic
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import MQTTMessage

from agentserve.client.connectors.dialling import Dialling
from agentserve.client.connectors.lines import encode_frame, read_frame
from agentserve.client.connectors.multiplexer import Multiplexer, OpenCall
from agentserve.client.connectors.sessions import FrameChannel, SessionPool
from agentserve.client.errors import NoTransport
from agentserve.client.messages import Connector, Unreachable, Update
from agentserve.client.resolution import Endpoint
from agentserve.core.calls import FINAL_EVENTS
from agentserve.core.frames.encoding import FRAME_OVERHEAD, Frame
from agentserve.core.problems import Problem, quoted
from agentserve.transports.brokered import BrokerError
from agentserve.transports.mqtt import messages, topics
from agentserve.transports.mqtt.brokers import Broker
from agentserve.transports.mqtt.connection import BrokerConnection

_SILENCE_MARGIN = 5.0


def connector(endpoint: Endpoint, dialling: Dialling) -> Connector:
    topic = unquote(urlsplit(endpoint.url).path).removeprefix("/")
    try:
        broker = Broker.parse(endpoint.url)
        known = [listed for listed in map(Broker.parse, dialling.brokers) if listed.url == broker.url]
    except ValueError as error:
        raise NoTransport(f"A broker's URL cannot be used: {error}.") from None
    agent = topics.agent_of(topic)
    if agent is None or not topic.isprintable() or "+" in topic or "#" in topic:
        # Or a descriptor could have us publish anywhere, under our own name at the broker.
        raise NoTransport(f"{quoted(topic)} is not a topic of the form agents/NAME/invoke.")
    if known and broker.username is None:
        broker = known[0]
    place = f"{broker.url}/{topic}"

    async def dial() -> _MqttLink:
        opened = await dialling.guard.open_socket(broker.host, broker.port, plain=not broker.tls)
        connection = BrokerConnection(
            broker,
            dialling.ssl_context if broker.tls else None,
            f"caller-{os.urandom(8).hex()}",
            dialling.max_frame + FRAME_OVERHEAD,
            needs_subscriber=True,
        )
        link = _MqttLink(connection, agent, _reply_topic(broker), place, dialling.max_frame)
        try:
            await connection.connect(opened)
            if await connection.subscribe_all([link.reply_topic]):
                raise ConnectionRefusedError(f"the broker does not let us subscribe to {link.reply_topic}")
        except BaseException as error:
            connection.close()
            opened.close()
            if isinstance(error, BrokerError):
                reason = str(error).replace("--mqtt-ca", "ca= (--ca)").replace("--mqtt", "brokers=")
                raise ConnectionError(reason) from None
            raise
        return link

    return SessionPool(place, dial, dialling.connect_timeout)


def _reply_topic(broker: Broker) -> str:
    return "/".join(filter(None, ["replies", broker.username, os.urandom(16).hex()]))


class _MqttCall(OpenCall):
    follow_ups: str  # the topic
    events = 0


class _MqttLink(FrameChannel[messages.MqttMessage]):
    brokered = True

    def __init__(
        self, connection: BrokerConnection, agent: str, reply_topic: str, place: str, limit: int
    ) -> None:
        self.reply_topic = reply_topic
        self._connection = connection
        self._agent = agent
        self._place = place
        self._limit = limit
        self._open: dict[str, _MqttCall] = {}
        self._calls: Multiplexer | None = None
        self._sweeper: asyncio.TimerHandle | None = None

    def encode(self, frame: Frame) -> tuple[messages.MqttMessage, int]:
        call_id, starts = frame["id"], "meta" in frame
        properties = messages.response_topic(self.reply_topic) + messages.correlation_data(call_id.encode())
        if starts:
            call, topic = _MqttCall(frame, _SILENCE_MARGIN), topics.invoke(self._agent)
            call.follow_ups = topics.follow_ups(self._agent)
            if "timeout" in frame["meta"]:
                properties += messages.message_expiry(min(math.ceil(call.timeout), 2**32 - 1))
        else:
            call = self._open[call_id]
            frame, topic = call.follow_up(frame), call.follow_ups
        payload = encode_frame(frame)
        message = messages.MqttMessage(
            topic, payload, 1, lambda _, refusal: self._refused(call_id, refusal, starts), properties
        )
        if message.size > self._connection.largest_packet:  # the broker would hang up on every call
            limit = self._connection.largest_packet
            raise Problem.of("too-large", f"The message is larger than the broker's limit of {limit} bytes.")
        self._open[call_id] = call
        return message, len(payload)

    async def write(self, items: list[messages.MqttMessage]) -> None:
        for message in items:
            await self._connection.wait_for_room(message.qos)
            self._connection.send(message)

    async def read(self, calls: Multiplexer) -> None:
        self._calls = calls
        self._sweep()
        while True:
            message = await self._connection.receive()
            await self._deliver(message, calls)
            self._connection.acknowledge(message)

    async def close(self) -> None:
        if self._sweeper is not None:
            self._sweeper.cancel()
        try:
            # Hanging up on unread acknowledgements resets the connection, and a last cancel could be lost.
            for _ in range(50):
                if self._connection.lost is not None or not self._connection.unacknowledged:
                    break
                await asyncio.sleep(0.01)
        finally:
            self._connection.close()

    async def _deliver(self, message: MQTTMessage, calls: Multiplexer) -> None:
        properties = vars(message.properties) if message.properties is not None else {}
        call_id = properties.get("CorrelationData", b"").decode(errors="replace")
        call = self._open.get(call_id)
        if call is None:
            return
        number = dict(properties.get("UserProperty", ())).get(topics.EVENT_NUMBER, "")
        try:
            update = Update.from_frame(read_frame(bytes(message.payload), self._limit))
            if number.isascii() and number.isdigit() and len(number) < 20:
                if int(number) <= call.events:
                    return  # a repeat
                if int(number) > call.events + 1 and update.kind != "error":
                    raise Unreachable.losing(self._place, "the broker dropped an event")
                call.events += 1
        except Problem as problem:
            self._lose(call_id, problem)
            return
        call.heard = monotonic()
        if (topic := properties.get("ResponseTopic", "")).startswith(topics.follow_ups(self._agent)):
            call.follow_ups = topic
        if update.kind in FINAL_EVENTS:
            del self._open[call_id]
        await calls.receive(call_id, update)

    def _refused(self, call_id: str, refusal: messages.Refusal, unsent: bool) -> None:
        if refusal.too_large:
            self._lose(call_id, Problem.of("too-large", "The message is larger than the broker allows."))
        else:
            failure = Unreachable.dialling if unsent else Unreachable.losing
            self._lose(call_id, failure(self._place, refusal.reason))

    def _sweep(self) -> None:
        self._sweeper = asyncio.get_running_loop().call_later(1, self._sweep)
        for call_id, call in list(self._open.items()):
            if problem := call.silence(self._place):
                self._lose(call_id, problem)

    def _lose(self, call_id: str, problem: Problem) -> None:
        if self._calls is not None and (call := self._calls.live.get(call_id)) is not None:
            call.abort(problem)
        self._open.pop(call_id, None)
