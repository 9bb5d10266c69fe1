"""Stores the chunks of all of a worker's attempts together, since a write costs far more than a token."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from typing import Protocol

import orjson

from agentserve.core.system.background import cancel_and_wait, wake
from agentserve.storage.contract import Append, StoreError
from agentserve.tasks.record import KIND
from agentserve.tasks.repository import TaskRepository

log = logging.getLogger("agentserve")

# The usual time from the beginning of one write to that of the next. A chunk after a silence goes at once.
_INTERVAL_SECONDS = 0.02
# This many go without that wait, and no more go together: each watcher waits while the loop serves the rest.
_MOST_SOURCES = 128


class Source(Protocol):
    """An attempt."""

    def take_chunks(self, now: float, now_json: bytes) -> Append | None: ...

    def settle_chunks(self, stored: bool) -> None:
        """Follows each `Append`. If it is not known to be stored, the attempt makes a write of its own."""


class ChunkWriter:
    """Makes one write at a time. It reports no failure, which each attempt will meet for itself."""

    def __init__(self, repository: TaskRepository) -> None:
        self._repository = repository
        self._waiting: list[Source] = []
        self._taken: dict[Source, Append] = {}  # by the write that is under way
        self._settled = asyncio.Event()
        self._filled: asyncio.Future[None] | None = None
        self._writing: asyncio.Task[None] | None = None

    def add(self, source: Source) -> None:
        self._waiting.append(source)
        if self._writing is None:
            self._writing = asyncio.create_task(self._write_all(), context=contextvars.Context())
        elif len(self._waiting) == _MOST_SOURCES:
            wake(self._filled)

    async def settled(self, source: Source) -> None:
        """Returns once `source` has been told how its append went."""
        if source in self._taken:
            await self._settled.wait()

    async def close(self) -> None:
        if self._writing is not None:
            await cancel_and_wait([self._writing])

    async def _write_all(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            began = loop.time()
            await self._write()
            if len(self._waiting) < _MOST_SOURCES:
                self._filled = loop.create_future()
                timer = loop.call_at(began + _INTERVAL_SECONDS, wake, self._filled)
                await self._filled
                timer.cancel()
        self._writing = None

    async def _write(self) -> None:
        sources, self._waiting = self._waiting[:_MOST_SOURCES], self._waiting[_MOST_SOURCES:]
        taken, outcomes = self._taken, None
        now_json = orjson.dumps(now := self._repository.clock.now())
        self._settled.clear()
        try:
            for source in sources:
                if append := source.take_chunks(now, now_json):
                    taken[source] = append
            if taken:
                outcomes = await self._repository.store.append(KIND, [*taken.values()])
        except StoreError:
            pass
        except Exception:
            log.exception("Storing the chunks of several tasks together failed.")
        finally:
            self._taken = {}
            self._settled.set()
            for source, stored in zip(taken, outcomes or [False] * len(taken), strict=True):
                source.settle_chunks(stored)
