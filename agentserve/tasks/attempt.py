"""One process's hold on a task: its lease, and its writes, which are ordered and fenced."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from agentserve.core.calls import Call, Event
from agentserve.core.failures import error_event
from agentserve.core.problems import Problem
from agentserve.tasks import lifecycle
from agentserve.tasks.ledger import Edit, Ledger
from agentserve.tasks.policy import Policy
from agentserve.tasks.record import Task
from agentserve.tasks.store import Change, StoreError

T = TypeVar("T")

RETRY_SECONDS = 0.25
# A change may come between the claim and the listening for changes. A short task ends before this look.
_FIRST_LOOK_SECONDS = 0.02
_MOST_PENDING = 256
_MOST_PENDING_BYTES = 1024 * 1024
_EVENT_OVERHEAD = 64  # what a row costs beyond its data, so that tiny events reach the cap too


class Attempt:
    """`keep` does all the writing, so a skill that is cancelled cannot leave a write half made.

    `lapsed` is called when the lease has run out and cannot be renewed, so another process may take over.
    """

    def __init__(
        self, ledger: Ledger, policy: Policy, task: Task, call: Call, lapsed: Callable[[], None]
    ) -> None:
        self.ledger = ledger
        self.policy = policy
        self.task = task  # as last read or written
        self.call = call
        self.held = True
        self.releasing = False  # the skill is being stopped so that it can run again later
        self.steps_running = 0
        self.refreshed = asyncio.Event()
        self._lapsed = lapsed
        self._number = task.attempt
        self._writes = 0
        self._edits: list[Edit] = []
        self._pending_bytes = 0
        self._stored = asyncio.Event()  # of the edits that are pending now
        self._wake = asyncio.Event()
        self._logged_bytes = 0

    async def keep(self) -> None:
        """Write edits, renew the lease and notice others' changes, until the task is no longer held."""
        loop = asyncio.get_running_loop()
        stored = self._stored
        pause = _FIRST_LOOK_SECONDS
        try:
            with self.ledger.listening(self.task.id, self._wake.set):
                while self.held:
                    renewal = loop.call_later(pause, self._wake.set)
                    await self._wake.wait()
                    renewal.cancel()
                    self._wake.clear()
                    edits, stored = self._edits, self._stored
                    self._edits, self._stored, self._pending_bytes = [], asyncio.Event(), 0
                    try:
                        await self._write(edits)
                    except (
                        Exception
                    ) as error:  # such as text that cannot be stored; a rerun would meet it too
                        await self._fail(error)
                    stored.set()
                    self.refreshed.set()
                    pause = self._until_renewal()
        finally:
            self.held = False
            self.call.cancel(
                Problem.of("cancelled", "The task was cancelled, or has moved to another worker.")
            )
            stored.set()
            self._stored.set()

    def post(self, edit: Edit) -> None:
        """Queue an edit. It is dropped if the task has passed out of this attempt's hands."""
        if self.held:
            self._edits.append(edit)
            self._wake.set()

    async def commit(self, edit: Edit) -> None:
        """Returns once the edit is durable. If it never will be, the calling code is cancelled."""
        self.post(edit)
        await self._flushed()

    async def emit(self, event: Event) -> None:
        limit = self.policy.max_task_log
        was_full = self._logged_bytes > limit
        self._logged_bytes += len(event.data) + _EVENT_OVERHEAD
        full = self._logged_bytes > limit
        if was_full and event.kind != "progress":
            return

        def edit(change: Change) -> None:
            if event.kind == "progress":
                change.task.progress = event.value
            if not full:
                lifecycle.log(change, event.kind, event.data)
            elif not was_full:
                lifecycle.log(change, "truncated", b'{"limit":%d}' % limit)

        self.post(edit)
        self._pending_bytes += len(event.data)
        if len(self._edits) >= _MOST_PENDING or self._pending_bytes >= _MOST_PENDING_BYTES:
            await self._flushed()

    async def entry(self, name: str) -> bytes | None:
        return await patiently(lambda: self.ledger.store.entry(self.task.id, name))

    def release(self, why: str) -> None:
        """Stop the skill, which another attempt will carry on. This uses up no attempt."""
        if self.call.stopped is None and not self.call.finished:
            self.releasing = True
            self.call.cancel(Problem.of("cancelled", why))

    async def _flushed(self) -> None:
        if self.held:
            await self._stored.wait()
        if not self.held:
            raise asyncio.CancelledError

    def _until_renewal(self) -> float:
        return max(0.0, (self.task.lease or 0.0) - self.policy.lease * 2 / 3 - time.time())

    def _holds(self, task: Task) -> bool:
        return task.attempt == self._number and task.lease is not None

    async def _fail(self, error: Exception) -> None:
        outcome = error_event(self.call, error)
        await self._write([lambda change: lifecycle.finish(change, outcome, self.policy)])

    async def _write(self, edits: list[Edit]) -> None:
        self._writes += 1

        def apply(change: Change) -> bool:
            task = change.task
            if not self._holds(task) or task.written == self._writes or (not edits and self._until_renewal()):
                return False
            task.written = self._writes
            task.lease = time.time() + self.policy.lease
            for edit in edits:
                if task.lease is not None:
                    edit(change)
            return True

        async def update() -> Task | None:
            try:
                return await self.ledger.update(self.task.id, apply, self.task if edits else None)
            except StoreError:
                if time.time() > (self.task.lease or 0.0):
                    self._lapsed()
                raise

        task = await patiently(update)
        self.task = task or self.task
        self.held = task is not None and self._holds(task)


async def patiently(use_store: Callable[[], Awaitable[T]]) -> T:
    """Work that has been acknowledged waits out an outage."""
    while True:
        try:
            return await use_store()
        except StoreError:
            await asyncio.sleep(RETRY_SECONDS)
