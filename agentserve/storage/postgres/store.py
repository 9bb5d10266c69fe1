"""`Store` on PostgreSQL. Each read, and each batch of writes, is one call of a function in schema.sql."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any

from agentserve.core.system.background import Background
from agentserve.storage.contract import (
    ANY,
    FORMAT,
    LOG_BYTES_READ,
    Append,
    Logged,
    Outline,
    Record,
    Store,
    StoreError,
    StoreFull,
    Survey,
    Write,
)
from agentserve.storage.heartbeat import HeartbeatPresence
from agentserve.storage.postgres.batches import Batcher
from agentserve.storage.postgres.changes import KEPT_SECONDS, Changes
from agentserve.storage.postgres.connection import PATIENCE, Pool
from agentserve.storage.postgres.counters import PostgresCounters
from agentserve.storage.postgres.layout import (
    LONGEST_KEY,
    append_columns_of,
    columns_of,
    end_of,
    id_of,
    key_of,
    record_of,
)
from agentserve.storage.postgres.location import Location
from agentserve.storage.postgres.startup import prepare, survey

_WRITTEN, _LOCKED = 1, 2  # outcomes of the function `write`
_PAGE = 500
_LARGEST_PROBE = 1024 * 1024
_SLOWEST_BYTES_A_SECOND = 1024 * 1024
_VACUUM_SECONDS = 600.0
_CLOSING_SECONDS = 1.0
_LAST = "\x7f"  # sorts above all that is in the name of an index or an entry


class PostgresStore(Store):
    product = "PostgreSQL"
    replicated = True

    def __init__(self, url: str) -> None:
        super().__init__()
        self.location = Location.parse(url)
        self.presence = self._heartbeat = HeartbeatPresence(
            "agentserve.storage.postgres.heartbeat", {"url": url}, self._is_running
        )
        self._pool = Pool(self.location)
        self._changes = Changes(
            self._pool, self.location.schema, self._heard, self.missed_changes, self._in_doubt
        )
        self._following = Background()
        self._reads: Batcher[bytes, Any] = Batcher(self._read)
        self._writes = Batcher(functools.partial(self._commit, waits=False))
        # A write whose row is locked, as by another replica's claim of the task, waits apart from the rest.
        self._contended = Batcher(functools.partial(self._commit, waits=True))
        self._purges: Batcher[None, None] = Batcher(self._vacuum)
        self._refused = 0  # the bytes of the largest write that has found no room since `tidy` found some
        self._offset = time.time() - time.monotonic()  # of the database's clock from the monotonic one

    def __str__(self) -> str:
        return f"{self.location}?schema={self.location.schema}"

    async def survey(self) -> Survey:
        return await survey(self.location)

    async def open(self) -> None:
        pooled = await prepare(where := self.location)
        self._pool.prepares = not pooled
        with contextlib.suppress(StoreError):
            await self.now()
        if where.direct is not None:
            self._following.start(self._changes.listen_or_poll(where.direct))
        else:
            self._following.start(self._changes.poll() if pooled else self._changes.listen(where))

    async def close(self) -> None:
        await self.presence.stop()
        if self._heartbeat.was_started:  # or the store would seem to be in use for another lease
            with contextlib.suppress(StoreError, TimeoutError):
                async with asyncio.timeout(_CLOSING_SECONDS):
                    await self._pool.call("beat", self.presence.name, 0.0)
        await self._following.stop()
        await self._writes.wait(_CLOSING_SECONDS)
        await self._pool.close()
        for batcher in (self._reads, self._writes, self._contended, self._purges):
            await batcher.wait()

    async def write(self, *writes: Write) -> bool:
        if not writes:
            return True
        request = {key_of(*write.record[:2]): write for write in writes}
        size = sum(write.added_bytes() for write in writes)
        if any(write.record.kind in self.watchers for write in writes):
            self._changes.expect_more()
        try:
            if (outcome := await self._writes.submit(request, request, size)) == _LOCKED:
                outcome = await self._contended.submit(request, request, size)
        except StoreFull:
            self._refused = max(self._refused, size)
            raise
        except (StoreError, asyncio.CancelledError):
            self._in_doubt.add(write.record[:2] for write in writes)
            raise
        return outcome == _WRITTEN

    async def append(self, kind: str, appends: Sequence[Append]) -> list[bool]:
        records = [(kind, one.id) for one in appends]
        size = sum(len(item.data) for one in appends for item in one.items)
        header = (FORMAT, self.location.schema, self._changes.notices(records))
        if kind in self.watchers:
            self._changes.expect_more()
        try:
            [(places,)] = await self._pool.call(
                "append", *header, *append_columns_of(kind, appends), seconds=_patience_for(size)
            )
        except (StoreError, asyncio.CancelledError):
            self._in_doubt.add(records)
            raise
        made = set(places)
        return [place in made for place in range(1, len(appends) + 1)]

    async def get(self, kind: str, id: str) -> Record | None:
        row = await self._reads.submit(key_of(kind, id))
        return None if row is None else record_of(kind, row)

    async def get_many(self, kind: str, ids: Sequence[str]) -> list[Record]:
        rows = await self._read([key_of(kind, id) for id in ids]) if ids else []
        return [record_of(kind, row) for row in rows if row is not None]

    async def find(self, kind: str, index: str, before: str | None, limit: int) -> list[Record]:
        below = end_of(kind) if before is None else key_of(kind, before)
        return [
            record_of(kind, row) for row in await self._pool.call("find", f"{kind} {index}", below, limit)
        ]

    async def due(
        self, kind: str, index: str, until: float, limit: int, since: float = -math.inf
    ) -> list[str]:
        rows = await self._pool.call("due", f"{kind} {index}", since, until, limit, LONGEST_KEY)
        return [id_of(*row) for row in rows]

    async def count(self, kind: str, index: str) -> int:
        name = f"{kind} {index}"
        return sum(size for _, size in await self._pool.call("sizes", name, name))

    async def sizes(self, kind: str, group: str) -> dict[str, int]:
        rows = await self._pool.call("sizes", f"{kind} {group}/", f"{kind} {group}/{_LAST}")
        return {name.partition(" ")[2]: size for name, size in rows}

    async def log(self, kind: str, id: str, after: int, limit: int) -> list[Logged]:
        rows = await self._pool.call("read_log", key_of(kind, id), after, limit, LOG_BYTES_READ)
        return [Logged(seq, item, data, at) for _, seq, item, at, data in rows]

    async def entry(self, kind: str, id: str, name: str) -> bytes | None:
        rows = await self._pool.call("read_entries", key_of(kind, id), name, name)
        return rows[0][1] if rows else None

    async def entries(self, kind: str, id: str, prefix: str) -> dict[str, bytes]:
        return dict(await self._pool.call("read_entries", key_of(kind, id), prefix, prefix + _LAST))

    async def scan(self, kind: str) -> AsyncIterator[Record]:
        above = kind.encode()
        while page := await self._pool.call("scan", above, end_of(kind), _PAGE):
            for row in page:
                yield record_of(kind, row)
            above = page[-1][0]

    async def scan_keys(self) -> AsyncIterator[tuple[str, str]]:
        above = b""
        while page := await self._pool.call("scan_keys", above, _PAGE):
            for key, long_id in page:
                yield key.partition(b" ")[0].decode(), id_of(key, long_id)
            above = page[-1][0]

    async def outline(self, kind: str, id: str) -> Outline:
        [(trimmed, names)] = await self._pool.call("outline", key_of(kind, id))
        return Outline(trimmed, names)

    async def now(self) -> float:
        asked = time.monotonic()
        now: float = (await self._pool.call("clock"))[0][0]
        # Moved only as far as this answer proves it wrong, so a slow one does not shake the clock.
        self._offset = min(max(self._offset, now - time.monotonic()), now - asked)
        return now

    def clock(self) -> float:
        return time.monotonic() + self._offset

    async def tidy(self) -> None:
        await self._expire()
        body = os.urandom(min(self._refused, _LARGEST_PROBE))  # which cannot be compressed
        try:
            await self.write(Write(Record.value("probe", body, expires=1), ANY))
        except StoreFull:
            await self._purges.submit(None)  # what has been deleted is room only once it is vacuumed
            await self.write(Write(Record.value("probe", body, expires=1), ANY))
        self._refused = 0

    async def purge(self) -> None:
        """VACUUM frees deleted rows to be overwritten. The write-ahead log and backups are out of our reach."""
        await self._purges.submit(None)

    def counters(self, folder: Callable[[], Path]) -> PostgresCounters:
        return PostgresCounters(self._pool)

    async def _read(self, keys: list[bytes]) -> list[Any]:
        found = {row[0]: row for row in await self._pool.call("read", keys)}
        return [found.get(key) for key in keys]

    async def _commit(self, requests: list[dict[bytes, Write]], waits: bool) -> list[int]:
        writes = [write for request in requests for write in request.values()]
        notices = self._changes.notices(write.record[:2] for write in writes)
        seconds = _patience_for(sum(write.added_bytes() for write in writes))
        header = (FORMAT, self.location.schema, notices, waits, len(requests))
        [(outcomes,)] = await self._pool.call("write", *header, *columns_of(requests), seconds=seconds)
        return list(outcomes)

    async def _expire(self) -> None:
        while (await self._pool.call("expire", FORMAT, _PAGE, KEPT_SECONDS))[0][0] == _PAGE:
            pass

    async def _vacuum(self, callers: list[None]) -> list[None]:
        await self._expire()
        tables = ", ".join(
            f'"{self.location.schema}".{table}'
            for table in ("records", "listings", "logs", "entries", "changes")
        )
        # Giving pages back to the system would lock the table. One that autovacuum is at is left to it.
        await self._pool.fetch(f"VACUUM (SKIP_LOCKED, TRUNCATE false) {tables}", seconds=_VACUUM_SECONDS)
        return callers

    async def _is_running(self, name: str) -> bool:
        return bool((await self._pool.call("is_running", name))[0][0])

    def _heard(self, kind: str, id: str | None) -> None:
        if watcher := self.watchers.get(kind):
            self._changes.expect_more()
            watcher(id)


def _patience_for(size: int) -> float:
    return PATIENCE + size / _SLOWEST_BYTES_A_SECOND
