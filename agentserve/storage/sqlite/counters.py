"""Counters that the workers of one machine share, in a file of the state folder."""

from __future__ import annotations

import sqlite3
import time
from pathlib import Path

from agentserve.storage.counters import Claim, Usage
from agentserve.storage.sqlite.files import connect, prepare_file, setting_up
from agentserve.storage.sqlite.group_commit import GroupCommit

MIGRATIONS = [
    """
    CREATE TABLE counters (key TEXT PRIMARY KEY, used INTEGER, expires REAL) WITHOUT ROWID;
    CREATE INDEX by_expiry ON counters (expires)
    """,
]
_COUNT = "INSERT INTO counters VALUES (?, 1, ?) ON CONFLICT (key) DO UPDATE SET used = used + 1"


class SqliteCounters:
    def __init__(self, path: Path) -> None:
        with setting_up(path, "The rate limit file", "Remove it to start the counts afresh."):
            prepare_file(path, b"agsl", MIGRATIONS, "The rate limit file")
        db = connect(path)
        db.execute("PRAGMA synchronous = NORMAL")  # a count is not worth a flush to disk
        self._writer = GroupCommit(db, MIGRATIONS)

    async def take(self, claims: list[Claim], spend: bool) -> tuple[bool, list[Usage]]:
        """A window is fixed, and begins with its first use."""
        counters = [(item, item.key_for(key)) for item, key in claims]

        def apply(db: sqlite3.Connection) -> tuple[bool, list[Usage]]:
            db.execute("DELETE FROM counters WHERE expires <= ?", (now := time.time(),))
            room = all(_usage(db, name, now).used < item.amount for item, name in counters)
            if room and spend:
                db.executemany(_COUNT, [(name, now + item.get_expiry()) for item, name in counters])
            return room, [_usage(db, name, now) for _, name in counters]

        return await self._writer.write(apply)

    async def close(self) -> None:
        await self._writer.close()


def _usage(db: sqlite3.Connection, name: str, now: float) -> Usage:
    row = db.execute("SELECT used, expires FROM counters WHERE key = ?", (name,)).fetchone()
    return Usage(row[0], row[1] - now) if row else Usage(0, 0)
