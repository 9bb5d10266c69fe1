"""Wakes a parked task when one that it waits for ends or asks.

Each of the two sides stays in the `timer` index until its part is done, so any process can finish it.
"""

from __future__ import annotations

from agentserve.tasks import lifecycle
from agentserve.tasks.record import Change, Task
from agentserve.tasks.repository import TaskRepository


async def enlist(repository: TaskRepository, parked: Task) -> None:
    """Add a task that has just been parked to the `waiters` of those that it waits for."""

    def add(change: Change) -> bool:
        awaited = change.task
        if awaited.needs_caller or parked.id in awaited.waiters:
            return False
        awaited.waiters = [*awaited.waiters, parked.id]
        return True

    over = False
    for task_id in parked.awaited_tasks:
        awaited = await repository.update(task_id, add)
        if over := awaited is None or awaited.needs_caller:
            break

    def conclude(change: Change) -> bool:
        if change.task.listed or change.task.attempt != parked.attempt:
            return False
        change.task.listed = True
        if over:
            lifecycle.enqueue(change)
        return True

    await repository.update(parked.id, conclude)


async def wake(repository: TaskRepository, awaited: Task) -> None:
    """Queue its waiters. One that is not parked just now looks for itself before it next is."""

    def queue(change: Change) -> bool:
        if waits := awaited.id in change.task.awaited_tasks:
            lifecycle.enqueue(change)
        return waits

    def forget(change: Change) -> bool:
        """After any change, a waiter may have been parked anew and count on its place."""
        if unchanged := change.task.revision == awaited.revision:
            change.task.waiters = []
        return unchanged

    for task_id in awaited.waiters:
        await repository.update(task_id, queue)
    if awaited.waiters:
        await repository.update(awaited.id, forget)
