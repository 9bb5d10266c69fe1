"""How queued tasks reach workers."""

from __future__ import annotations

import asyncio
import contextlib
import time
from typing import Protocol

from agentserve.core.background import Background
from agentserve.storage.contract import StoreError
from agentserve.tasks.record import Task
from agentserve.tasks.repository import TaskRepository

_POLL_SECONDS = 0.2


class Worker(Protocol):
    """The engine, as a delivery sees it. An id that is repeated, stale or unknown does no harm."""

    def take(self, task: Task) -> None:
        """Run a queued task here as soon as there is room."""

    async def attend(self, task_id: str) -> None:
        """As `take`, returning once the task needs no place here: it ended, waits, or is someone else's.

        It never raises, and cancelling it leaves the attempt running.
        """

    def knows(self, task_id: str) -> bool:
        """Whether the task is already waiting or running here."""


class Delivery(Protocol):
    """Brings the ids of queued tasks to workers, at least once.

    The store's `queued` index is its outbox: whatever stays listed there must be delivered again.
    Leases are not its concern, since the engine puts a dead worker's tasks back in that index.
    """

    async def start(self, worker: Worker) -> None: ...

    def offer(self, task: Task) -> None:
        """This process has just stored the task as queued. Also called after `stop`, for one handed back."""

    async def stop(self) -> None:
        """Deliver nothing more to this process, and return promptly. May be called twice, or before `start`."""


class PollingDelivery:
    """For one machine: a worker runs what it accepted, and looks in the store for the rest."""

    def __init__(self, repository: TaskRepository, most_queued: int) -> None:
        self._repository = repository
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
                for task_id in await self._repository.due("queued", until, 2 * self._most_queued):
                    if not worker.knows(task_id) and (task := await self._repository.load(task_id)):
                        worker.take(task)
            until = time.time() + _POLL_SECONDS / 2  # the newest are most likely being claimed already
            await asyncio.sleep(_POLL_SECONDS)
