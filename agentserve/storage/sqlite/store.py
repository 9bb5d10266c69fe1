"""`Store` on SQLite. Reads run on the loop: with a write-ahead log, they wait for no writer."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import math
import os
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any

import orjson

from agentserve.core.system.background import Background, TaskSet, cancel_and_wait
from agentserve.storage.contract import (
    ANY,
    LOG_BYTES_READ,
    VALUE,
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
from agentserve.storage.sqlite import appending, remnants, schema
from agentserve.storage.sqlite.counters import SqliteCounters
from agentserve.storage.sqlite.files import connect
from agentserve.storage.sqlite.group_commit import Effect, GroupCommit
from agentserve.storage.sqlite.presence import LockPresence
from agentserve.storage.sqlite.space import Space

log = logging.getLogger("agentserve")

_POLL_SECONDS = 0.02
_CHANGES_KEPT = 2000
_PAGE = 500
_EXPIRED_AT_ONCE = 50_000
_PURGE_TRIES = 20
_MARGIN = 64 * 1024  # beyond what was refused, for its indexes, so that the next like it does fit
_RECORDS = "SELECT kind, id, revision, body, indexes, expires FROM"
_ONE = "WHERE kind = ? AND id = ?"
_LIVE = "coalesce(expires > ?, true)"
# With nothing to abort on, SQLite keeps no journal of a statement.
_CREATE = (
    "INSERT OR IGNORE INTO records (kind, id, revision, body, indexes, expires) VALUES (?, ?, ?, ?, ?, ?)"
)
_UPDATE = f"""UPDATE OR IGNORE records SET revision = ?3, body = ?4, indexes = ?5, expires = ?6
    WHERE kind = ?1 AND id = ?2 AND ?7 IN (revision, {ANY}) AND {_LIVE}"""


class SqliteStore(Store):
    product = "SQLite"

    def __init__(self, path: Path, old_catalogue: Path | None = None) -> None:
        super().__init__()
        self.path = path.absolute()
        self.presence = LockPresence(self.path)
        self.old_catalogue = old_catalogue and old_catalogue.absolute()
        self._refused = 0  # the bytes of the largest write that has found no room since `tidy` found some
        self._name = os.urandom(8)  # marks this process's rows in `changes`
        self._written: set[tuple[str, str]] = set()  # in the transaction that is open
        self._purges = TaskSet()
        self._purging = asyncio.Lock()
        self._next_purge: asyncio.Task[StoreError | None] | None = None  # one that has not begun

    def __str__(self) -> str:
        return str(self.path)

    async def survey(self) -> Survey:
        return await asyncio.to_thread(schema.survey, self.path, self.old_catalogue)

    async def open(self) -> None:
        await asyncio.to_thread(schema.prepare, self.path, self.old_catalogue)
        self._reader = connect(self.path)
        self._space = Space(self.path, db := connect(self.path))
        self._writer = GroupCommit(db, schema.MIGRATIONS, self._announce, self._space)
        [(latest,)] = self._read("SELECT coalesce(max(number), 0) FROM changes")
        self._following = Background()
        self._following.start(self._follow(latest))

    async def close(self) -> None:
        await self.presence.stop()
        await self._following.stop()
        await cancel_and_wait([*self._purges])
        self._reader.close()
        await self._writer.close()

    async def write(self, *writes: Write) -> bool:
        def apply(db: sqlite3.Connection) -> bool:
            # The first checks its own revision, which saves most writes a statement.
            if not (all(_holds(db, one) for one in writes[1:]) and all(_apply(db, one) for one in writes)):
                return False
            self._written.update(write.record[:2] for write in writes if write.record.kind != VALUE)
            return True

        try:
            return await self._writer.write(apply, _effect(writes))
        except StoreFull:
            self._refused = max(self._refused, sum(write.added_bytes() for write in writes))
            raise
        except (StoreError, asyncio.CancelledError):
            self._in_doubt.add(write.record[:2] for write in writes)
            raise

    async def append(self, kind: str, appends: Sequence[Append]) -> list[bool]:
        def apply(db: sqlite3.Connection) -> list[bool]:
            self._written.update([(kind, one.id) for one in appends])
            return appending.apply(db, kind, appends)

        try:
            return await self._writer.write(apply)
        except (StoreError, asyncio.CancelledError):
            self._in_doubt.add((kind, one.id) for one in appends)
            raise

    async def get(self, kind: str, id: str) -> Record | None:
        found = self._records(f"records {_ONE} AND {_LIVE}", kind, id, time.time())
        return found[0] if found else None

    async def find(self, kind: str, index: str, before: str | None, limit: int) -> list[Record]:
        listed = "listings CROSS JOIN records USING (kind, id) WHERE kind = ? AND name = ? AND at = 0"
        below = b"" if before is None else before  # any text sorts below a blob
        query = f"{listed} AND id < ? AND {_LIVE} ORDER BY id DESC LIMIT ?"
        return self._records(query, kind, index, below, time.time(), limit)

    async def due(
        self, kind: str, index: str, until: float, limit: int, since: float = -math.inf
    ) -> list[str]:
        query = "SELECT id FROM listings WHERE kind = ? AND name = ? AND at BETWEEN ? AND ? ORDER BY at, id LIMIT ?"
        return [id for (id,) in self._read(query, kind, index, since, until, limit)]

    async def count(self, kind: str, index: str) -> int:
        return int(self._read("SELECT count(*) FROM listings WHERE kind = ? AND name = ?", kind, index)[0][0])

    async def sizes(self, kind: str, group: str) -> dict[str, int]:
        query = "SELECT name, count(*) FROM listings WHERE kind = ? AND name > ? AND name < ? GROUP BY name"
        return dict(self._read(query, kind, group + "/", group + "0"))  # the character after the slash

    async def log(self, kind: str, id: str, after: int, limit: int) -> list[Logged]:
        query = f"SELECT seq, item, data, at FROM logs {_ONE} AND seq > ? AND seq <= ? ORDER BY seq"
        found, size = [], 0
        try:
            with contextlib.closing(self._reader.execute(query, (kind, id, after, after + limit))) as rows:
                for row in rows:
                    found.append(Logged(*row))
                    if (size := size + len(row[2])) >= LOG_BYTES_READ:
                        break
        except sqlite3.Error as error:
            raise StoreError(str(error)) from error
        return found if found and found[0].seq == after + 1 else []

    async def entry(self, kind: str, id: str, name: str) -> bytes | None:
        rows = self._read(f"SELECT value FROM entries {_ONE} AND name = ?", kind, id, name)
        return rows[0][0] if rows else None

    async def entries(self, kind: str, id: str, prefix: str) -> dict[str, bytes]:
        query = f"SELECT name, value FROM entries {_ONE} AND name >= ? AND name < ?"
        return dict(self._read(query, kind, id, prefix, prefix + "\U0010ffff"))

    async def scan(self, kind: str) -> AsyncIterator[Record]:
        query, start = f"records WHERE kind = ? AND id >= ? AND {_LIVE} ORDER BY id LIMIT {_PAGE}", ""
        while page := self._records(query, kind, start, time.time()):
            for record in page:
                yield record
            start = page[-1].id + "\0"
            await asyncio.sleep(0)

    async def scan_keys(self) -> AsyncIterator[tuple[str, str]]:
        query = f"SELECT kind, id FROM records WHERE (kind, id) > (?, ?) AND {_LIVE} ORDER BY kind, id LIMIT {_PAGE}"
        page = [("", "")]
        while page := self._read(query, *page[-1], time.time()):
            for key in page:
                yield key
            await asyncio.sleep(0)

    async def outline(self, kind: str, id: str) -> Outline:
        [(first,)] = self._read(f"SELECT min(seq) FROM logs {_ONE}", kind, id)
        names = self._read(f"SELECT name FROM entries {_ONE} ORDER BY name", kind, id)
        return Outline((first or 1) - 1, [name for (name,) in names])

    async def now(self) -> float:
        return time.time()

    async def tidy(self) -> None:
        def probe(db: sqlite3.Connection) -> None:
            self._space.reclaim()  # another program may have taken the spare room, and left again
            size = min(self._refused, self._space.reserve) + _MARGIN
            added = db.execute("INSERT INTO changes (writer, records) VALUES (zeroblob(?), '[]')", (size,))
            self._space.check(new_records=True)
            db.execute("UPDATE changes SET writer = ? WHERE number = ?", (self._name, added.lastrowid))

        await self._erase_expired()
        await self._writer.write(probe)
        self._refused = 0

    async def purge(self) -> None:
        """It reads the whole file, so callers share one, and it goes on if they leave."""
        self._next_purge = self._next_purge or self._purges.spawn(self._purge())
        if (error := await asyncio.shield(self._next_purge)) is not None:
            raise error

    def counters(self, folder: Callable[[], Path]) -> SqliteCounters:
        return SqliteCounters(folder() / "rate-limits.db")

    async def _erase_expired(self) -> None:
        batch = _EXPIRED_AT_ONCE

        def erase(db: sqlite3.Connection) -> int:
            expired = "SELECT rowid FROM records WHERE expires <= ? LIMIT ?"
            erased = db.execute(f"DELETE FROM records WHERE rowid IN ({expired})", (time.time(), batch))
            db.execute(
                f"DELETE FROM changes WHERE number < (SELECT max(number) FROM changes) - {_CHANGES_KEPT}"
            )
            return erased.rowcount

        while True:
            try:
                if await self._writer.write(erase, "erases") < batch:
                    break
            except StoreFull:  # the zeros for that many do not fit in the WAL
                if not (batch := batch // 32):
                    raise

    async def _purge(self) -> StoreError | None:
        async with self._purging:
            self._next_purge = None
            try:
                await self._erase_expired()
                [(size,)] = self._read(
                    "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
                )
                for start in range(0, size, remnants.SLICE):
                    await self._purge_step(
                        functools.partial(remnants.clear_slice, path=self.path, start=start)
                    )
                await self._purge_step(self._empty_wal)
            except StoreError as error:
                log.warning("Copies of erased records could not be overwritten in %s (%s).", self.path, error)
                return error
            return None

    async def _purge_step(self, step: Callable[[sqlite3.Connection], bool]) -> None:
        for _ in range(_PURGE_TRIES):
            began = time.monotonic()
            done = await self._writer.write(step, "purges")
            await asyncio.sleep(min(time.monotonic() - began, 1))  # for the other processes' writes
            if done:
                return
        raise StoreError("another program, such as a backup, keeps reading it")

    def _empty_wal(self, db: sqlite3.Connection) -> bool:
        emptied = remnants.empty_wal(self.path)
        self._space.reclaim()  # the WAL's room was part of what is held for an erase
        return emptied

    def _records(self, source: str, *values: Any) -> list[Record]:
        return [
            Record(kind, id, revision, body, orjson.loads(indexes), expires)
            for kind, id, revision, body, indexes, expires in self._read(f"{_RECORDS} {source}", *values)
        ]

    def _read(self, query: str, *values: Any) -> list[Any]:
        try:
            return self._reader.execute(query, values).fetchall()
        except sqlite3.Error as error:
            raise StoreError(str(error)) from error

    def _announce(self, db: sqlite3.Connection) -> None:
        if self._written:
            records, self._written = orjson.dumps(list(self._written)).decode(), set()
            db.execute("INSERT INTO changes (writer, records) VALUES (?, ?)", (self._name, records))

    async def _follow(self, seen: int) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with contextlib.suppress(StoreError):
                for number, writer, records in self._read("SELECT * FROM changes WHERE number > ?", seen):
                    if number != seen + 1:
                        self.missed_changes()
                    seen = number
                    for kind, id in orjson.loads(records) if writer != self._name or self._in_doubt else ():
                        if writer != self._name or (kind, id) in self._in_doubt:
                            self._changed(kind, id)


def _effect(writes: Sequence[Write]) -> Effect:
    if any(write.creates for write in writes):
        return "creates"
    return "erases" if all(write.delete for write in writes) else "changes"


def _holds(db: sqlite3.Connection, write: Write) -> bool:
    key = write.record[:2]
    revision, expires = db.execute(f"SELECT revision, expires FROM records {_ONE}", key).fetchone() or (
        None,
        None,
    )
    if expires is not None and expires <= time.time():  # its successor must not inherit its log
        db.execute(f"DELETE FROM records {_ONE}", key)
        revision = None
    return write.expected in (ANY, revision)


def _apply(db: sqlite3.Connection, write: Write) -> bool:
    record, key, expected = write.record, write.record[:2], write.expected
    if write.delete:
        return _holds(db, write) and bool(db.execute(f"DELETE FROM records {_ONE}", key))
    row = (*record[:4], record.indexes_json(), record.expires)
    usual = (_CREATE, row) if expected is None else (_UPDATE, (*row, expected, time.time()))
    if not (db.execute(*usual).rowcount or (_holds(db, write) and db.execute(_CREATE, row).rowcount)):
        return False
    if write.cut_after is not None:
        db.execute(f"DELETE FROM logs {_ONE} AND seq > ?", (*key, write.cut_after))
    for item in write.append:
        db.execute(
            "INSERT INTO logs (kind, id, seq, item, data, at) VALUES (?, ?, ?, ?, ?, ?)", (*key, *item)
        )
    if write.trim:
        db.execute(f"DELETE FROM logs {_ONE} AND seq <= ?", (*key, write.trim))
    for name, value in write.entries.items():
        if value is None:
            db.execute(f"DELETE FROM entries {_ONE} AND name = ?", (*key, name))
        else:
            db.execute("REPLACE INTO entries VALUES (?, ?, ?, ?)", (*key, name, value))
    return True
