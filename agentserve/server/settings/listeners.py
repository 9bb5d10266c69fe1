"""The settings of each way in."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from agentserve.core.devices import checked_name, labels_of
from agentserve.security.auth.matrix_senders import user_id
from agentserve.server.settings.types import Count, Port, Seconds, SettingsGroup, Several
from agentserve.transports.matrix.addresses import access_token, homeserver_url, room_name
from agentserve.transports.mqtt.brokers import Broker
from agentserve.transports.mqtt.topics import reply_prefix


class HttpSettings(SettingsGroup):
    port: Port = Field(8443, description="Port for HTTP and WebSocket; 0 takes a free one.")
    no_http: bool = Field(False, description="Serve no HTTP or WebSocket.")
    trusted_proxies: Several = Field(
        (), description="Addresses or networks whose X-Forwarded-* headers count."
    )
    allow_origins: Several = Field((), description="Origins of web pages that may call, or *.")
    allow_hosts: Several = Field(
        (), description="Host names to answer to, beside loopback and the public URL's."
    )
    # Longer than the usual minute of a load balancer, which would otherwise reuse a connection as we close it.
    keep_alive: Seconds = Field(
        75, description="Seconds that an idle HTTP connection is kept. Make it longer than the proxy's."
    )


class GrpcSettings(SettingsGroup):
    grpc_port: Port = Field(
        50051,
        description="Port for gRPC; 0 takes a free one, and so does a busy default on loopback.",
    )
    no_grpc: bool = Field(False, description="Serve no gRPC.")


class UnixSettings(SettingsGroup):
    unix: Path | None = Field(
        None, description="Path of the Unix socket. Default: in the user's runtime folder."
    )
    no_unix: bool = Field(False, description="Serve no Unix socket.")
    unix_mode: str = Field(
        "600", description="Mode of the Unix socket, in octal. Connecting needs write access."
    )
    unix_group: str | None = Field(None, description="Group of the Unix socket, by name or number.")

    @field_validator("unix_mode")
    @classmethod
    def _is_a_mode(cls, value: str) -> str:
        if not re.fullmatch(r"(0o?)?[0-7]{3}", value):
            raise ValueError("it is three octal digits, such as 660")
        return value


class MqttSettings(SettingsGroup):
    mqtt: str | None = Field(
        None,
        repr=False,
        description="A broker's mqtt://, mqtts://, ws:// or wss:// URL, 'local' for a private Mosquitto, "
        "or 'off'. Default: local on a loopback host that has Mosquitto.",
    )
    mqtt_ca: Path | None = Field(None, description="PEM file of the CA that a broker with TLS is checked by.")
    mqtt_cert: Path | None = Field(None, description="PEM file of the client certificate for the broker.")
    mqtt_key: Path | None = Field(None, description="PEM file of its key, unless --mqtt-cert holds that too.")
    mqtt_port: Port = Field(0, description="Port of the local broker; 0 takes a free one.")
    mqtt_reply_prefix: Annotated[str | None, AfterValidator(lambda text: text and reply_prefix(text))] = (
        Field(
            None,
            description="Answer only on topics under this one. Default: replies/ with --device or an on= skill.",
        )
    )

    @field_validator("mqtt")
    @classmethod
    def _names_a_broker(cls, value: str | None) -> str | None:
        if value is None or (value := value.strip()) in ("local", "off"):
            return value
        if "://" not in value:
            raise ValueError("it is 'local', 'off', or a URL such as mqtt://host:1883")
        Broker.parse(value)
        return value


class DeviceSettings(SettingsGroup):
    device: Annotated[str | None, AfterValidator(lambda name: name and checked_name(name))] = Field(
        None, description="This server's name in a fleet on MQTT."
    )
    device_label: Several = Field((), description="A label of this device, as KEY=VALUE.")
    device_retention: Seconds = Field(
        7 * 24 * 3600, description="Seconds for which the broker keeps the commands of a device that is away."
    )

    @field_validator("device_label")
    @classmethod
    def _are_labels(cls, pairs: tuple[str, ...]) -> tuple[str, ...]:
        labels_of(pairs)
        return pairs

    @model_validator(mode="after")
    def _labels_have_a_device(self) -> Self:
        if self.device_label and not self.device:
            raise ValueError("--device-label needs --device")
        return self


class MatrixSettings(SettingsGroup):
    matrix: Annotated[str | None, AfterValidator(lambda url: url and homeserver_url(url))] = Field(
        None, description="URL of the Matrix homeserver to answer through."
    )
    matrix_token: Annotated[str | None, AfterValidator(lambda text: text and access_token(text))] = Field(
        None, repr=False, description="Access token of the server's Matrix account. Prefer the variable."
    )
    matrix_rooms: Annotated[Several, AfterValidator(lambda names: tuple(map(room_name, names)))] = Field(
        (), description="Ids or aliases of the Matrix rooms to join and answer in."
    )
    matrix_senders: Annotated[Several, AfterValidator(lambda names: tuple(map(user_id, names)))] = Field(
        (), description="The Matrix users whose requests are answered."
    )
    matrix_chat: str | None = Field(
        None, description="The chat skill for plain Matrix messages, as AGENT/SKILL, or 'off'."
    )
    matrix_ca: Path | None = Field(None, description="PEM file of a CA that the homeserver is checked by.")


class McpSettings(SettingsGroup):
    mcp: bool = Field(False, description="Serve the skills as MCP tools, at /mcp and /mcp/{agent}.")
    mcp_question_timeout: Seconds = Field(600, description="Seconds that an MCP client has for an answer.")
    mcp_max_waiting: Count = Field(
        1000, description="MCP calls that may wait between requests for an answer, in each worker."
    )
    mcp_close_cancels_tasks: bool = Field(
        False, description="Cancel a task when the MCP 2026-07-28 request that follows it is closed or lost."
    )


class A2aSettings(SettingsGroup):
    a2a: bool = Field(False, description="Serve each agent over A2A, at /a2a/{agent} and on the gRPC port.")


class ChatSettings(SettingsGroup):
    openai: bool = Field(False, description="Serve chat skills to OpenAI clients, at /-/openai/v1.")
    ag_ui: bool = Field(False, description="Serve chat skills to AG-UI clients, at /-/ag-ui/{agent}.")
    vercel: bool = Field(
        False, description="Serve chat skills to the AI SDK's useChat, at /-/vercel/{agent}."
    )


class CompatibilitySettings(SettingsGroup):
    no_draft_01: bool = Field(
        False, description="Leave out draft -01's routes and names, and JSON-RPC on WebSocket."
    )


class ConsoleSettings(SettingsGroup):
    console: bool = Field(False, description="Serve the web console at /console.")


class DocumentSettings(SettingsGroup):
    hide_limits: bool = Field(False, description="Leave rate and size limits out of the AX document.")
