"""Discovery of the agents that this server runs."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from urllib.parse import quote

from agentserve.core.calls import Call
from agentserve.core.definition.catalog import CompiledAgent
from agentserve.core.dispatch.identity import Identity
from agentserve.core.values import jsontext
from agentserve.descriptors.descriptor import path_of
from agentserve.descriptors.publisher import Publisher
from agentserve.descriptors.reading.profiles import read_profile
from agentserve.registry.catalogue.cards import record_of
from agentserve.registry.catalogue.directory import Directory, Entitled
from agentserve.registry.catalogue.entries import CatalogueEntry
from agentserve.registry.catalogue.records import STANDING, Record
from agentserve.registry.discovery import Discovery
from agentserve.registry.ranking import Index


class OwnAgents(Discovery):
    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._agents = publisher.catalog.agents
        self._directory = Directory(Index())
        self._filling = asyncio.Lock()
        self._filled = False

    async def view(self, call: Call) -> tuple[Directory, Entitled]:
        async with self._filling:
            if not self._filled:
                await self._directory.put([self._described(agent) for agent in self._agents.values()])
                self._filled = True
        judged_now = (entry.id for entry in self._directory.entries.values() if entry.private)
        caller = Identity(call)
        shown = {key for key in judged_now if await caller.is_shown_agent(self._agents[key])}
        return self._directory, lambda entry: entry.id in shown

    def record(self, entry: CatalogueEntry, call: Call) -> Record:
        record = self._record(self._agents[entry.id], call.base_url)
        return record | {STANDING: {"callable": True, "invoke": record["endpoint"]}}

    def close(self) -> None:
        self._directory.index.close()

    def _described(self, agent: CompiledAgent) -> tuple[CatalogueEntry, Record, bytes]:
        record = self._record(agent, None)
        # One with a sunset is shown only until then, so it too is judged on each call.
        judged = bool(agent.private or agent.definition.tenant or agent.sunset)
        return replace(CatalogueEntry.of({"record": record}, b""), private=judged), record, b""

    def _record(self, agent: CompiledAgent, base_url: str | None) -> Record:
        descriptor = jsontext.loads(self._publisher.descriptor(agent, base_url).body)
        record = record_of(read_profile(descriptor), descriptor, agent.key)
        base = self._publisher.site.seen_from(base_url).http or ""
        for operation in record["operations"]:
            operation["endpoint"] = f"{base}{path_of(agent)}/{quote(operation['name'])}"
        return record | {"endpoint": f"{base}/agents/{quote(agent.key)}/invoke"}
