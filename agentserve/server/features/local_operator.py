"""For development: every caller is one operator, where nobody else could be calling."""

from __future__ import annotations

from agentserve.core.calls import Call, Emit, Event, Handler
from agentserve.core.operations import Operation
from agentserve.core.principals import LOCAL_USER
from agentserve.server.runtime import Runtime


def install(runtime: Runtime) -> None:
    settings = runtime.settings
    others_may_call = (
        not (runtime.loopback and runtime.listening)
        or any(skill.gate.authenticators for skill in runtime.catalog.skills())
        or any((settings.trusted_proxies, settings.allow_hosts, settings.matrix))
        or any((settings.public_url, settings.public_grpc_url, settings.public_mqtt_url))
        or settings.mqtt not in (None, "local", "off")
    )
    if not others_may_call:
        runtime.local_user = LOCAL_USER
        runtime.dispatcher.operation_stages.append(_as_local_user)


def _as_local_user(operation: Operation, handler: Handler) -> Handler:
    async def named(call: Call, emit: Emit) -> Event:
        call.principal = LOCAL_USER
        return await handler(call, emit)

    return named if operation.access.personal else handler
