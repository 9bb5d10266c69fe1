"""The delivery for one machine: a worker runs what it accepted, and looks in the store for the rest."""

from __future__ import annotations

import asyncio
import contextlib
import time

from agentserve.core.background import Background
from agentserve.tasks.record import Task
from agentserve.tasks.store import Store, StoreError, Worker

_POLL_SECONDS = 0.2


class PollingDelivery:
    def __init__(self, store: Store, most_queued: int) -> None:
        self._store = store
        self._most_queued = most_queued
        self._worker: Worker | None = None
        self._polling = Background()

    async def start(self, worker: Worker) -> None:
        self._worker = worker
        self._polling.start(self._poll(worker))

    def offer(self, task: Task) -> None:
        if self._worker is not None:
            self._worker.take(task)

    async def stop(self) -> None:
        self._worker = None
        await self._polling.stop()

    async def _poll(self, worker: Worker) -> None:
        until = float("inf")
        while True:
            with contextlib.suppress(StoreError):
                for task_id in await self._store.due("queued", until, 2 * self._most_queued):
                    if not worker.knows(task_id) and (task := await self._store.load(task_id)):
                        worker.take(task)
            until = time.time() + _POLL_SECONDS / 2  # the newest are most likely being claimed already
            await asyncio.sleep(_POLL_SECONDS)
