"""Counters that the workers of one machine share, in a file of the state folder."""

from __future__ import annotations

import asyncio
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from limits.storage import Storage
from limits.strategies import FixedWindowRateLimiter

from agentserve.core.problems import SetupError
from agentserve.security.files import locked
from agentserve.security.rate_limits.rules import Claim, Usage

_SCHEMA = """
PRAGMA journal_mode=WAL;
PRAGMA synchronous=NORMAL;
CREATE TABLE IF NOT EXISTS counters (key TEXT PRIMARY KEY, used INTEGER, expires REAL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_expiry ON counters (expires);
"""
_Outcome = tuple[bool, list[Usage]]


class SqliteCounters:
    """Claims that arrive during one transaction share the next, which runs on a thread of its own."""

    def __init__(self, path: Path) -> None:
        try:
            with locked(path.parent):  # switching to WAL does not wait for another process
                path.touch(0o600)
                self._db = sqlite3.connect(path, timeout=10, isolation_level=None, check_same_thread=False)
                self._db.executescript(_SCHEMA)
        except (sqlite3.Error, OSError) as error:
            raise SetupError(
                f"{path} cannot be used ({error}). Remove it to start the counts afresh."
            ) from None
        self._storage = _Storage(self._db)
        self._limiter = FixedWindowRateLimiter(self._storage)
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
            now = self._storage.now = time.time()
            self._db.execute("DELETE FROM counters WHERE expires <= ?", (now,))
            return [self._take(claims, spend) for claims, spend in batch]

    def _take(self, claims: list[Claim], spend: bool) -> _Outcome:
        limiter = self._limiter
        room = all(limiter.test(*claim) for claim in claims)
        if room and spend:
            for claim in claims:
                limiter.hit(*claim)
        return room, [self._storage.usage(item.key_for(key)) for item, key in claims]


class _Storage(Storage):
    """Used inside a transaction that has already deleted the windows that ended."""

    STORAGE_SCHEME = None

    def __init__(self, db: sqlite3.Connection) -> None:
        super().__init__()
        self.now = 0.0
        self._db = db

    @property
    def base_exceptions(self) -> type[Exception]:
        return sqlite3.Error

    def usage(self, key: str) -> Usage:
        row = self._db.execute("SELECT used, expires FROM counters WHERE key = ?", (key,)).fetchone()
        return Usage(row[0], row[1] - self.now) if row else Usage(0, 0)

    def incr(self, key: str, expiry: int, amount: int = 1) -> int:
        self._db.execute(
            "INSERT INTO counters VALUES (?, ?, ?) ON CONFLICT (key) DO UPDATE SET used = used + excluded.used",
            (key, amount, self.now + expiry),
        )
        return self.get(key)

    def get(self, key: str) -> int:
        return self.usage(key).used

    def get_expiry(self, key: str) -> float:
        return self.now + self.usage(key).seconds_left

    def check(self) -> bool:
        return bool(self._db.execute("SELECT 1").fetchone())

    def reset(self) -> int:
        return self._db.execute("DELETE FROM counters").rowcount

    def clear(self, key: str) -> None:
        self._db.execute("DELETE FROM counters WHERE key = ?", (key,))
