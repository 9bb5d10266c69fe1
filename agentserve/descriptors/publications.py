"""Any document about an agent or the server, served by the same rules as the descriptor."""

from __future__ import annotations

import asyncio
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from agentserve.core.calls import Call, Emit, Event
from agentserve.core.definition.catalog import Catalog, CompiledAgent
from agentserve.core.dispatch.access import AgentVisible, Public
from agentserve.core.dispatch.versions import select_agent
from agentserve.core.operations import AGENT_BASE, Operation, Route
from agentserve.core.problems import Problem
from agentserve.core.values.encoder import to_json
from agentserve.core.values.jsontext import well_formed
from agentserve.descriptors.addresses import Addresses
from agentserve.descriptors.descriptor import agent_url
from agentserve.descriptors.publisher import MAX_AGE, VARIANTS, Document, Publisher

# A mapping is JSON. Text, such as a .proto file, travels in frames as a JSON string.
Content: TypeAlias = Mapping[str, Any] | str | Document
_OfAgent: TypeAlias = Callable[[CompiledAgent, Addresses], Content | Awaitable[Content]]
# The URL at which another protocol reaches an agent, or None if it does not.
Locate: TypeAlias = Callable[[CompiledAgent, Addresses], str | None]


@dataclass(frozen=True, slots=True)
class Publication:
    """A kind of document. A builder may be async, and may raise a Problem, which is not cached."""

    op: str  # the dispatcher operation that answers with it
    media_type: str
    of_agent: _OfAgent | None = None
    path: str | None = None  # under each agent's base
    root_path: str | None = None  # where the default agent's is too, or else the server's
    of_server: Callable[[Addresses], Content | Awaitable[Content]] | None = None
    max_age: int = MAX_AGE
    public_only: bool = False  # a private agent has none, even for a caller with access
    link: str | None = None  # the name under which other documents point to it, such as `openapi_url`
    stamp: Callable[[], Hashable] | None = None  # it is built again when this changes
    of_version: _OfAgent | None = None  # where the path names a version


class Publications:
    def __init__(self, publisher: Publisher) -> None:
        self.publisher = publisher
        self.kinds: dict[str, Publication] = {}
        self.protocols: dict[str, Locate] = {}  # beside the descriptor's transports, such as `mcp`
        self._built: OrderedDict[Hashable, Document] = OrderedDict()
        self._building = defaultdict[str, asyncio.Lock](asyncio.Lock)  # so that callers share one build

    def add(self, publication: Publication) -> Operation:
        """Returns its operation."""
        self.kinds[publication.op] = publication
        pinned = (
            replace(publication, of_agent=publication.of_version) if publication.of_version else publication
        )

        async def answer(call: Call, emit: Emit) -> Event:
            document = await self.document(
                pinned if call.version else publication, call.subject, call.base_url
            )
            event = document.as_reply(call)
            if call.transport != "http" and "json" not in publication.media_type:
                return Event.of("result", document.body.decode())
            return event

        paths = [publication.path and AGENT_BASE + publication.path, publication.root_path]
        routes = [Route("GET", path) for path in paths if path]
        access = _Readable(publication) if publication.of_agent else Public()
        return Operation(publication.op, answer, access=access, routes=routes, read_only=True)

    async def document(
        self, publication: Publication, agent: CompiledAgent | None, base_url: str | None = None
    ) -> Document:
        """Unchecked: the caller of this method answers for a private agent's."""
        addresses = self.publisher.site.seen_from(base_url)
        key = (publication, agent, addresses, publication.stamp and publication.stamp())
        if (document := self._built.get(key)) is None:
            async with self._building[publication.op]:
                document = self._built.get(key) or await _build(publication, agent, addresses)
                self._built[key] = document
        self._built.move_to_end(key)
        if len(self._built) > VARIANTS * len(self.kinds) * (len(self.publisher.catalog.every_version) + 1):
            self._built.popitem(last=False)
        return document

    def links(self, agent: CompiledAgent, addresses: Addresses) -> dict[str, str]:
        """Where the agent's documents are, by their `link` names."""
        if (base := agent_url(agent, addresses)) is None:
            return {}
        return {"descriptor_url": f"{base}/agent.json"} | {
            kind.link: base + kind.path
            for kind in self.kinds.values()
            if kind.link and kind.path and not (kind.public_only and agent.private)
        }


class _Readable(AgentVisible):
    """The subject is the agent whose document the call may have, or None for the server's."""

    def __init__(self, publication: Publication) -> None:
        self._publication = publication

    async def admit(self, call: Call, catalog: Catalog) -> CompiledAgent | None:
        if call.agent or self._publication.of_server is None:
            agent = select_agent(catalog, call)
            if self._publication.public_only and agent.private:
                raise Problem.of("not-found", "This document is published for public agents only.")
            return await self.check(call, agent)
        # The root always answers, so it passes over a default agent that is private or retired.
        unchanged = call.reply_meta
        try:
            if not (agent := select_agent(catalog, call)).private:
                return await self.check(call, agent)
        except Problem:
            call.reply_meta = unchanged
        return None


async def _build(publication: Publication, agent: CompiledAgent | None, addresses: Addresses) -> Document:
    if agent is not None and publication.of_agent is not None:
        made = publication.of_agent(agent, addresses)
    elif publication.of_server is not None:
        made = publication.of_server(addresses)
    else:
        raise Problem.of("not-found", "This document is about an agent, so name one.")
    content = await made if inspect.isawaitable(made) else made
    if not isinstance(content, Document):
        body = well_formed(content).encode() if isinstance(content, str) else to_json(content)
        content = Document.of(body, publication.media_type)
    caching = "private, no-cache" if agent and agent.private else f"max-age={publication.max_age}"
    return Document(content.body, {**content.headers, "cache-control": caching})
