"""A direct call's hold on its conversation, which lasts for as long as its process is seen to run."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from agentserve.conversations.plan import Plan
from agentserve.conversations.queue import TurnQueue, Writer
from agentserve.conversations.record import StoredConversation, Ticket
from agentserve.conversations.repository import Addition
from agentserve.core.calls import Call
from agentserve.core.ports import PendingQuestion, Respondent
from agentserve.core.problems import Problem, unavailable
from agentserve.storage.contract import StoreError, StoreFull, Write
from agentserve.tasks.attempt import RETRY_SECONDS
from agentserve.tasks.owners import unless_parent_erased
from agentserve.tasks.repository import refusing_outages

# Is given the conversation, or None if there is none, and returns it with the ticket in its queue.
Join = Callable[[StoredConversation | None, Ticket], Awaitable[StoredConversation]]

_LONGEST_QUESTION = 1000


class DirectHold:
    """It also stands in for the call's `Respondent`, to show an open question to those who would queue."""

    def __init__(self, queue: TurnQueue, call: Call, plan: Plan) -> None:
        self.ticket = Ticket(os.urandom(8).hex(), holder=queue.repository.store.presence.name)
        self._queue = queue
        self._repository = queue.repository
        self._call = call
        self._key = plan.key
        self._first: asyncio.Future[StoredConversation] = asyncio.get_running_loop().create_future()
        self._respondent: Respondent | None = call.respondent
        self._ending = False

    @contextlib.asynccontextmanager
    async def holding(self, join: Join) -> AsyncIterator[StoredConversation]:
        """Waits for the turn. Leaving without `save` changes nothing."""
        queue = self._queue
        queue.held.add(self.ticket.id)
        try:
            with contextlib.ExitStack() as stack:
                with refusing_outages():
                    await self._join(join, stack)
                stored = await self._first
                if self._respondent is not None and self._call.task_id is None:
                    self._call.respondent = self
                yield stored
        finally:
            queue.held.discard(self.ticket.id)
            if not self._ending:
                self._ending = True
                await self._leave()

    async def save(self, addition: Addition, others: Callable[[], Awaitable[Sequence[Write]]] | None) -> None:
        """With `others` in the same write. It waits out an outage, since the work is done."""
        self._ending = self._call.cleaning_up = True
        try:
            while True:
                try:
                    if await self._save(addition, others):
                        return
                except StoreFull:
                    raise unavailable("The store is full, so the turn was not saved.") from None
                except StoreError:
                    await asyncio.sleep(RETRY_SECONDS)
        except BaseException:
            self._ending = False
            raise
        finally:
            self._call.cleaning_up = False

    async def save_stopped(self, addition: Addition) -> None:
        """The caller has had its answer, so there is nobody to tell of a failure."""
        with contextlib.suppress(Problem):
            await self.save(addition, None)

    async def ask(self, question: PendingQuestion) -> Any:
        assert self._respondent is not None
        await self._show(question.text[:_LONGEST_QUESTION])
        try:
            return await self._respondent.ask(question)
        finally:
            if self._call.stopped is None:
                await self._show(None)

    async def _join(self, join: Join, stack: contextlib.ExitStack) -> None:
        while True:
            async with self._queue.editing(self._key) as found:
                stored = await join(found, self.ticket)
                guard = await unless_parent_erased(self._repository.store, self._call, stored.owner)
                if await self._queue.commit(stored, self._writer(guard)):
                    stack.enter_context(self._queue.listening(self._key, self._notice))
                    if len(stored.queue) > 1:  # another process may have written in between
                        self._queue.review_soon(self._key)
                    return self._notice(stored)

    async def _save(
        self, addition: Addition, others: Callable[[], Awaitable[Sequence[Write]]] | None
    ) -> bool:
        repository = self._repository
        async with self._queue.editing(self._key) as stored:
            if stored is not None and self.ticket.id in stored.saved:
                return True
            if stored is None or stored.ticket(self.ticket.id) is None:
                raise lost()
            await repository.add(stored, addition, None)
            del stored.queue[0]
            return await self._queue.commit(stored, self._writer(await others() if others else ()))

    def _writer(self, others: Sequence[Write]) -> Writer:
        repository = self._repository
        return lambda writes: repository.tasks.checked(repository.store.write(*writes, *others))

    async def _leave(self) -> None:
        self._call.cleaning_up = True
        try:
            await self._queue.leave(self._key, self.ticket.id)
        finally:
            self._call.cleaning_up = False

    async def _show(self, question: str | None) -> None:
        with contextlib.suppress(StoreError):
            while True:
                async with self._queue.editing(self._key) as stored:
                    if stored is None or (ticket := stored.ticket(self.ticket.id)) is None:
                        return
                    ticket.question = question
                    if await self._queue.commit(stored):
                        return

    def _notice(self, stored: StoredConversation | None) -> None:
        if self._ending:
            return
        if stored is None or (ticket := stored.ticket(self.ticket.id)) is None:
            self._end(lost())
        elif ticket is not stored.queue[0]:
            if self._queue.stopping and self._call.parent is None:
                self._end(unavailable("The server is shutting down.", started=False))
        elif not self._first.done():
            self.ticket.stop = ticket.stop
            self._first.set_result(stored)
        elif ticket.stop:
            self._end(interrupted())

    def _end(self, reason: Problem) -> None:
        if self._first.done():
            asyncio.get_running_loop().call_soon(self._call.cancel, reason)
        else:
            self._first.set_exception(reason)


def interrupted() -> Problem:
    return Problem.of("cancelled", "A later turn of the conversation has interrupted this one.")


def lost() -> Problem:
    return Problem.of(
        "conflict",
        "The turn was not saved: its conversation was deleted, or this server had lost touch with the store.",
    )
