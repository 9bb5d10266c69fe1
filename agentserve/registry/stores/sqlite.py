"""A catalogue in one SQLite file, which the workers of one machine share."""

from __future__ import annotations

import asyncio
import os
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from agentserve.core.problems import SetupError
from agentserve.registry.stores import DELETIONS_KEPT, CatalogueError, Row
from agentserve.storage.sqlite.files import connect, prepare_file, require_format

T = TypeVar("T")

MIGRATIONS = [
    """
    CREATE TABLE rows (revision INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT NOT NULL UNIQUE,
        body BLOB NOT NULL, vectors BLOB NOT NULL);
    CREATE INDEX rows_deleted ON rows (revision) WHERE body = x'';
    CREATE TABLE facts (secret BLOB NOT NULL, forgotten INTEGER NOT NULL)
    """,
]


class SqliteCatalogue:
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        # Two lanes, so that a search never waits for a flush to disk.
        self._reading, self._writing = _Lane(self._path), _Lane(self._path)

    async def open(self) -> bytes:
        def secret(db: sqlite3.Connection) -> bytes:
            db.execute(
                "INSERT INTO facts SELECT ?, 0 WHERE NOT EXISTS (SELECT 1 FROM facts)", [os.urandom(64)]
            )
            return bytes(db.execute("SELECT secret FROM facts").fetchone()[0])

        remedy = "Choose another --store or --state-dir."
        await asyncio.to_thread(prepare_file, self._path, b"agsc", MIGRATIONS, "The catalogue", remedy)
        try:
            return await self._writing.run(secret, "BEGIN IMMEDIATE")
        except CatalogueError as error:
            raise SetupError(f"The catalogue {self._path} cannot be used ({error}). {remedy}") from None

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
                require_format(db, MIGRATIONS)
                return work(db)

        try:
            return await asyncio.wrap_future(self._thread.submit(in_transaction))
        except sqlite3.Error as error:
            raise CatalogueError(str(error)) from error

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)
        if self._db is not None:
            self._db.close()
