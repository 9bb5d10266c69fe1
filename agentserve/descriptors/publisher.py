"""Serves the documents as dispatcher operations, so that they have the same rules on every transport."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from email.utils import formatdate
from functools import lru_cache
from typing import Any

from agentserve.core import media
from agentserve.core.calls import Call, Emit, Event
from agentserve.core.definition.catalog import Catalog, CompiledAgent
from agentserve.core.dispatch.access import AgentVisible, Public
from agentserve.core.dispatch.identity import Identity
from agentserve.core.operations import AGENT_BASE, Operation, Route
from agentserve.core.problems import Problem, quoted
from agentserve.core.values.encoder import to_json
from agentserve.descriptors.addresses import Addresses, Site
from agentserve.descriptors.descriptor import MEDIA_TYPE, agent_url, descriptor, media_type

LISTING = "/.well-known/agents.json"
MAX_AGE = 60
# The Host header picks the addresses, so callers decide how many variants of a document there are.
VARIANTS = 4
_READABLE_AS = [MEDIA_TYPE, "application/json", "application/ld+json"]

Amendment = Callable[[dict[str, Any], CompiledAgent, Addresses], None]


@dataclass(frozen=True, slots=True)
class Document:
    body: bytes
    headers: Mapping[str, str]

    @classmethod
    def of(cls, body: bytes, media_type: str, private: bool = False) -> Document:
        headers = {
            "content-type": media_type,
            "etag": f'"{hashlib.sha256(body).hexdigest()[:32]}"',
            "last-modified": formatdate(usegmt=True),
            "cache-control": "private, no-cache" if private else f"max-age={MAX_AGE}",
        }
        return cls(body, headers)

    def as_reply(self, call: Call) -> Event:
        call.reply_meta = {**call.reply_meta, **self.headers}
        return Event("result", self.body)


class Publisher:
    def __init__(self, catalog: Catalog, site: Site) -> None:
        self.catalog = catalog
        self.site = site
        self.amendments: list[Amendment] = []  # each adds a feature's own members to a descriptor
        remember = lru_cache(maxsize=VARIANTS * (sum(len(agent.versions) for agent in catalog) + 4))
        self._descriptor = remember(self._build_descriptor)
        self._registry = remember(self._build_registry)

    def descriptor(self, agent: CompiledAgent, base_url: str | None = None) -> Document:
        """Unchecked: the caller of this method answers for a private agent's."""
        return self._descriptor(agent, self.site.seen_from(base_url))

    def forget(self) -> None:
        """Something that an amendment publishes has changed."""
        self._descriptor.cache_clear()

    def operations(self) -> list[Operation]:
        own = [Route("GET", AGENT_BASE + "/agent.json")]
        listing = [Route("GET", LISTING), Route("GET", LISTING + "/{tenant}")]
        return [
            Operation("describe", self.describe, access=AgentVisible(), routes=own, read_only=True),
            Operation("agents", self.list_agents, access=Public(), routes=listing, read_only=True),
        ]

    async def describe(self, call: Call, emit: Emit) -> Event:
        if call.accept and media.negotiate(call.accept, _READABLE_AS) is None:
            raise Problem.of("not-acceptable", f"A descriptor is {MEDIA_TYPE}, which Accept leaves out.")
        return self.descriptor(call.subject, call.base_url).as_reply(call)

    async def list_agents(self, call: Call, emit: Emit) -> Event:
        """`agents.json`, for the server or for the tenant that the operation names."""
        tenant, caller = call.params.get("tenant"), Identity(call)
        agents = [
            one for one in self.catalog if one.definition.tenant == tenant and await caller.may_know_of(one)
        ]
        if tenant is not None and not agents:
            raise Problem.of("not-found", f"There is no tenant {quoted(tenant)}.")
        return self._registry(tuple(agents), self.site.seen_from(call.base_url)).as_reply(call)

    def _build_descriptor(self, agent: CompiledAgent, addresses: Addresses) -> Document:
        document = descriptor(agent, addresses)
        for amend in self.amendments:
            amend(document, agent, addresses)
        body = to_json(document | dict(agent.definition.extensions))
        return Document.of(body, media_type(agent), agent.private)

    def _build_registry(self, agents: tuple[CompiledAgent, ...], addresses: Addresses) -> Document:
        entries = {agent.name: f"{agent_url(agent, addresses) or agent.path}/agent.json" for agent in agents}
        document = Document.of(
            to_json({"agents": entries}), "application/json", any(agent.private for agent in agents)
        )
        return Document(document.body, {**document.headers, "vary": "authorization, x-api-key"})
