"""The `/agents` routes of every server, and `--register`. Their code is loaded by the first request."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit

from agentserve.core.calls import Handler
from agentserve.core.dispatch.access import Public
from agentserve.core.operations import Operation
from agentserve.core.problems import SetupError
from agentserve.security.hosts import is_loopback

if TYPE_CHECKING:
    from agentserve.registry.discovery import Discovery
    from agentserve.registry.invoking import Aim
    from agentserve.server.runtime import Runtime
    from agentserve.transports.http.app import Endpoint

SEARCH_LIMIT = "600/minute"
_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")


def install(runtime: Runtime) -> None:
    settings = runtime.settings
    if runtime.is_registry:
        from agentserve.server.features import catalogue

        discovery, aim, readers = catalogue.install(runtime)
    else:
        discovery = functools.cache(lambda: _own_agents(runtime))
        aim, readers = functools.cache(lambda: _at_skills(runtime)), Public()

    def batches() -> Handler:
        from agentserve.registry.batches import Batches

        return Batches(runtime.dispatcher, aim()).run

    reading = functools.partial(Operation, access=readers, read_only=True)
    limit = settings.rate_limit or (None if settings.discovery_rate_limit else SEARCH_LIMIT)
    runtime.dispatcher.declare(
        reading("agents.list", _on_demand(lambda: discovery().list_agents)),
        reading("agents.get", _on_demand(lambda: discovery().get_agent)),
        reading("agents.search", _on_demand(lambda: discovery().search_agents), rate_limit=limit),
        # Each of its items is admitted and counted as a call.
        Operation("agents.batch", _on_demand(batches), access=Public(), rate_limit="off"),
    )
    _add_routes(runtime, aim)
    if settings.register and runtime.listening and (runtime.shared is None or runtime.shared.index == 0):
        _announce(runtime, settings.register)


def _on_demand(make: Callable[[], Handler]) -> Handler:
    made = functools.cache(make)
    return lambda call, emit: made()(call, emit)


def _own_agents(runtime: Runtime) -> Discovery:
    from agentserve.registry.own_agents import OwnAgents

    own = OwnAgents(runtime.publisher)
    runtime.stack.callback(own.close)
    return own


def _at_skills(runtime: Runtime) -> Aim:
    from agentserve.registry.invoking import aim_at_skill

    return functools.partial(aim_at_skill, runtime.catalog)


def _add_routes(runtime: Runtime, aim: Callable[[], Aim]) -> None:
    @functools.cache
    def routes() -> Endpoint:
        from agentserve.registry.routes import RegistryRoutes

        return RegistryRoutes(runtime.http, aim())

    for path in ("/agents", "/agents/{rest:path}"):
        runtime.http.route(path, lambda request: routes()(request), _METHODS)


def _announce(runtime: Runtime, registry: str) -> None:
    from agentserve.client.net.guard import LOOPBACK, Guard
    from agentserve.registry.announcer import Announcer

    settings = runtime.settings
    token = (settings.register_token or "").strip().removeprefix("Bearer ")
    if not (token.isascii() and token.isprintable()):
        raise SetupError("--register-token holds a character that a header cannot carry.")
    tenants = {agent.definition.tenant for agent in runtime.catalog}

    def sites() -> list[str]:
        base = runtime.site.seen_from(None).http
        return [f"{base}/.well-known/agents.json{'/' + quote(name) if name else ''}" for name in tenants]

    typed_loopback = is_loopback(urlsplit(registry).hostname or "")
    guard = Guard([*settings.allow_networks, *(LOOPBACK if typed_loopback else ())])
    runtime.services["announcer"] = Announcer(
        guard.http_client(runtime.egress.ssl_context),
        registry,
        token,
        sites,
        settings.register_ttl,
        withdraws=not runtime.store.replicated,  # other replicas may still answer at the same URL
    )
    runtime.notes.append(f"Announcing this server to {registry}")
