"""What a worker's attempts hold of it (slots, threads and memory), and so which task may start next."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import TypedDict, Unpack

from agentserve.core.definition.catalog import CompiledSkill
from agentserve.core.memory import SMALL, MemoryBudget
from agentserve.tasks.backlog import tally
from agentserve.tasks.queues import Account, Demand, Queue
from agentserve.tasks.record import Policy

# A caller's tasks hold at most this many times the memory that they leave to other tasks.
_SHARE = 3


class _Changes(TypedDict, total=False):
    idle: bool
    waits: int
    threads: int
    threads_wanted: int
    starting: bool
    suspect: bool
    left: bool


class Allocation:
    """One attempt's part of a worker. To the thread pool, it is where the attempt gets its threads."""

    def __init__(self, capacity: Capacity, queue: Queue, skill: CompiledSkill | None) -> None:
        self.queue = queue
        self.skill = skill  # None if this server lacks it
        self.idle = False  # it only waits, for a child, an answer or a time
        self.waits = 0  # that its journal does not see
        self.threads = 0
        self.threads_wanted = 0
        self.starting = skill is not None and not skill.signature.is_async  # it is yet to ask for its thread
        self.suspect = queue.demand.losses > 0  # it may be what killed its last process
        self.borrows = False  # it runs beyond its skill's `concurrency`, for a task that waits for it
        self.overdraws = False  # likewise beyond the memory budget
        self.left = False
        self._capacity = capacity

    @property
    def active(self) -> bool:
        return not (self.idle or self.waits)

    @property
    def lacks_thread(self) -> bool:
        return bool(self.threads_wanted) and not self.threads

    def update(self, **changes: Unpack[_Changes]) -> None:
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
        self.slots: set[Allocation] = set()  # those that hold one
        self.suspects: set[Allocation] = set()  # that are active
        self.tenants: Counter[str] = Counter()  # active attempts, which decide whose turn it is
        self.accounts: Counter[Account] = Counter()
        self.short_of_memory: set[bool] = set()  # whether the inputs are large that have had to wait
        self._policy = policy
        self._budget = memory
        self._memory: Counter[bool] = Counter()  # by whether the inputs are large
        self._memory_of: Counter[tuple[bool, Account]] = Counter()
        self._overdrawn: Counter[tuple[Account, int, bool]] = Counter()  # by depth and size
        self._of_skill_at: Counter[tuple[CompiledSkill | None, int]] = Counter()  # by depth
        self._of_skill: Counter[CompiledSkill | None] = Counter()
        self._active_of_skill: Counter[CompiledSkill | None] = Counter()
        self._lacking_threads: Counter[tuple[Account, str]] = Counter()
        self._starting = 0
        self._threads_wanted = 0
        self._sync_lacking_threads = 0

    @property
    def full(self) -> bool:
        return len(self.slots) >= self._policy.task_concurrency

    def enter(self, queue: Queue, skill: CompiledSkill | None) -> Allocation:
        allocation = Allocation(self, queue, skill)
        allocation.borrows, allocation.overdraws = (
            self._is_at_limit(self._of_skill, skill),
            not self._fits(queue.demand),
        )
        self._hold(allocation, 1)
        self.count(allocation, 1)
        return allocation

    def leave(self, allocation: Allocation) -> None:
        self._hold(allocation, -1)
        allocation.update(left=True)

    def may_start(self, demand: Demand, skill: CompiledSkill | None) -> bool:
        # A task's last attempt runs apart from all that met a crash, so that the next crash names its cause.
        if demand.losses and self.suspects:
            suspects = (demand, *(allocation.queue.demand for allocation in self.suspects))
            if any(self._policy.is_last_attempt(each.losses) for each in suspects):
                return False
        if skill is None:
            return True
        # A skill at its limit must still reach the descendants that its tasks wait for, one at each depth.
        if self._is_at_limit(self._of_skill, skill) and (
            not demand.recursive
            or self._is_at_limit(self._active_of_skill, skill)
            or (skill, demand.depth) in self._of_skill_at
        ):
            return False
        if skill.signature.is_async or self.free_threads > self._starting:
            return True
        # Steps that wait for threads would take each as it is freed, so one task joins them.
        return bool(self._threads_wanted) and not (self._starting or self._sync_lacking_threads)

    def has_share(self, queue: Queue) -> bool:
        account, demand = queue
        if (account, demand.skill) in self._lacking_threads:  # more would only wait too
            return False
        large = demand.memory > SMALL
        if not demand.depth:
            within_share = self._memory_of[large, account] < _SHARE * self._room(large)
            fits = large not in self._memory or (self._fits(demand) and within_share)
        else:  # parents keep their memory until their children end, so one child at each depth goes beyond it
            fits = self._fits(demand) or (account, demand.depth, large) not in self._overdrawn
        if not fits:
            self.short_of_memory.add(large)
        return fits

    def count(self, allocation: Allocation, more: int) -> None:
        """Add the allocation as it is now to the figures, or take it out of them."""
        if allocation.left or not allocation.active:
            return
        account, demand = allocation.queue
        tally(self.tenants, account.tenant, more)
        tally(self.accounts, account, more)
        tally(self._active_of_skill, allocation.skill, more)
        self._threads_wanted += more * allocation.threads_wanted
        self._starting += more * allocation.starting
        if allocation.suspect:
            (self.suspects.add if more > 0 else self.suspects.remove)(allocation)
        if allocation.lacks_thread:
            tally(self._lacking_threads, (account, demand.skill), more)
            self._sync_lacking_threads += more * (
                allocation.skill is not None and not allocation.skill.signature.is_async
            )
        else:
            (self.slots.add if more > 0 else self.slots.remove)(allocation)

    def _is_at_limit(self, running: Counter[CompiledSkill | None], skill: CompiledSkill | None) -> bool:
        limit = skill.options.get("concurrency") if skill else None
        return bool(limit and running[skill] >= limit)

    def _room(self, large: bool) -> int:
        """Tasks have half of the budget. Large inputs leave a quarter of that to the small ones."""
        half, of_small, of_large = self._budget.size // 2, self._memory[False], self._memory[True]
        if large:
            return half - max(half // 4, of_small) - of_large
        return max(half // 4, half - of_large) - of_small

    def _fits(self, demand: Demand) -> bool:
        large = demand.memory > SMALL
        return demand.memory <= self._room(large) and not (large and demand.memory > self._budget.free)

    def _hold(self, allocation: Allocation, more: int) -> None:
        account, demand = allocation.queue
        (self._budget.take if more > 0 else self._budget.release)(demand.memory)
        tally(self._memory, large := demand.memory > SMALL, more * demand.memory)
        tally(self._memory_of, (large, account), more * demand.memory)
        tally(self._overdrawn, (account, demand.depth, large), more * allocation.overdraws)
        tally(self._of_skill_at, (allocation.skill, demand.depth), more)
        tally(self._of_skill, allocation.skill, more)
