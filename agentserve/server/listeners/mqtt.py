"""MQTT 5, through a broker."""

from __future__ import annotations

import ssl
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from typing import NamedTuple

from agentserve.client.net.trust import read_authorities
from agentserve.core.problems import SetupError
from agentserve.security.hosts import is_loopback
from agentserve.server.features.access import refuse_anonymous
from agentserve.server.runtime import Runtime
from agentserve.server.settings.model import Settings
from agentserve.transports.mqtt.brokers import Broker
from agentserve.transports.mqtt.local import HOW_TO_INSTALL, LocalBroker, find_mosquitto


class ResolvedBroker(NamedTuple):
    url: str | None  # with its credentials; None when MQTT is off
    note: str | None = None  # for the banner
    local: LocalBroker | None = None


def resolve_broker(settings: Settings, stack: ExitStack | AsyncExitStack) -> ResolvedBroker:
    """Apply `--mqtt`. A local broker is started, and runs until `stack` unwinds."""
    choice = settings.mqtt
    if settings.mqtt_ca is not None and not (choice or "").lower().startswith("mqtts:"):
        raise SetupError("--mqtt-ca is for a broker with TLS. Give --mqtt an mqtts:// URL, or remove it.")
    if choice == "off":
        return ResolvedBroker(None, "MQTT is off. Turn it on with --mqtt local or --mqtt URL.")
    if choice not in (None, "local"):
        return ResolvedBroker(choice)
    if choice is None and not is_loopback(settings.host):
        return ResolvedBroker(None, "MQTT is off. Name a broker with --mqtt URL to turn it on.")
    if choice is None and find_mosquitto() is None:
        return ResolvedBroker(None, f"MQTT is off. {HOW_TO_INSTALL}, or name a broker with --mqtt URL.")
    try:
        local = stack.enter_context(LocalBroker(settings.mqtt_port))
    except SetupError as error:
        if choice == "local" or settings.mqtt_port:
            raise
        return ResolvedBroker(None, f"MQTT is off. {error}")
    return ResolvedBroker(local.url, local=local)


def install(runtime: Runtime) -> None:
    url, note, local = resolve_broker(runtime.settings, runtime.stack)
    if note is not None:
        runtime.notes.append(note)
    if url is None:
        return
    from agentserve.transports.mqtt.listener import MqttListener

    broker = Broker.parse(url)
    if not is_loopback(broker.host):
        refuse_anonymous(runtime, f"--mqtt {broker.url}")
    tls = _trusting(runtime.settings.mqtt_ca) if broker.tls else None
    runtime.services["mqtt"] = MqttListener(
        runtime.dispatcher, runtime.publisher, broker, tls, local.revive if local else None
    )


def _trusting(ca: Path | None) -> ssl.SSLContext:
    if ca is None:
        return ssl.create_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(cadata=read_authorities(ca, "--mqtt-ca"))
    except ssl.SSLError:
        raise SetupError(f"--mqtt-ca {ca} holds a damaged certificate.") from None
    return context
