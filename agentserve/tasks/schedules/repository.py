"""Reads and writes schedules, and tells of each change."""

from __future__ import annotations

import asyncio

from agentserve.storage.contract import Write
from agentserve.tasks.repository import TaskRepository
from agentserve.tasks.schedules.record import KIND, StoredSchedule


class ScheduleRepository:
    def __init__(self, tasks: TaskRepository) -> None:
        self.tasks = tasks
        self.store = tasks.store
        self.clock = tasks.clock
        self.changed = asyncio.Event()  # set whenever any process may have written a schedule
        self.store.watchers[KIND] = lambda _: self.changed.set()

    async def load(self, schedule_id: str) -> StoredSchedule | None:
        record = await self.store.get(KIND, schedule_id)
        return record and StoredSchedule.decode(record)

    async def listed(self, index: str, before: str | None, limit: int) -> list[StoredSchedule]:
        """By id, from the highest."""
        return [*map(StoredSchedule.decode, await self.store.find(KIND, index, before, limit))]

    async def write(self, *writes: Write) -> bool:
        try:
            return bool(await self.tasks.checked(self.store.write(*writes)))
        finally:
            self.changed.set()
