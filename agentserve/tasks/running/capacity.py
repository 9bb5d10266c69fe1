"""What a worker's attempts hold of it (slots, threads and memory), and so which task may start next."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Any

from agentserve.core.definition.catalog import CompiledSkill
from agentserve.core.memory import SMALL, MemoryBudget
from agentserve.tasks.backlog import tally
from agentserve.tasks.queues import Account, Demand, Queue
from agentserve.tasks.record import Policy

# A caller's tasks hold at most this many times the memory that they leave to other tasks.
_SHARE = 3


class Place:
    """One attempt's part of a worker. To the thread pool, it is where the attempt gets its threads."""

    def __init__(self, capacity: Capacity, queue: Queue, skill: CompiledSkill | None) -> None:
        self.queue = queue
        self.skill = skill  # None if this server lacks it
        self.idle = False  # it only waits, for a child, an answer or a time
        self.following = 0  # children that its direct calls wait for
        self.threads = 0
        self.threads_wanted = 0
        self.starting = skill is not None and not skill.signature.is_async  # it is yet to ask for its thread
        self.suspect = queue.demand.losses > 0  # it has got no further since it last met a crash
        self.left = False
        self._capacity = capacity

    @property
    def active(self) -> bool:
        return not (self.idle or self.following)

    @property
    def lacks_thread(self) -> bool:
        return bool(self.threads_wanted) and not self.threads

    def update(self, **changes: Any) -> None:
        self._capacity.count(self, -1)
        vars(self).update(changes)
        self._capacity.count(self, 1)
        self._capacity.changed()

    async def acquire(self) -> None:
        capacity = self._capacity
        if capacity.threads.locked():
            self.update(threads_wanted=self.threads_wanted + 1, starting=False)
            try:
                await capacity.threads.acquire()
            except BaseException:
                self.update(threads_wanted=self.threads_wanted - 1)
                raise
            capacity.free_threads -= 1
            self.update(threads_wanted=self.threads_wanted - 1, threads=self.threads + 1)
        else:
            await capacity.threads.acquire()
            capacity.free_threads -= 1
            self.update(threads=self.threads + 1, starting=False)

    def release(self) -> None:
        self._capacity.threads.release()
        self._capacity.free_threads += 1
        self.update(threads=self.threads - 1)


class Capacity:
    """`changed` is called whenever there may be room for more. Tasks have threads of their own."""

    def __init__(
        self, policy: Policy, threads: int, memory: MemoryBudget, changed: Callable[[], None]
    ) -> None:
        self.changed = changed
        self.threads = asyncio.Semaphore(threads)
        self.free_threads = threads
        self.slots: set[Place] = set()  # those that hold one
        self.suspects: set[Place] = set()  # that are active
        self.tenants: Counter[str] = Counter()  # active attempts, which decide whose turn it is
        self.accounts: Counter[Account] = Counter()
        self._policy = policy
        self._budget = memory
        # Large inputs are reckoned apart from small ones, so that neither kind keeps the other out.
        self._memory: Counter[bool] = Counter()
        self._memory_of: Counter[tuple[bool, Account]] = Counter()
        self._depths: Counter[tuple[Account, int]] = Counter()
        self._of_skill: Counter[CompiledSkill | None] = Counter()
        self._active_of_skill: Counter[CompiledSkill | None] = Counter()
        self._lacking_threads: Counter[tuple[Account, str]] = Counter()
        self._starting = 0
        self._sync_lacking_threads = 0

    @property
    def full(self) -> bool:
        return len(self.slots) >= self._policy.task_concurrency

    def enter(self, queue: Queue, skill: CompiledSkill | None) -> Place:
        self._hold(place := Place(self, queue, skill), 1)
        self.count(place, 1)
        return place

    def leave(self, place: Place) -> None:
        self._hold(place, -1)
        place.update(left=True)

    def may_start(self, demand: Demand, skill: CompiledSkill | None) -> bool:
        # A task's last attempt runs apart from all that met a crash, so that the next crash names its cause.
        if demand.losses and self.suspects:
            suspects = (demand, *(place.queue.demand for place in self.suspects))
            if any(self._policy.is_last_attempt(each.losses) for each in suspects):
                return False
        if skill is None:
            return True
        # A skill at its limit must still reach the descendants that its own tasks wait for.
        running = self._active_of_skill if demand.recursive else self._of_skill
        if (limit := skill.options.get("concurrency")) and running[skill] >= limit:
            return False
        if skill.signature.is_async or self.free_threads > self._starting:
            return True
        # Steps that wait for threads would take each as it is freed, so one task joins them.
        return bool(self._lacking_threads) and not (self._starting or self._sync_lacking_threads)

    def has_share(self, queue: Queue) -> bool:
        account, demand = queue
        if (account, demand.skill) in self._lacking_threads:  # more would only wait too
            return False
        large = demand.memory > SMALL
        room = self._budget.size // 2 - self._memory[large]
        fits = demand.memory <= (min(room, self._budget.free) if large else room)
        if not demand.depth:
            return large not in self._memory or (fits and self._memory_of[large, account] < _SHARE * room)
        # Parents keep their memory until their children end, so one child at each depth goes beyond it.
        return fits or (account, demand.depth) not in self._depths

    def count(self, place: Place, more: int) -> None:
        """Add the place as it is now to the figures, or take it out of them."""
        if place.left or not place.active:
            return
        account, demand = place.queue
        tally(self.tenants, account.tenant, more)
        tally(self.accounts, account, more)
        tally(self._active_of_skill, place.skill, more)
        self._starting += more * place.starting
        if place.suspect:
            (self.suspects.add if more > 0 else self.suspects.remove)(place)
        if place.lacks_thread:
            tally(self._lacking_threads, (account, demand.skill), more)
            self._sync_lacking_threads += more * (
                place.skill is not None and not place.skill.signature.is_async
            )
        else:
            (self.slots.add if more > 0 else self.slots.remove)(place)

    def _hold(self, place: Place, more: int) -> None:
        account, demand = place.queue
        (self._budget.take if more > 0 else self._budget.release)(demand.memory)
        tally(self._memory, large := demand.memory > SMALL, more * demand.memory)
        tally(self._memory_of, (large, account), more * demand.memory)
        tally(self._depths, (account, demand.depth), more)
        tally(self._of_skill, place.skill, more)
