"""How many tasks may be queued: in all, by one tenant and by one caller.

Only top-level tasks count, and only they are refused. A child is part of work that was already accepted.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable

from agentserve.core.definition.catalog import Catalog
from agentserve.core.limits import at_capacity
from agentserve.core.problems import Problem
from agentserve.tasks.backlog import Backlog, tally
from agentserve.tasks.queues import Account
from agentserve.tasks.record import Policy, Task

# By default each may hold this many times the room that it leaves, so that no number of them fills the queue
# before the next has had a part.
_CALLER_SHARE, _TENANT_SHARE = 3, 9


class QueueCaps:
    """`recount` brings the backlog up to date."""

    def __init__(
        self, policy: Policy, backlog: Backlog, recount: Callable[[], Awaitable[None]], catalog: Catalog
    ) -> None:
        self._policy = policy
        self._backlog = backlog
        self._recount = recount
        # With no authenticator, there is no other caller for the anonymous ones to leave room for.
        self._guarded = any(gate.authenticators for gate in catalog.gates)
        self._storing: Counter[Account | str | None] = Counter()  # by account, by tenant, and in all

    @contextlib.asynccontextmanager
    async def admitting(self, task: Task) -> AsyncIterator[None]:
        """Holds the task's room while it is stored. Raises `unavailable` if there is none."""
        account = task.account
        keys = () if task.depth else (account, account.tenant, None)
        if keys and self._refusal(account) is not None:
            await self._recount()
            if (refusal := self._refusal(account)) is not None:
                raise refusal
        for key in keys:
            tally(self._storing, key, 1)
        try:
            yield
        finally:
            for key in keys:
                tally(self._storing, key, -1)

    def _refusal(self, account: Account) -> Problem | None:
        policy, backlog, storing = self._policy, self._backlog, self._storing
        limit, total = policy.max_queued_tasks, backlog.total + storing[None]
        own = backlog.of_account[account] + storing[account]
        if total >= (limit if own else max(limit, 2)):  # even a queue of one is not one caller's
            return _full(f"{limit} tasks are waiting already", "max_queued_tasks", limit)
        spare = limit - total - 1  # the last place is for one who has none
        if account.caller or self._guarded or policy.max_queued_per_caller:
            most = policy.max_queued_per_caller or max(1, _CALLER_SHARE * spare)
            if own >= most:
                return _full(f"This caller has {own} tasks waiting already", "max_queued_per_caller", most)
        if account.tenant:
            held = backlog.of_tenant[account.tenant] + storing[account.tenant]
            most = policy.max_queued_per_tenant or max(1, _TENANT_SHARE * spare)
            if held >= most and (own or policy.max_queued_per_tenant or spare < 1):
                return _full(f"This tenant has {held} tasks waiting already", "max_queued_per_tenant", most)
        return None


def _full(fact: str, setting: str, limit: int) -> Problem:
    return at_capacity(f"{fact} ({setting}).", setting, limit)
