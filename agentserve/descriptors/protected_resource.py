"""OAuth protected resource metadata (RFC 9728), for the server and for any path that leads to an agent."""

from __future__ import annotations

from collections.abc import Iterable
from urllib.parse import quote

from agentserve.core.calls import Call, Emit, Event
from agentserve.core.definition.catalog import Catalog, CompiledAgent
from agentserve.core.gate import Gate
from agentserve.core.principals import Mechanism
from agentserve.core.problems import Problem, quoted
from agentserve.core.values.encoder import to_json
from agentserve.descriptors.addresses import Site
from agentserve.descriptors.descriptor import without_empty
from agentserve.descriptors.publisher import Document

WELL_KNOWN = "/.well-known/oauth-protected-resource"
OPERATION = "resource-metadata"

_BRIDGES = ("mcp", "a2a")  # their paths go on to name an agent
_SERVER_WIDE = ("tasks", "ws", "agents", "console", "metrics", "-")


def metadata_url(base_url: str | None, path: str) -> str | None:
    return base_url and base_url + WELL_KNOWN + quote(path.rstrip("/"))


def authorization_servers(gates: Iterable[Gate]) -> list[str]:
    found = (
        one.authorization_server
        for gate in gates
        for one in gate.authenticators
        if isinstance(one, Mechanism)
    )
    return list(dict.fromkeys(filter(None, found)))


class ProtectedResources:
    def __init__(self, catalog: Catalog, site: Site, bound_tokens: bool) -> None:
        self._catalog = catalog
        self._site = site
        self._bound_tokens = bound_tokens

    async def describe(self, call: Call, emit: Emit) -> Event:
        """The metadata of the resource at the operation's `path`."""
        segments = [segment for segment in str(call.params.get("path", "")).split("/") if segment]
        path = "".join(f"/{segment}" for segment in segments)
        agent, gates, open_to_view = self._guards(segments)
        servers = authorization_servers(gates)
        base_url = self._site.seen_from(call.base_url).http
        if not servers or base_url is None:
            raise Problem.of("not-found", f"No OAuth resource is at {quoted(path or '/')}.")
        shown = agent if agent and not agent.private else None
        document = {
            "resource": base_url + quote(path),
            "authorization_servers": servers,
            "scopes_supported": sorted({scope for gate in open_to_view for scope in gate.scopes}),
            "bearer_methods_supported": ["header"],
            "resource_name": shown and shown.name,
            "resource_documentation": shown and shown.definition.documentation_url,
            "tls_client_certificate_bound_access_tokens": self._bound_tokens or None,
        }
        return Document.of(to_json(without_empty(document)), "application/json").as_reply(call)

    def _guards(self, segments: list[str]) -> tuple[CompiledAgent | None, list[Gate], list[Gate]]:
        """The agent at a path, the gates there, and those of them whose scopes anyone may know."""
        if segments and segments[0] in _BRIDGES:
            segments = segments[1:]
        if not segments or segments[0] in _SERVER_WIDE:
            skills = list(self._catalog.skills())
            listed = [
                skill for skill in skills if not skill.agent.private and not skill.agent.definition.tenant
            ]
            return None, [skill.gate for skill in skills], [skill.gate for skill in listed]
        if segments[0] == "tenants":
            segments = segments[1:]
        agents = self._catalog.agents
        agent = agents.get("/".join(segments[:2])) or agents.get(segments[0] if segments else "")
        if agent is None:
            return None, [], []
        rest = segments[agent.key.count("/") + 1 :]
        skills = [skill for version in agent.versions for skill in version.skills.values()]
        named = [skill.gate for skill in skills if rest and skill.id == rest[-1] and not agent.private]
        gates = named or [agent.gate, *(skill.gate for skill in skills)]
        return agent, gates, [gate for gate in gates if not any(one.private for one in agent.versions)]
