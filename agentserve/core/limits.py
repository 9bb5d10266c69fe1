"""The bounds that hold on every transport."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from agentserve.core.problems import Problem

# Which of a worker's limits a request counts against. Each is counted apart, so none can crowd out another.
# A `control` is brief, and may be what frees a place: reading, answering, cancelling or deleting a task.
CountsAs: TypeAlias = Literal["call", "watcher", "control"]

# The controls that a connection may have under way beyond `max_connection_calls`.
SPARE_CONTROLS = 256
_LEAST_ROOM = 10_000


@dataclass(frozen=True, slots=True)
class Limits:
    max_message: int = 16 * 1024 * 1024
    max_memory: int = 512 * 1024 * 1024
    max_depth: int = 128
    max_connection_calls: int = 256
    max_calls: int = 10_000
    max_watchers: int | None = None
    timeout: float = 300.0
    stall_timeout: float = 60.0
    heartbeat: float = 15.0
    threads: int = 40
    input_queue: int = 64

    @property
    def watchers(self) -> int:
        """`max_watchers`, which follows `max_calls` unless it is given."""
        return self.max_watchers or self.max_calls

    def room_for(self, kind: CountsAs) -> int:
        """How many a worker holds at once. For watchers, that includes those whose caller is not yet known."""
        if kind == "watcher":
            return self.watchers + _LEAST_ROOM
        return self.max_calls if kind == "call" else max(self.max_calls, _LEAST_ROOM)

    def full(self, kind: CountsAs) -> Problem:
        """The 503 for one too many."""
        setting = "max_watchers" if kind == "watcher" else "max_calls"
        limit = self.watchers if kind == "watcher" else self.room_for(kind)
        what = "operations on tasks" if kind == "control" else f"{kind}s"
        return at_capacity(f"The server is at its limit of {limit} {what} ({setting}).", setting, limit)


class Quota(NamedTuple):
    """Where one caller stands against one limit."""

    policy: str  # our own name for the limit, never a caller's text
    quota: int
    window: int | None  # seconds; None for a limit on what is under way at once
    remaining: int
    reset: int  # seconds until there is room again


def quota_fields(quotas: Sequence[Quota]) -> dict[str, str]:
    def policy(quota: Quota) -> str:
        unit = 'qu="concurrent-requests"' if quota.window is None else f"w={quota.window}"
        return f'"{quota.policy}";q={quota.quota};{unit}'

    return {
        "ratelimit-policy": ", ".join(map(policy, quotas)),
        "ratelimit": ", ".join(f'"{quota.policy}";r={quota.remaining};t={quota.reset}' for quota in quotas),
    }


def over_quota(code: str, detail: str, quotas: Sequence[Quota]) -> Problem:
    """A refusal before any work began. At least one of `quotas` has nothing remaining."""
    return Problem.of(
        code,
        detail,
        headers=quota_fields(quotas),
        retry_after=max(quota.reset for quota in quotas if not quota.remaining),
        started=False,
        limits=[quota._asdict() for quota in quotas],
    )


def at_capacity(detail: str, setting: str, limit: int, retry_after: int = 1) -> Problem:
    """The 503 for a full server, connection or queue. `setting` names the limit, such as `max_calls`."""
    return over_quota("unavailable", detail, [Quota(setting, limit, None, 0, retry_after)])
