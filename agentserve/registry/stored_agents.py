"""Discovery of the agents in a catalogue."""

from __future__ import annotations

from urllib.parse import quote

from agentserve.core.calls import Call
from agentserve.descriptors.descriptor import without_empty
from agentserve.registry.catalogue.catalogue import Catalogue
from agentserve.registry.catalogue.directory import Directory, Entitled
from agentserve.registry.catalogue.entries import CatalogueEntry, may_change
from agentserve.registry.catalogue.records import STANDING, Record
from agentserve.registry.discovery import Discovery


class StoredAgents(Discovery):
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue

    async def view(self, call: Call) -> tuple[Directory, Entitled]:
        return await self._catalogue.current(), lambda entry: entry.entitles(call.principal)

    def record(self, entry: CatalogueEntry, call: Call) -> Record:
        content = entry.content
        reason = content["route"].get("reason")
        site = self._catalogue.sites.get(content.get("source", ""))
        # A crawl's error may tell of the registry's own network.
        trusted = call.principal is not None and may_change(call.principal, entry.owner)
        standing = {
            "callable": reason is None,
            "reason": reason,
            "invoke": None if reason else f"{call.base_url or ''}/agents/{quote(entry.id, safe='@:')}/invoke",
            "updated": content["updated"],
            "source": content.get("source"),
            "stale": site and site.is_stale(entry.id),
            "publisher": entry.owner[-1] if trusted else None,
            "crawl_error": site.error if site and trusted else None,
        }
        record: Record = content["record"]
        return record | {STANDING: without_empty(standing)}
