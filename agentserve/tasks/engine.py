"""Joins a store, a delivery and the dispatcher, and acts on the times that run out."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from contextlib import AsyncExitStack

from agentserve.core.background import Background
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.ports import Service
from agentserve.storage.contract import Store, StoreError
from agentserve.tasks import lifecycle
from agentserve.tasks.idempotency import Idempotency
from agentserve.tasks.operations import TaskOperations
from agentserve.tasks.record import Policy, Task
from agentserve.tasks.repository import TaskRepository, refusing_outages
from agentserve.tasks.running.delivery import Delivery, PollingDelivery
from agentserve.tasks.running.worker import TaskWorker
from agentserve.tasks.submissions import Submissions

log = logging.getLogger("agentserve")

_SWEEP_SECONDS = 0.25
_TIDY_SECONDS = 30.0
_SWEEP_BATCH = 256


class TaskEngine(Service):
    def __init__(self, dispatcher: Dispatcher, store: Store, policy: Policy) -> None:
        self.store = store
        self.policy = policy
        self.repository = TaskRepository(store, dispatcher.resources.clock)
        self.view = self.repository.view
        self.operations = TaskOperations(dispatcher, self.repository, policy)
        self._submissions = Submissions(self.repository, policy)
        self.worker = TaskWorker(dispatcher, self.repository, policy, self._submissions.storing)
        self.preparers = self._submissions.preparers
        self.enclosures = self._submissions.enclosures
        self.delivery: Delivery = PollingDelivery(self.repository, policy.max_queued_tasks)
        self._sweeping = Background()
        self.repository.observers.append(self._offer)
        dispatcher.submit = self._submissions.submit
        keys = Idempotency(self.repository, policy, self._submissions.submit, dispatcher.limits.max_depth)
        dispatcher.stages.append(keys.stage)

    async def open(self, stack: AsyncExitStack) -> None:
        await self.store.open()
        stack.push_async_callback(self.store.close)

    async def start(self) -> None:
        with contextlib.suppress(StoreError):
            await self._submissions.recount()
        await self.delivery.start(self.worker)
        self._sweeping.start(self._sweep_for_ever())

    async def stop_accepting(self) -> None:
        self._submissions.stopping = True
        self.repository.changed(None)  # callers that wait for a result get their 202 now
        self.worker.stop()
        await self.delivery.stop()

    async def close(self) -> None:
        await self._sweeping.stop()
        await self.worker.close()
        await self.delivery.stop()

    def trouble(self) -> str | None:
        return "the task store cannot be written" if self.repository.failing else None

    async def queue_depth(self) -> int | None:
        with contextlib.suppress(StoreError):
            return await self.repository.count("queued")
        return None

    async def setdefault(self, key: str, value: str, expires: float | None = None) -> str:
        """The first value that any process gave for the key. Raises `unavailable` in an outage."""
        with refusing_outages():
            return (await self.store.setdefault(f"shared:{key}", value.encode(), expires)).decode()

    def _offer(self, task: Task) -> None:
        if task.runnable:
            self.delivery.offer(task)

    async def _sweep_for_ever(self) -> None:
        tidied = time.monotonic()
        hold_off = 0.0
        while True:
            try:
                if self.repository.failing or time.monotonic() > tidied + _TIDY_SECONDS:
                    if self.repository.failing:  # nobody could renew a lease, so holders get time to catch up
                        hold_off = time.monotonic() + self.policy.lease / 2
                    await self.repository.checked(self.store.tidy())
                    tidied = time.monotonic()
                await self._submissions.recount()
                await self.worker.advertise()
                while time.monotonic() >= hold_off and await self.sweep():
                    pass
            except StoreError:
                hold_off = time.monotonic() + self.policy.lease / 2
                with contextlib.suppress(StoreError):
                    await self.repository.checked(self.store.tidy())
            except Exception:
                log.exception("Looking after the task store failed.")
            await asyncio.sleep(min(_SWEEP_SECONDS, self.policy.lease / 4))

    async def sweep(self) -> bool:
        """Act on the times that have run out. Returns whether there may be more to do."""
        due = await self.repository.due("timer", self.repository.clock.now(), _SWEEP_BATCH)
        others = [task_id for task_id in due if task_id not in self.worker.attempts]
        for outcome in await asyncio.gather(*map(self._time_out, others), return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome
        return len(others) == _SWEEP_BATCH

    async def _time_out(self, task_id: str) -> None:
        task = await self.repository.update(task_id, lambda change: lifecycle.time_out(change, self.policy))
        if task is None or (task.keep_until is not None and task.keep_until <= self.repository.clock.now()):
            await self.repository.erase(task_id)
