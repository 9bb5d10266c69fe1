"""Group commit: the writes that arrive during one flush to disk share the next."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from agentserve.storage.contract import StoreError, StoreFull
from agentserve.storage.sqlite.space import Space

T = TypeVar("T")

# A write that creates must leave the reserve, one that changes may use it, and one that erases is not checked.
# What purges is run alone and outside a transaction, and is given room like an erase.
Effect = Literal["creates", "changes", "erases", "purges"]

_LARGEST_GROUP = 256
# Over a quota or a limit on a file's size, SQLite reports only that it could not write.
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)
# Before each further try of an erase, whose room another process may be using just now.
_PAUSES = (0, 0.01, 0.05, 0.1, 0.25)


class _Write(NamedTuple):
    apply: Callable[[sqlite3.Connection], Any]
    effect: Effect
    done: asyncio.Future[Any]


class GroupCommit:
    """Owns a connection and a thread. Each caller waits for its write, which bounds the queue."""

    def __init__(
        self,
        db: sqlite3.Connection,
        migrations: Sequence[str],
        before_commit: Callable[[sqlite3.Connection], None] = lambda db: None,
        space: Space | None = None,
    ) -> None:
        self._space = space
        self._db = db
        self._format = len(migrations)
        self._before_commit = before_commit
        self._loop = asyncio.get_running_loop()
        self._writes: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="agentserve-store", daemon=True)
        self._thread.start()

    def write(
        self, apply: Callable[[sqlite3.Connection], T], effect: Effect = "changes"
    ) -> asyncio.Future[T]:
        """Runs `apply` in a transaction, and again if another's failure undoes it. Raises StoreError."""
        if self._closed:
            raise StoreError("the store is closed")
        done = self._loop.create_future()
        self._writes.put(_Write(apply, effect, done))
        return done

    async def close(self) -> None:
        self._closed = True
        self._writes.put(None)
        await asyncio.to_thread(self._thread.join)

    def _work(self) -> None:
        with contextlib.closing(self._db):
            if self._space:
                self._space.reclaim()
            while True:
                taken = [self._writes.get()]
                while len(taken) < _LARGEST_GROUP and not self._writes.empty():
                    taken.append(self._writes.get())
                together = [write for write in taken if write is not None and write.effect != "purges"]
                alone = [[write] for write in taken if write is not None and write.effect == "purges"]
                for group in filter(None, [together, *alone]):
                    self._loop.call_soon_threadsafe(_report, group, self._commit(group))
                if taken[-1] is None:
                    break
            if self._space:
                self._space.close()

    def _commit(self, group: list[_Write]) -> list[Any]:
        try:
            return self._transact(group)
        except Exception as error:
            if len(group) == 1:
                return [self._retry(group[0], error)]
            if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_BUSY:
                return [error] * len(group)
        return [self._commit([write])[0] for write in group]  # one that does not fit must not fail the rest

    def _retry(self, write: _Write, error: Exception) -> Any:
        """The outcome, after making what room can be made."""
        erasing = write.effect in ("erases", "purges")
        for pause in _PAUSES if erasing else _PAUSES[:1]:
            if self._space is None or not _lacks_room(error):
                break
            if isinstance(error, StoreFull) and not self._space.wal_is_oversized():
                break  # nothing would be gained
            time.sleep(pause)
            with self._space.released(erasing):
                try:
                    return self._transact([write])[0]
                except Exception as again:
                    error = again
        return error

    def _transact(self, group: list[_Write]) -> list[Any]:
        db = self._db
        if group[0].effect == "purges":
            return [group[0].apply(db)]
        try:
            db.execute("BEGIN IMMEDIATE")
            # A newer version may migrate the file while this process runs.
            if (found := db.execute("PRAGMA user_version").fetchone()[0]) != self._format:
                raise sqlite3.DatabaseError(f"another version has moved the file to format {found}")
            outcomes = [write.apply(db) for write in group]
            self._before_commit(db)
            effects = {write.effect for write, done in zip(group, outcomes, strict=True) if done is not False}
            if self._space and effects - {"erases"}:
                self._space.check("creates" in effects)
            db.execute("COMMIT")
        except Exception:
            with contextlib.suppress(sqlite3.Error):
                db.rollback()
            raise
        return outcomes


def _lacks_room(error: Exception) -> bool:
    return isinstance(error, StoreFull) or getattr(error, "sqlite_errorcode", 0) in _NO_ROOM


def _report(group: list[_Write], outcomes: list[Any]) -> None:
    for write, outcome in zip(group, outcomes, strict=True):
        if write.done.cancelled():
            continue
        if isinstance(outcome, Exception):
            write.done.set_exception((StoreFull if _lacks_room(outcome) else StoreError)(str(outcome)))
        else:
            write.done.set_result(outcome)
