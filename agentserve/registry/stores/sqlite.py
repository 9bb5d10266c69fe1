"""A catalogue in one SQLite file, which the workers of one machine share."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from agentserve.core.problems import SetupError
from agentserve.registry.stores import DELETIONS_KEPT, FORMAT, CatalogueError, Row, unknown_format
from agentserve.security.files import locked
from agentserve.tasks.sqlite.schema import connect

T = TypeVar("T")

_APPLICATION = int.from_bytes(b"agsc")
_SCHEMA = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE rows (revision INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT NOT NULL UNIQUE,
        body BLOB NOT NULL, vectors BLOB NOT NULL);
    CREATE INDEX rows_deleted ON rows (revision) WHERE body = x'';
    CREATE TABLE facts (secret BLOB NOT NULL, forgotten INTEGER NOT NULL);
    PRAGMA user_version = {FORMAT};
    PRAGMA application_id = {_APPLICATION};
"""


class SqliteCatalogue:
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        # Two lanes, so that a search never waits for a flush to disk.
        self._reading, self._writing = _Lane(self._path), _Lane(self._path)

    async def open(self) -> bytes:
        try:
            return await asyncio.to_thread(self._prepare)
        except (OSError, sqlite3.Error) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise SetupError(
                f"The catalogue {self._path} cannot be used ({reason}). Choose another --store or --state-dir."
            ) from None

    async def changes(self, after: int, limit: int) -> tuple[int, list[Row]]:
        def read(db: sqlite3.Connection) -> tuple[int, list[Row]]:
            query = (
                "SELECT key, revision, body, vectors FROM rows WHERE revision > ? ORDER BY revision LIMIT ?"
            )
            rows = list(map(Row._make, db.execute(query, (after, limit))))
            return db.execute("SELECT forgotten FROM facts").fetchone()[0], rows

        return await self._reading.run(read, "BEGIN")

    async def write(self, rows: Sequence[Row]) -> bool:
        def apply(db: sqlite3.Connection) -> bool:
            for row in rows:
                found = db.execute("SELECT revision FROM rows WHERE key = ? AND body != x''", (row.key,))
                if (found.fetchone() or [0])[0] != row.revision:
                    return False
            values = [(row.key, row.body, row.vectors) for row in rows]
            db.executemany("REPLACE INTO rows (key, body, vectors) VALUES (?, ?, ?)", values)
            oldest = db.execute("SELECT max(revision) FROM rows").fetchone()[0] - DELETIONS_KEPT
            if db.execute("DELETE FROM rows WHERE body = x'' AND revision <= ?", (oldest,)).rowcount:
                db.execute("UPDATE facts SET forgotten = ?", (oldest,))
            return True

        return await self._writing.run(apply, "BEGIN IMMEDIATE")

    async def keep_vectors(self, rows: Sequence[Row]) -> None:
        values = [(row.vectors, row.revision) for row in rows]
        update = "UPDATE rows SET vectors = ? WHERE revision = ?"
        await self._writing.run(lambda db: db.executemany(update, values).close(), "BEGIN IMMEDIATE")

    async def close(self) -> None:
        await self._reading.close()
        await self._writing.close()

    def _prepare(self) -> bytes:
        with locked(self._path.parent):
            with contextlib.suppress(FileExistsError):
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
            with contextlib.closing(connect(self._path)) as db:
                found = db.execute("PRAGMA user_version").fetchone()[0]
                if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                    db.execute("PRAGMA journal_mode = WAL")
                    db.executescript(_SCHEMA)
                    db.execute("INSERT INTO facts VALUES (?, 0)", (os.urandom(64),))
                    db.commit()
                elif db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
                    raise sqlite3.DatabaseError("it is another program's database")
                elif found != FORMAT:
                    raise unknown_format(self._path, found)
                return bytes(db.execute("SELECT secret FROM facts").fetchone()[0])


class _Lane:
    """A connection with a thread of its own."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._db: sqlite3.Connection | None = None
        self._thread = ThreadPoolExecutor(1, "agentserve-catalogue")

    async def run(self, work: Callable[[sqlite3.Connection], T], begin: str) -> T:
        def in_transaction() -> T:
            db = self._db = self._db or connect(self._path)
            db.execute(begin)
            with db:
                return work(db)

        try:
            return await asyncio.wrap_future(self._thread.submit(in_transaction))
        except sqlite3.Error as error:
            raise CatalogueError(str(error)) from error

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)
        if self._db is not None:
            self._db.close()
