"""The settings of each way in."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field, field_validator

from agentserve.security.auth.matrix_senders import user_id
from agentserve.server.settings.types import Count, Port, Seconds, Several
from agentserve.transports.matrix.addresses import access_token, homeserver_url, room_name
from agentserve.transports.mqtt.brokers import Broker


class HttpSettings(BaseModel):
    port: Port = Field(8443, description="Port for HTTP and WebSocket; 0 takes a free one.")
    trusted_proxies: Several = Field(
        (), description="Addresses or networks whose X-Forwarded-* headers count."
    )
    allow_origins: Several = Field((), description="Origins of web pages that may call, or *.")
    allow_hosts: Several = Field(
        (), description="Host names to answer to, beside loopback and the public URL's."
    )


class GrpcSettings(BaseModel):
    grpc_port: Port = Field(
        50051,
        description="Port for gRPC; 0 takes a free one, and so does a busy default on loopback.",
    )
    no_grpc: bool = Field(False, description="Serve no gRPC.")


class UnixSettings(BaseModel):
    unix: Path | None = Field(
        None, description="Path of the Unix socket. Default: in the user's runtime folder."
    )
    no_unix: bool = Field(False, description="Serve no Unix socket.")


class MqttSettings(BaseModel):
    mqtt: str | None = Field(
        None,
        repr=False,
        description="A broker's mqtt:// or mqtts:// URL, 'local' for a private Mosquitto, or 'off'. "
        "Default: local on a loopback host that has Mosquitto.",
    )
    mqtt_ca: Path | None = Field(
        None, description="PEM file of the CA that an mqtts:// broker is checked by."
    )
    mqtt_port: Port = Field(0, description="Port of the local broker; 0 takes a free one.")

    @field_validator("mqtt")
    @classmethod
    def _names_a_broker(cls, value: str | None) -> str | None:
        if value is None or (value := value.strip()) in ("local", "off"):
            return value
        if "://" not in value:
            raise ValueError("it is 'local', 'off', or a URL such as mqtt://host:1883")
        Broker.parse(value)
        return value


class MatrixSettings(BaseModel):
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
        None, description="The chat skill for plain Matrix messages, as AGENT/SKILL, or none."
    )
    matrix_ca: Path | None = Field(None, description="PEM file of a CA that the homeserver is checked by.")


class McpSettings(BaseModel):
    mcp: bool = Field(False, description="Serve the skills as MCP tools, at /mcp and /mcp/{agent}.")
    mcp_question_timeout: Seconds = Field(600, description="Seconds that an MCP client has for an answer.")
    mcp_max_waiting: Count = Field(
        1000, description="MCP calls that may wait between requests for an answer, in each worker."
    )
    mcp_close_cancels_tasks: bool = Field(
        False, description="Cancel a task when the MCP 2026-07-28 request that follows it is closed or lost."
    )


class A2aSettings(BaseModel):
    a2a: bool = Field(False, description="Serve each agent over A2A, at /a2a/{agent} and on the gRPC port.")


class ChatSettings(BaseModel):
    openai: bool = Field(False, description="Serve chat skills to OpenAI clients, at /-/openai/v1.")
    ag_ui: bool = Field(False, description="Serve chat skills to AG-UI clients, at /-/ag-ui/{agent}.")
    vercel: bool = Field(
        False, description="Serve chat skills to the AI SDK's useChat, at /-/vercel/{agent}."
    )


class CompatibilitySettings(BaseModel):
    no_draft_01: bool = Field(
        False, description="Leave out draft -01's routes and names, and JSON-RPC on WebSocket."
    )


class ConsoleSettings(BaseModel):
    console: bool = Field(False, description="Serve the web console at /console.")


class DocumentSettings(BaseModel):
    hide_limits: bool = Field(False, description="Leave rate and size limits out of the AX document.")
