"""The queue of each conversation's turns, which all processes share through its record."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from itertools import islice
from weakref import WeakValueDictionary

from agentserve.conversations.plan import repeated
from agentserve.conversations.record import KIND, UNDER_WAY, StoredConversation, Ticket
from agentserve.conversations.repository import ConversationRepository
from agentserve.core.limits import at_capacity
from agentserve.core.ports import Service
from agentserve.core.principals import ANONYMOUS
from agentserve.core.problems import Problem, quoted
from agentserve.core.system.background import Background
from agentserve.storage.contract import StoreError, Write
from agentserve.storage.next_due import NextDue
from agentserve.tasks import lifecycle
from agentserve.tasks.attempt import patiently
from agentserve.tasks.record import Change, Policy, Task, owner_index
from agentserve.tasks.repository import listed

log = logging.getLogger("agentserve")

_SWEEP_SECONDS = 0.5
_MOST_SWEPT = 10_000
# Counting all the anonymous callers' conversations is slow, so a count lasts for this many new ones.
_RECOUNT_AFTER = 1000

# Makes those writes, with any of its own, all or none.
Writer = Callable[[list[Write]], Awaitable[object]]
# Is shown the conversation whenever it may have changed, or None if it is gone.
Listener = Callable[[StoredConversation | None], None]


class TurnQueue(Service):
    """A ticket leaves the queue in the write that saves its turn, and that write also wakes the next task."""

    def __init__(self, repository: ConversationRepository, policy: Policy) -> None:
        self.stopping = False
        self.held: set[str] = set()  # the tickets of this process's direct calls
        self.repository = repository
        self._store = repository.store
        self._tasks = repository.tasks
        self.policy = policy
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._listeners: dict[str, set[Listener]] = {}
        self._stale: set[str] = set()
        self._left: set[tuple[str, str]] = set()  # tickets that an outage has kept in their queues, by key
        self._anonymous_room = 0
        self._changes = 0  # rises whenever any process may have written a conversation
        self._next = NextDue(self._store, KIND, UNDER_WAY, lambda: self._changes)
        self._background = Background()
        self._store.watchers[KIND] = self.changed

    async def start(self) -> None:
        self._background.start(self._sweep())

    async def stop_accepting(self) -> None:
        self.stopping = True
        self.changed(None)

    async def close(self) -> None:
        await self._background.stop()

    @contextlib.asynccontextmanager
    async def editing(self, key: str) -> AsyncIterator[StoredConversation | None]:
        """This process's edits go in order, so that its turns do, and few writes are wasted."""
        async with self._locks.setdefault(key, asyncio.Lock()):
            yield await self.repository.load(key)

    def listening(self, key: str, listener: Listener) -> contextlib.AbstractContextManager[None]:
        return listed(self._listeners, key, listener)

    def changed(self, key: str | None) -> None:
        """Another process has written it, or something else that does not `commit`."""
        self._changes += 1
        for each in [*self._listeners] if key is None else [key]:
            if each in self._listeners:
                self.review_soon(each)

    def review_soon(self, key: str) -> None:
        if key not in self._stale:
            self._stale.add(key)
            self._background.start(self._review_patiently(key))

    async def join(
        self, stored: StoredConversation, ticket: Ticket, busy: str, ancestors: Collection[str], again: bool
    ) -> None:
        """Add a ticket, or raise why not. `again` lets it have the same message as one that is there.

        One whose message has the id of another's replaces that, and so interrupts it and those after it.
        """
        if stored.revision is None:
            await self._check_cap(stored.owner)
        head = await self._drop_lost(stored)
        # One that is saved only has its clean-up to finish.
        ahead = [other for other in stored.queue if other.base is None]
        for other in ahead:
            if other.id in ancestors:
                raise Problem.of(
                    "conflict",
                    "This call would wait for a turn of its conversation that led to it. "
                    "Call the skill directly to share that turn, or give another conversation.",
                )
        replaced = [
            one for one in ahead if one.message and ticket.message and one.message[0] == ticket.message[0]
        ]
        if replaced and replaced[-1].message == ticket.message and not again:
            raise repeated(replaced[-1].task)
        if busy == "interrupt" or replaced:
            for other in ahead if busy == "interrupt" else ahead[ahead.index(replaced[0]) :]:
                other.stop = True
        elif ahead:
            _refuse_to_wait(ahead[0], head if ahead[0] is stored.queue[0] else None, busy)
        if len(stored.queue) > (most := self.repository.limits.max_waiting_turns):
            detail = f"{most} turns of this conversation are waiting already (max_waiting_turns)."
            raise at_capacity(detail, "max_waiting_turns", most)
        ticket.parked = ticket.task is not None and bool(stored.queue)
        stored.queue.append(ticket)

    async def commit(
        self, stored: StoredConversation, write: Writer | None = None, moved: bool = True
    ) -> bool:
        """Call while `editing`. False if someone else has written first."""
        stored.moved = self._store.clock() if moved else stored.moved
        woken = await self._wake(stored)
        writes = [self.repository.write_of(stored), *(woken.writes() if woken else ())]
        try:
            if not await (write(writes) if write else self._tasks.checked(self._store.write(*writes))):
                return False
        finally:
            self._changes += 1
        if woken is not None:
            self._tasks.announce(woken.task)
        self._tell(stored.key, stored)
        if _task_to_stop(stored) is not None:
            self.review_soon(stored.key)
        return True

    async def leave(self, key: str, ticket_id: str) -> None:
        """End a turn that saves nothing. In an outage the sweep does, as no other process can tell that it has."""
        try:
            await self._remove(key, ticket_id)
        except StoreError:
            self._left.add((key, ticket_id))

    async def erase(self, key: str) -> None:
        """Delete a conversation. Its tasks are cancelled, and its direct calls fail."""
        cancelled: set[str] = set()
        while True:
            async with self.editing(key) as stored:
                if stored is None:
                    return
                tasks = [one.task for one in stored.queue if one.task and one.task not in cancelled]
                if not tasks:
                    stored.queue, stored.turns = [], 0
                    if await self.commit(stored):
                        return
            for task_id in reversed(tasks):  # or each would wake the next
                await self._cancel(task_id)
            cancelled.update(tasks)

    async def review(self, key: str, overdue: bool = False) -> None:
        """Drop the tickets whose holders are gone, stop a task that is interrupted, and tell the listeners."""
        while True:
            self._stale.discard(key)
            async with self.editing(key) as stored:
                if stored is None:
                    return self._tell(key, None)
                before = len(stored.queue)
                if overdue or before > 1:
                    await self._drop_lost(stored)
                moved = len(stored.queue) != before
                # Writing it puts off the next look.
                if not moved and not (overdue and before and stored.pause(self._store.clock())):
                    self._tell(key, stored)
                    break
                if await self.commit(stored, moved=moved):
                    break
        if (task_id := _task_to_stop(stored)) is not None:
            await self._cancel(task_id)

    async def _remove(self, key: str, ticket_id: str) -> None:
        while True:
            async with self.editing(key) as stored:
                if stored is None or (ticket := stored.ticket(ticket_id)) is None:
                    return
                stored.queue.remove(ticket)
                if await self.commit(stored):
                    return

    async def _cancel(self, task_id: str) -> None:
        with contextlib.suppress(Problem):  # it has just ended
            await self._tasks.update(task_id, lambda change: lifecycle.cancel(change, self.policy))

    async def _review_patiently(self, key: str) -> None:
        await patiently(lambda: self.review(key))

    async def _sweep(self) -> None:
        pause = min(_SWEEP_SECONDS, self.policy.lease / 8)
        while True:
            await asyncio.sleep(pause)
            try:
                if await self._next.reached(self._store.clock()):
                    for key in await self._store.due(KIND, UNDER_WAY, self._store.clock(), _MOST_SWEPT):
                        await self.review(key, overdue=True)
                        await asyncio.sleep(0)
                for left in [*islice(self._left, _MOST_SWEPT)]:
                    await self._remove(*left)
                    self._left.remove(left)
                    await asyncio.sleep(0)
            except StoreError:
                await asyncio.sleep(self.policy.lease / 2)  # holders get a while to be seen again
            except Exception:
                log.exception("Looking after conversations failed.")

    async def _drop_lost(self, stored: StoredConversation) -> Task | None:
        """Returns the task of the turn under way, if it has one."""
        presence = self._store.presence
        while stored.queue:
            head = stored.queue[0]
            if head.task is not None:
                if (task := await self._tasks.load(head.task)) is not None and not task.over:
                    return task
            elif head.holder == presence.name:
                if head.id in self.held:
                    break
            elif await presence.is_running(head.holder or ""):
                break
            del stored.queue[0]
        return None

    async def _wake(self, stored: StoredConversation) -> Change | None:
        if not (stored.queue and stored.queue[0].parked):
            return None
        task = await self._drop_lost(stored)
        if task is None or not (head := stored.queue[0]).parked or head.stop:
            return None
        head.parked = False
        lifecycle.begin_turn(change := self._tasks.change(task))
        task.revision += 1
        return change

    async def _check_cap(self, owner: str) -> None:
        limits = self.repository.limits
        anonymous = owner == ANONYMOUS
        if anonymous and self._anonymous_room > 0:
            self._anonymous_room -= 1
            return
        setting = "max_anonymous_conversations" if anonymous else "max_conversations_per_caller"
        room = (most := getattr(limits, setting)) - await self._store.count(KIND, owner_index(owner))
        if room <= 0:
            who = "Anonymous callers have" if anonymous else "This caller has"
            raise Problem.of("conflict", f"{who} {most} conversations already ({setting}). Delete some.")
        if anonymous:
            self._anonymous_room = min(room // _RECOUNT_AFTER, _RECOUNT_AFTER)

    def _tell(self, key: str, stored: StoredConversation | None) -> None:
        for listener in [*self._listeners.get(key, ())]:
            listener(stored)


def _task_to_stop(stored: StoredConversation) -> str | None:
    """Turns are stopped in order, so that each of a chat's messages is kept in its place."""
    head = stored.queue[0] if stored.queue else None
    return head.task if head is not None and head.stop and head.base is None else None


def _refuse_to_wait(ticket: Ticket, task: Task | None, busy: str) -> None:
    question = None if ticket.question is None else {"text": ticket.question}
    if task is not None and task.question is not None:
        question = lifecycle.published(task.question)
    if question is not None and not ticket.stop:
        awaited = (
            f"approval by another caller with the scope {question['scope']}. Wait for that"
            if "scope" in question
            else f"an answer to {quoted(question['text'])}. Answer that"
        )
        detail = f"The conversation waits for {awaited}, or stop its turn."
        raise Problem.of("conflict", detail, task=ticket.task, question=question)
    if busy == "reject":
        raise Problem.of("conflict", "Another turn of this conversation is under way.", task=ticket.task)
