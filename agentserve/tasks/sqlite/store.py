"""`Store` on SQLite. Reads run on the loop: with a write-ahead log, they wait for no writer."""

from __future__ import annotations

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agentserve.core.background import Background
from agentserve.storage.sqlite.files import connect
from agentserve.tasks.record import Index, Logged, Task
from agentserve.tasks.sqlite import schema
from agentserve.tasks.sqlite.writer import GroupCommit
from agentserve.tasks.store import Change, StoreError, Swap, read_task

_POLL_SECONDS = 0.02
_MOST_BYTES_READ = 1024 * 1024
_CHANGES_KEPT = 2000
_GET = "SELECT value FROM keys WHERE key = ? AND (expires IS NULL OR expires > ?)"
_INSERT = """INSERT OR IGNORE INTO tasks (queued, timer, webhook, record, revision, id, owner)
    VALUES (?, ?, ?, ?, ?, ?, ?)"""
_UPDATE = """UPDATE tasks SET queued = ?, timer = ?, webhook = ?, record = ?, revision = ?
    WHERE id = ? AND revision = ?"""


class SqliteStore:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    async def open(self, changed: Callable[[str | None], None]) -> None:
        await asyncio.to_thread(schema.prepare, self.path)
        self._reader = connect(self.path)
        self._writer = GroupCommit(connect(self.path))
        [(latest,)] = self._read("SELECT coalesce(max(number), 0) FROM changes")
        self._following = Background()
        self._following.start(self._follow(latest, changed))

    async def close(self) -> None:
        await self._following.stop()
        self._reader.close()
        await self._writer.close()

    async def write(self, change: Change) -> bool:
        task, swap = change.task, change.swap
        creates = task.revision == 1
        last = (task.owner or None) if creates else task.revision - 1
        row = (*task.schedule(), task.encode(), task.revision, task.id, last)
        events = [(task.id, event.seq, event.kind, event.at, event.data) for event in change.events]
        entries = [(task.id, name, value) for name, value in change.entries.items()]

        def apply(db: sqlite3.Connection) -> bool:
            if (swap and not _holds(db, swap)) or not db.execute(
                _INSERT if creates else _UPDATE, row
            ).rowcount:
                return False
            if events:
                db.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", events)
            if entries:
                db.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", entries)
            return swap is None or _put(db, swap)

        return await self._writer.write(apply, task.id)

    async def erase(self, task_id: str) -> None:
        def apply(db: sqlite3.Connection) -> bool:
            db.execute("DELETE FROM tasks WHERE id = ?", (task_id,))
            db.execute("DELETE FROM events WHERE task = ?", (task_id,))
            db.execute("DELETE FROM entries WHERE task = ?", (task_id,))
            return True

        await self._writer.write(apply, task_id)

    async def load(self, task_id: str) -> Task | None:
        rows = self._read("SELECT record FROM tasks WHERE id = ?", task_id)
        return read_task(rows[0][0]) if rows else None

    async def events(self, task_id: str, after: int, limit: int) -> list[Logged]:
        query = "SELECT seq, kind, data, at FROM events WHERE task = ? AND seq > ? ORDER BY seq LIMIT ?"
        found, size = [], 0
        try:
            with contextlib.closing(self._reader.execute(query, (task_id, after, limit))) as rows:
                for row in rows:
                    found.append(Logged(*row))
                    if (size := size + len(row[2])) > _MOST_BYTES_READ:
                        break
        except sqlite3.Error as error:
            raise StoreError(str(error)) from error
        return found

    async def entry(self, task_id: str, name: str) -> bytes | None:
        rows = self._read("SELECT value FROM entries WHERE task = ? AND name = ?", task_id, name)
        return rows[0][0] if rows else None

    async def entries(self, task_id: str, prefix: str) -> dict[str, bytes]:
        query = "SELECT name, value FROM entries WHERE task = ? AND name >= ? AND name < ?"
        return dict(self._read(query, task_id, prefix, prefix + "\U0010ffff"))

    async def owned(self, owner: str, before: str | None, limit: int) -> list[Task]:
        query = "SELECT record FROM tasks WHERE owner = ? AND id < ? ORDER BY id DESC LIMIT ?"
        return [read_task(record) for (record,) in self._read(query, owner, before or "~", limit)]

    async def due(self, index: Index, until: float, limit: int) -> list[str]:
        query = f"SELECT id FROM tasks WHERE {index} <= ? ORDER BY {index} LIMIT ?"
        return [task_id for (task_id,) in self._read(query, until, limit)]

    async def count(self, index: Index) -> int:
        return int(self._read(f"SELECT count(*) FROM tasks WHERE {index} IS NOT NULL")[0][0])

    async def get(self, key: str) -> bytes | None:
        rows = self._read(_GET, key, time.time())
        return rows[0][0] if rows else None

    async def swap(self, swap: Swap) -> bool:
        return await self._writer.write(lambda db: _holds(db, swap) and _put(db, swap), None)

    async def tidy(self) -> None:
        def apply(db: sqlite3.Connection) -> bool:
            expired = "SELECT rowid FROM keys WHERE expires <= ? LIMIT 50000"
            db.execute(f"DELETE FROM keys WHERE rowid IN ({expired})", (time.time(),))
            db.execute(
                "DELETE FROM changes WHERE number < (SELECT max(number) FROM changes) - ?", (_CHANGES_KEPT,)
            )
            db.execute("INSERT INTO changes (writer, tasks) VALUES (?, '')", (self._writer.name,))
            return True

        await self._writer.write(apply, None)

    def _read(self, query: str, *values: Any) -> list[Any]:
        try:
            return self._reader.execute(query, values).fetchall()
        except sqlite3.Error as error:
            raise StoreError(str(error)) from error

    async def _follow(self, seen: int, changed: Callable[[str | None], None]) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with contextlib.suppress(StoreError):
                for number, writer, tasks in self._read("SELECT * FROM changes WHERE number > ?", seen):
                    if number != seen + 1:
                        changed(None)
                    seen = number
                    for task_id in tasks.split() if writer != self._writer.name else ():
                        changed(task_id)


def _holds(db: sqlite3.Connection, swap: Swap) -> bool:
    rows = db.execute(_GET, (swap.key, time.time())).fetchall()
    return (rows[0][0] if rows else None) == swap.expected


def _put(db: sqlite3.Connection, swap: Swap) -> bool:
    if swap.value is None:
        db.execute("DELETE FROM keys WHERE key = ?", (swap.key,))
    else:
        db.execute("INSERT OR REPLACE INTO keys VALUES (?, ?, ?)", (swap.key, swap.expires, swap.value))
    return True
