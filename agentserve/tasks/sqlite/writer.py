"""Group commit: the writes that arrive during one flush to disk share the next."""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
import sqlite3
import threading
from collections.abc import Callable
from typing import NamedTuple

from agentserve.storage.sqlite.files import require_format
from agentserve.tasks.sqlite import schema
from agentserve.tasks.store import StoreError

_LARGEST_GROUP = 256


class _Write(NamedTuple):
    apply: Callable[[sqlite3.Connection], bool]  # changes nothing if it returns False
    task_id: str | None
    done: asyncio.Future[bool]


class GroupCommit:
    """Owns a connection and a thread. Each caller waits for its write, which bounds the queue."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.name = os.urandom(8)  # marks this process's rows in `changes`
        self._db = db
        self._loop = asyncio.get_running_loop()
        self._writes: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="agentserve-store", daemon=True)
        self._thread.start()

    def write(self, apply: Callable[[sqlite3.Connection], bool], task_id: str | None) -> asyncio.Future[bool]:
        if self._closed:
            raise StoreError("the store is closed")
        done = self._loop.create_future()
        self._writes.put(_Write(apply, task_id, done))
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

    def _commit(self, group: list[_Write]) -> list[bool | Exception]:
        db = self._db
        try:
            db.execute("BEGIN IMMEDIATE")
            require_format(db, schema.MIGRATIONS)
            outcomes: list[bool | Exception] = [write.apply(db) for write in group]
            if changed := " ".join({write.task_id for write in group if write.task_id}):
                db.execute("INSERT INTO changes (writer, tasks) VALUES (?, ?)", (self.name, changed))
            db.execute("COMMIT")
        except Exception as error:
            begun = db.in_transaction or getattr(error, "sqlite_errorcode", 0) != sqlite3.SQLITE_BUSY
            with contextlib.suppress(sqlite3.Error):
                db.rollback()
            if begun and len(group) > 1:  # a write that does not fit must not fail those that do
                return [self._commit([write])[0] for write in group]
            return [error] * len(group)
        return outcomes


def _report(group: list[_Write], outcomes: list[bool | Exception]) -> None:
    for write, outcome in zip(group, outcomes, strict=True):
        if write.done.cancelled():
            continue
        if isinstance(outcome, Exception):
            write.done.set_exception(StoreError(str(outcome)))
        else:
            write.done.set_result(outcome)
