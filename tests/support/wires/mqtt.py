import asyncio
import contextlib
import itertools
import json
import socket
import uuid
from urllib.parse import urlsplit

import aiomqtt
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from tests.support.wires.base import BaseWire

FOLLOW_UPS = ("input", "end", "answer", "cancel", "credit")


def mqtt_client(url, **options):
    parts = urlsplit(url)
    client = aiomqtt.Client(
        parts.hostname,
        parts.port,
        protocol=aiomqtt.ProtocolVersion.V5,
        socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
        timeout=30,
        **options,
    )
    client.pending_calls_threshold = 2**16
    return client


def publish_properties(**values):
    properties = Properties(PacketTypes.PUBLISH)
    for name, value in values.items():
        if value is not None:
            setattr(properties, name, value)
    return properties


class Wire(BaseWire):
    """A frame for an agent that has no topic goes to the default agent's, or else the first one's."""

    transport = "mqtt"
    notices_disconnect = False

    @classmethod
    def settings(cls, request):
        return {"mqtt": request.getfixturevalue("mosquitto").url}

    async def connect(self, **options):
        self.reply_to = f"replies/{uuid.uuid4().hex}"
        self._sent = itertools.count()
        self._follow_up_topics = {}
        self._stack = contextlib.AsyncExitStack()
        self.client = await self._stack.enter_async_context(
            mqtt_client(self.server.addresses.mqtt, **options)
        )
        await self.client.subscribe(self.reply_to, qos=1)
        self._agents = await self._served_agents()
        self._reading = asyncio.create_task(self._read())

    async def disconnect(self):
        self._reading.cancel()
        await asyncio.wait([self._reading])
        with contextlib.suppress(aiomqtt.MqttError):
            await self._stack.aclose()

    async def send_text(self, text, frame=None):
        frame = frame or {}
        correlation = json.dumps(frame.get("id")).encode()
        agent = frame.get("agent") if frame.get("agent") in self._agents else self._agents[0]
        if frame.get("op") in FOLLOW_UPS:
            topic = self._follow_up_topics.get(correlation, f"agents/{agent}/calls")
        else:
            topic = f"agents/{agent}/invoke"
            self._follow_up_topics.setdefault(correlation, f"agents/{agent}/calls")
        properties = publish_properties(
            ResponseTopic=self.reply_to,
            CorrelationData=correlation if "id" in frame else None,
            # A frame that a test sends twice is two requests, not a copy of one.
            UserProperty=("sent", str(next(self._sent))),
        )
        await self.client.publish(topic, text, qos=1, properties=properties)

    async def _served_agents(self):
        if hasattr(self.server, "runtime"):
            catalog = self.server.runtime.catalog
            return [agent.key for agent in (catalog.default_agent, *catalog) if agent]
        async with mqtt_client(self.server.addresses.mqtt) as client:
            await client.subscribe("agents/-/presence/+")
            return json.loads((await asyncio.wait_for(anext(client.messages), 30)).payload)["agents"]

    async def _read(self):
        with contextlib.suppress(aiomqtt.MqttError):
            async for message in self.client.messages:
                frame = json.loads(message.payload)
                correlation = getattr(message.properties, "CorrelationData", None)
                self._follow_up_topics[correlation] = message.properties.ResponseTopic
                if frame["event"] in ("result", "accepted", "error"):
                    del self._follow_up_topics[correlation]
                self.deliver(frame)
