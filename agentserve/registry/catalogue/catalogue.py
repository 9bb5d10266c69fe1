"""The stored catalogue, mirrored in memory. Every worker and replica catches up before it answers."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from agentserve.core.problems import Problem, unavailable
from agentserve.core.values import jsontext
from agentserve.registry.catalogue.directory import Directory
from agentserve.registry.catalogue.entries import CatalogueEntry, passages_of
from agentserve.registry.catalogue.sites import CrawledSite
from agentserve.registry.ranking import Index
from agentserve.registry.stores import CatalogueError, CatalogueStore, Row

log = logging.getLogger("agentserve")

_ENTRY, _SITE = "entry:", "site:"
_PAGE = 500
_TRIES = 20


class Catalogue:
    def __init__(self, store: CatalogueStore, index: Index, most_entries: int) -> None:
        self.directory = Directory(index)
        self.sites: dict[str, CrawledSite] = {}
        self.failing = False
        self._store = store
        self._most_entries = most_entries
        self._revision = self._forgotten = 0
        self._catching_up = asyncio.Lock()
        self._running: set[asyncio.Task[None]] = set()

    async def catch_up(self) -> None:
        """Raises `unavailable`. A caller that is cancelled leaves no page half applied."""
        async with self._catching_up:
            while self._running:
                await asyncio.wait(self._running)
            work = asyncio.create_task(self._read_changes())
            self._running.add(work)
            work.add_done_callback(self._settle)
            try:
                await asyncio.shield(work)
            except CatalogueError as error:
                raise self._out_of_reach(error) from None
            self.failing = False

    async def current(self) -> Directory:
        """While the store is out of reach, this is the last that was read from it."""
        if not self.failing:
            with contextlib.suppress(Problem):
                await self.catch_up()
        return self.directory

    async def change(self, plan: Callable[[], Awaitable[Sequence[Row]]]) -> None:
        """`plan` reads the catalogue and says what to write. It is asked again if another writer was first."""
        for _ in range(_TRIES):
            await self.catch_up()
            rows = await plan()
            new = sum(not row.revision and bool(row.body) for row in rows)
            if new and len(self.directory.entries) + len(self.sites) + new > self._most_entries:
                detail = f"The catalogue is at its limit of {self._most_entries} entries (--max-entries)."
                raise Problem(507, detail, code="catalogue-full")
            try:
                written = not rows or await self._store.write(rows)
            except CatalogueError as error:
                raise self._out_of_reach(error) from None
            if written:
                await self.catch_up()
                return
        raise Problem.of("conflict", "Other writers keep changing this entry. Try again.")

    async def entry_rows(self, content: Mapping[str, Any], old: CatalogueEntry | None) -> list[Row]:
        """What to write for an entry, which is nothing if it would be the same as `old`."""
        if old is not None and {**content, "updated": None} == {**old.content, "updated": None}:
            return []
        record = content["record"]
        body = jsontext.dumps({**content, "updated": datetime.now(UTC).isoformat(timespec="seconds")})
        vectors = await self.directory.index.prepare(passages_of(record))
        return [Row(_ENTRY + record["id"], old.revision if old else 0, body, vectors)]

    def removals(self, *entry_ids: str) -> list[Row]:
        found = filter(None, map(self.directory.entries.get, entry_ids))
        return [Row(_ENTRY + entry.id, entry.revision, b"") for entry in found]

    def site_row(self, site: CrawledSite) -> Row:
        return Row(_SITE + site.url, site.revision, site.body)

    def site_removal(self, site: CrawledSite) -> list[Row]:
        return [Row(_SITE + site.url, site.revision, b""), *self.removals(*site.entries.values())]

    async def close(self) -> None:
        for work in self._running:
            work.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        await self._store.close()

    def _settle(self, work: asyncio.Task[None]) -> None:
        self._running.discard(work)
        if not work.cancelled():
            work.exception()  # whoever still waits is told, and otherwise the next reader meets it again

    async def _read_changes(self) -> None:
        while True:
            forgotten, rows = await self._store.changes(self._revision, _PAGE)
            if self._revision and forgotten > max(self._revision, self._forgotten):
                log.warning("This process fell far behind the catalogue, and reads it again.")
                for entry_id in list(self.directory.entries):
                    self.directory.remove(entry_id)
                self.sites.clear()
                self._revision = 0
                continue
            self._forgotten = forgotten
            if rows:
                await self._apply(rows)
            if len(rows) < _PAGE:
                return

    async def _apply(self, rows: list[Row]) -> None:
        described = []
        for row in rows:
            name = row.key.partition(":")[2]
            if row.key.startswith(_SITE) and row.body:
                self.sites[name] = CrawledSite.read(row.body, row.revision)
            elif row.key.startswith(_SITE):
                self.sites.pop(name, None)
            elif row.body:
                content = jsontext.loads(row.body)
                described.append(
                    (CatalogueEntry.of(content, row.body, row.revision), content["record"], row.vectors)
                )
            else:
                self.directory.remove(name)
        made = await self.directory.put(described) if described else {}
        self._revision = rows[-1].revision
        if made:
            entries = (self.directory.entries[entry_id] for entry_id in made)
            await self._store.keep_vectors(
                [Row(_ENTRY + one.id, one.revision, b"", made[one.id]) for one in entries]
            )

    def _out_of_reach(self, error: CatalogueError) -> Problem:
        if not self.failing:
            log.error("The catalogue's store cannot be reached: %s", error)
        self.failing = True
        return unavailable("The catalogue's store cannot be reached just now.")
