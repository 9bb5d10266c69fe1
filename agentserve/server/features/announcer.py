"""`--register`: this server's entry in a registry."""

from __future__ import annotations

from urllib.parse import quote, urlsplit

from agentserve.client.net.guard import LOOPBACK, Guard
from agentserve.core.problems import SetupError
from agentserve.registry.announcer import Announcer
from agentserve.security.hosts import is_loopback
from agentserve.server.runtime import Runtime


def install(runtime: Runtime) -> None:
    settings, registry = runtime.settings, runtime.settings.register or ""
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
