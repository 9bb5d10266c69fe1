"""The `/agents` routes of every server. Their code is loaded by the first request."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, cast

from agentserve.core.calls import Handler
from agentserve.core.dispatch.access import Public
from agentserve.core.operations import Operation
from agentserve.server.runtime import Runtime

if TYPE_CHECKING:
    from agentserve.registry.routes import RegistryApi
    from agentserve.server.features.catalogue import RegistryService

SEARCH_LIMIT = "600/minute"
_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")


def install(runtime: Runtime) -> None:
    settings, registry = runtime.settings, cast("RegistryService | None", runtime.services.get("catalogue"))

    @functools.cache
    def api() -> RegistryApi:
        from agentserve.registry.routes import RegistryApi

        return RegistryApi(
            runtime.http, runtime.publisher, registry.discovery if registry else None, runtime.stack
        )

    def handler(name: str) -> Handler:
        return lambda call, emit: api().handlers[name](call, emit)

    reading = functools.partial(Operation, access=registry.readers if registry else Public(), read_only=True)
    limit = settings.rate_limit or (None if settings.discovery_rate_limit else SEARCH_LIMIT)
    runtime.dispatcher.declare(
        reading("agents.list", handler("list")),
        reading("agents.get", handler("get")),
        reading("agents.search", handler("search"), rate_limit=limit),
        # Each of its items is admitted and counted as a call.
        Operation("agents.batch", handler("batch"), access=Public(), rate_limit="off"),
    )
    for path in ("/agents", "/agents/{rest:path}"):
        runtime.http.route(path, lambda request: api().routes(request), _METHODS)
