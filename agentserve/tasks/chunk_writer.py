"""Stores the chunks of all of a worker's attempts together, since a write costs far more than a token."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from typing import Protocol

from agentserve.core.system.background import TaskSet, cancel_and_wait
from agentserve.storage.contract import Append, Store, StoreError
from agentserve.tasks.record import KIND

log = logging.getLogger("agentserve")

# The least time from the beginning of one write to that of the next. A chunk after a silence goes at once.
_INTERVAL_SECONDS = 0.02


class Source(Protocol):
    """An attempt."""

    def take_chunks(self) -> Append | None: ...

    def settle_chunks(self, stored: bool) -> None:
        """Follows each `Append`. If it is not known to be stored, the attempt makes a write of its own."""


class ChunkWriter:
    """Makes one write at a time. It reports no failure, which each attempt will meet for itself."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: list[Source] = []
        self._taken: dict[Source, Append] = {}  # by the write that is under way
        self._busy = False
        self._timer: asyncio.TimerHandle | None = None
        self._writing = TaskSet()

    def add(self, source: Source) -> None:
        self._waiting.append(source)
        if not self._busy:
            self._begin()

    async def settled(self, source: Source) -> None:
        """Returns once `source` has been told how its append went."""
        if source in self._taken:
            await asyncio.wait(self._writing)

    async def close(self) -> None:
        await cancel_and_wait([*self._writing])
        if self._timer is not None:
            self._timer.cancel()

    def _begin(self) -> None:
        self._busy = bool(self._waiting)
        if self._busy:
            self._writing.spawn(self._write(), contextvars.Context())

    async def _write(self) -> None:
        loop = asyncio.get_running_loop()
        began, waiting, self._waiting = loop.time(), self._waiting, []
        taken, outcomes = self._taken, None
        try:
            for source in waiting:
                if append := source.take_chunks():
                    taken[source] = append
            if taken:
                outcomes = await self._store.append(KIND, [*taken.values()])
        except StoreError:
            pass
        except Exception:
            log.exception("Storing the chunks of several tasks together failed.")
        finally:
            self._taken = {}
            self._timer = loop.call_at(began + _INTERVAL_SECONDS, self._begin)
            for source, stored in zip(taken, outcomes or [False] * len(taken), strict=True):
                source.settle_chunks(stored)
