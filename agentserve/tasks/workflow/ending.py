"""A task's real end, by a cancel, a delete, a timeout or a conflict: the skill cleans up, and its children stop."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable
from typing import NoReturn

from agentserve.core.outbound.children import Outbound
from agentserve.core.ports import Child
from agentserve.core.problems import Problem
from agentserve.core.system.background import TaskSet
from agentserve.tasks.attempt import Attempt
from agentserve.tasks.workflow.order import Order, Turn, settle
from agentserve.tasks.workflow.records import CANCEL, StepRecord

log = logging.getLogger("agentserve")

# How long a rerun gets to come to the place where its task was waiting when it was cancelled.
_ARRIVAL_SECONDS = 1.0
_MOST_REFUSALS = 1000


class Ending:
    """The cancel has its own place in the order, so that a rerun meets it where the first run did.

    `blocked` is set while the skill waits for the journal, and `write` stores a record.
    """

    def __init__(
        self,
        attempt: Attempt,
        records: dict[str, StepRecord],
        order: Order,
        blocked: asyncio.Event,
        write: Callable[[StepRecord], None],
        outbound: Outbound | None,
    ) -> None:
        self.asked = False  # the task has ended, though a rerun may not have been told yet
        self.stopped = asyncio.Event()  # the skill has been cancelled
        self.background = TaskSet()
        self._attempt = attempt
        self._call = attempt.call
        self._record = records.get(CANCEL)
        self._order = order
        self._blocked = blocked
        self._write = write
        self._outbound = outbound
        self._refusals = 0
        self._children = {child.id: child for child in self._submitted(records.values())}

    def cancel(self) -> None:
        """The task was cancelled or erased. A rerun first goes as far as earlier attempts went."""
        if not (self.asked or self._call.finished):
            self.asked = True
            if not self.stopped.is_set() and (self._order.replaying or self._attempt.cleans_up):
                turns = self._order.claim(self._record) if self._record else None
                self.background.spawn(self._cancel_in_turn(turns[0] if turns else self._order.add()))
            else:
                self._interrupt()

    async def fail(self, problem: Problem) -> NoReturn:
        """End the task. Raised in the skill, the problem could be caught and taken for a step's own."""
        self._interrupt(problem)
        await self.cancellation()

    async def cancellation(self) -> NoReturn:
        """Wait for the cancel that is on its way. Raised here, it would arrive again during the clean-up."""
        await self.stopped.wait()
        await settle()
        await self.pause()
        raise asyncio.CancelledError

    async def pause(self) -> None:
        """Call before raising CancelledError, or a loop that catches everything would hold up the server."""
        self._refusals += 1
        await asyncio.sleep(0 if self._refusals < _MOST_REFUSALS else _ARRIVAL_SECONDS)

    def notice(self) -> None:
        """Call before acting on anything that a stop of the call would change."""
        if self._call.stopped is None or self.stopped.is_set() or self._attempt.suspended:
            return
        self.stopped.set()
        if self._record is None:
            self._order.give_up()
            self._write(StepRecord(CANCEL, kind="end"))
        for child in self._children.values():
            self.background.spawn(self._cancel_child(child))

    def adopt(self, child: Child) -> None:
        """Cancel it with the task, or now if that is past."""
        self._children[child.id] = child
        if self.stopped.is_set():
            self.background.spawn(self._cancel_child(child))

    def _submitted(self, records: Iterable[StepRecord]) -> Iterable[Child]:
        """Also those that a rerun will not meet, since they are inside a finished step."""
        for record in records:
            before_cancel = self._record is None or record.opened < (self._record.order or 0)
            if record.kind == "submit" and record.note and before_cancel:
                yield Child(record.label, record.note["task"])

    def _interrupt(self, reason: Problem | None = None) -> None:
        self._call.cancel(reason or Problem.of("cancelled", "The task was cancelled."))
        self.notice()

    async def _cancel_in_turn(self, turn: Turn) -> None:
        try:
            await self._order.wait(turn)
            await settle()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ARRIVAL_SECONDS):
                    await self._blocked.wait()
            await settle()
            self._interrupt()
            await settle()
        finally:
            self._order.leave(turn)

    async def _cancel_child(self, child: Child) -> None:
        assert self._outbound is not None
        try:
            await self._outbound.cancel(self._call, child, recorded=False)
        except Problem as problem:
            log.warning(
                "Task %s could not cancel its child %s: %r", self._call.task_id, child.id, str(problem)
            )
