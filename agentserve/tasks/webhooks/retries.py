"""What becomes of a webhook after a turn at sending."""

from __future__ import annotations

import random
from dataclasses import dataclass

from agentserve.tasks.record import Task, Webhook

_LONGEST_WAIT = 3600.0


@dataclass(frozen=True, slots=True)
class Failure:
    reason: str  # for the log; never holds the URL
    retry_after: float = 0.0
    gone: bool = False  # the receiver asked for no more


@dataclass(frozen=True, slots=True)
class Retries:
    attempts: int
    first_wait: float

    def wait(self, failures: int, asked: float) -> float:
        doubled = self.first_wait * 2.0 ** min(failures - 1, 32)
        return min(max(doubled * random.uniform(0.8, 1.2), asked), _LONGEST_WAIT)

    def settle(self, task: Task, hook: Webhook, cursor: int, failure: Failure | None, now: float) -> bool:
        """Record that events up to `cursor` were delivered. Returns whether any was given up on."""
        if cursor > hook.cursor:
            hook.cursor, hook.failures = cursor, 0
        hook.retry_at = now
        if failure is None:
            return False
        if failure.gone:
            task.webhooks.remove(hook)
            return True
        hook.failures += 1
        if hook.failures < self.attempts:
            hook.retry_at += self.wait(hook.failures, failure.retry_after)
            return False
        # The backlog goes too, or a dead receiver would cost a full round for every event.
        # The outcome, which matters most, gets a round of its own.
        hook.cursor, hook.failures = max(cursor + 1, task.seq - task.finished), 0
        return True
