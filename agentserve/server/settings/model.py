"""Every setting, each of which is also a flag of `agentserve run` and an AGENTSERVE_* variable."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from agentserve.core.problems import SetupError, suggestion
from agentserve.core.system.loops import LoopName
from agentserve.server.settings.environment import read_environment
from agentserve.server.settings.general import (
    LimitSettings,
    NetworkSettings,
    ProcessSettings,
    TelemetrySettings,
)
from agentserve.server.settings.listeners import (
    A2aSettings,
    ChatSettings,
    CompatibilitySettings,
    ConsoleSettings,
    DeviceSettings,
    DocumentSettings,
    GrpcSettings,
    HttpSettings,
    MatrixSettings,
    McpSettings,
    MqttSettings,
    UnixSettings,
)
from agentserve.server.settings.registry import AnnouncementSettings, RegistrySettings
from agentserve.server.settings.security import (
    AccessSettings,
    AuditSettings,
    OutboundSettings,
    RateLimitSettings,
    SigningSettings,
)
from agentserve.server.settings.tasks import ConversationSettings, FileSettings, TaskSettings, WebhookSettings

_NEED_HTTP = ("mcp", "a2a", "openai", "ag_ui", "vercel", "console", "register", "public_url", "workers")


class Settings(
    LimitSettings,
    TelemetrySettings,
    ConsoleSettings,
    RegistrySettings,
    AnnouncementSettings,
    MatrixSettings,
    CompatibilitySettings,
    DocumentSettings,
    ChatSettings,
    A2aSettings,
    McpSettings,
    OutboundSettings,
    SigningSettings,
    AuditSettings,
    RateLimitSettings,
    AccessSettings,
    WebhookSettings,
    FileSettings,
    ConversationSettings,
    TaskSettings,
    ProcessSettings,
    DeviceSettings,
    MqttSettings,
    UnixSettings,
    GrpcSettings,
    HttpSettings,
    NetworkSettings,
    BaseModel,
):
    """Fields are listed from the last base to the first."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="after")
    def _has_http_if_needed(self) -> Self:
        if self.no_http:
            for name in _NEED_HTTP:
                if getattr(self, name) != type(self).model_fields[name].default:
                    raise ValueError(f"{flag_of(name)} needs HTTP, which --no-http turns off. Remove one")
            if self.no_grpc and (self.tls_cert or self.client_ca):
                raise ValueError(
                    "--tls-cert and --client-ca are for HTTP and gRPC, which are both off. "
                    "For the broker, use --mqtt-cert and --mqtt-ca"
                )
        return self

    @property
    def event_loop(self) -> LoopName:
        """uvloop takes 2 MB, and saves little of what a call through a broker costs."""
        unchosen = "loop" not in self.model_fields_set
        return "asyncio" if unchosen and self.no_http and self.no_grpc else self.loop


_PATHS = {"signing_key"} | {
    name
    for name, field in Settings.model_fields.items()
    if Path in (field.annotation, *get_args(field.annotation))
}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag_type(name: str) -> type:
    """`bool` for a switch, `list` for a flag that may be repeated, and otherwise `str`."""
    annotation = Settings.model_fields[name].annotation
    return bool if annotation is bool else list if get_origin(annotation) is tuple else str


def load_settings(given: Mapping[str, Any]) -> Settings:
    """What is given wins over the environment. Raises SetupError, which never repeats a value."""
    for name in given:
        if name not in Settings.model_fields:
            raise SetupError(f"There is no setting {name!r}." + suggestion(name, Settings.model_fields))
    found = read_environment((name for name in Settings.model_fields if name not in given), _PATHS)
    try:
        return Settings.model_validate({name: entry.value for name, entry in found.items()} | dict(given))
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ").rstrip(".")
        if not fault["loc"]:
            raise SetupError(f"{reason}.") from None
        name = str(fault["loc"][0])
        source = found[name].variable if name in found else flag_of(name)
        raise SetupError(f"{source} is not valid: {reason}.") from None
