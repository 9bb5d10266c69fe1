"""Counters that the workers of one machine share, in a file of the state folder."""

from __future__ import annotations

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from agentserve.security.rate_limits.rules import Claim, Usage
from agentserve.storage.sqlite.files import connect, prepare_file, require_format

MIGRATIONS = [
    """
    CREATE TABLE counters (key TEXT PRIMARY KEY, used INTEGER, expires REAL) WITHOUT ROWID;
    CREATE INDEX by_expiry ON counters (expires)
    """,
]
_COUNT = "INSERT INTO counters VALUES (?, 1, ?) ON CONFLICT (key) DO UPDATE SET used = used + 1"

_Outcome = tuple[bool, list[Usage]]


class SqliteCounters:
    """Claims that arrive during one transaction share the next, which runs on a thread of its own."""

    def __init__(self, path: Path) -> None:
        prepare_file(
            path, b"agsl", MIGRATIONS, "The rate limit file", "Remove it to start the counts afresh."
        )
        self._db = connect(path)
        self._db.execute("PRAGMA synchronous = NORMAL")  # a count is not worth a flush to disk
        self._thread = ThreadPoolExecutor(1, "agentserve-limits")
        # One entry for each waiting call, so max_calls bounds it.
        self._waiting: dict[asyncio.Future[_Outcome], tuple[list[Claim], bool]] = {}
        self._writer: asyncio.Task[None] | None = None

    async def take(self, claims: list[Claim], spend: bool) -> _Outcome:
        outcome: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
        self._waiting[outcome] = (claims, spend)
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write())
        try:
            return await outcome
        finally:
            self._waiting.pop(outcome, None)

    async def close(self) -> None:
        if self._writer is not None:
            await self._writer
        await asyncio.wrap_future(self._thread.submit(self._db.close))
        self._thread.shutdown()

    async def _write(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, {}
            work = asyncio.wrap_future(self._thread.submit(self._transact, list(batch.values())))
            await asyncio.wait([work])
            for position, outcome in enumerate(batch):
                if outcome.done():
                    continue
                if error := work.exception():
                    outcome.set_exception(error)
                else:
                    outcome.set_result(work.result()[position])

    def _transact(self, batch: list[tuple[list[Claim], bool]]) -> list[_Outcome]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            require_format(self._db, MIGRATIONS)
            now = time.time()
            self._db.execute("DELETE FROM counters WHERE expires <= ?", (now,))
            return [self._take(claims, spend, now) for claims, spend in batch]

    def _take(self, claims: list[Claim], spend: bool, now: float) -> _Outcome:
        """A window is fixed, and begins with its first use."""
        counters = [(item, item.key_for(key)) for item, key in claims]
        room = all(self._usage(name, now).used < item.amount for item, name in counters)
        if room and spend:
            self._db.executemany(_COUNT, [(name, now + item.get_expiry()) for item, name in counters])
        return room, [self._usage(name, now) for _, name in counters]

    def _usage(self, name: str, now: float) -> Usage:
        row = self._db.execute("SELECT used, expires FROM counters WHERE key = ?", (name,)).fetchone()
        return Usage(row[0], row[1] - now) if row else Usage(0, 0)
