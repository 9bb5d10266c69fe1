"""Group commit: the writes that arrive during one flush to disk share the next."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import sqlite3
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from agentserve.storage.contract import StoreError

T = TypeVar("T")

_LARGEST_GROUP = 256


class _Write(NamedTuple):
    apply: Callable[[sqlite3.Connection], Any]
    done: asyncio.Future[Any]


class GroupCommit:
    """Owns a connection and a thread. Each caller waits for its write, which bounds the queue."""

    def __init__(
        self,
        db: sqlite3.Connection,
        migrations: Sequence[str],
        before_commit: Callable[[sqlite3.Connection], None] = lambda db: None,
    ) -> None:
        self._db = db
        self._format = len(migrations)
        self._before_commit = before_commit
        self._loop = asyncio.get_running_loop()
        self._writes: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="agentserve-store", daemon=True)
        self._thread.start()

    def write(self, apply: Callable[[sqlite3.Connection], T]) -> asyncio.Future[T]:
        """Runs `apply` in a transaction, and again if another's failure undoes it. Raises StoreError."""
        if self._closed:
            raise StoreError("the store is closed")
        done = self._loop.create_future()
        self._writes.put(_Write(apply, done))
        return done

    async def close(self) -> None:
        self._closed = True
        self._writes.put(None)
        await asyncio.to_thread(self._thread.join)

    def _work(self) -> None:
        with contextlib.closing(self._db):
            while True:
                taken = [self._writes.get()]
                while len(taken) < _LARGEST_GROUP and not self._writes.empty():
                    taken.append(self._writes.get())
                if group := [write for write in taken if write is not None]:
                    self._loop.call_soon_threadsafe(_report, group, self._commit(group))
                if taken[-1] is None:
                    return

    def _commit(self, group: list[_Write]) -> list[Any]:
        db = self._db
        try:
            db.execute("BEGIN IMMEDIATE")
            # A newer version may migrate the file while this process runs.
            if (found := db.execute("PRAGMA user_version").fetchone()[0]) != self._format:
                raise sqlite3.DatabaseError(f"another version has moved the file to format {found}")
            outcomes = [write.apply(db) for write in group]
            self._before_commit(db)
            db.execute("COMMIT")
        except Exception as error:
            begun = db.in_transaction or getattr(error, "sqlite_errorcode", 0) != sqlite3.SQLITE_BUSY
            with contextlib.suppress(sqlite3.Error):
                db.rollback()
            if begun and len(group) > 1:  # a write that does not fit must not fail those that do
                return [self._commit([write])[0] for write in group]
            return [error] * len(group)
        return outcomes


def _report(group: list[_Write], outcomes: list[Any]) -> None:
    for write, outcome in zip(group, outcomes, strict=True):
        if write.done.cancelled():
            continue
        if isinstance(outcome, Exception):
            write.done.set_exception(StoreError(str(outcome)))
        else:
            write.done.set_result(outcome)
