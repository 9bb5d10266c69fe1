"""The numbers that govern tasks. Times are seconds."""

from __future__ import annotations

from dataclasses import dataclass

_DAY = 24 * 3600.0


@dataclass(frozen=True, slots=True)
class Policy:
    lease: float = 15.0
    task_attempts: int = 3
    task_concurrency: int = 256
    max_queued_tasks: int = 10_000
    max_task_log: int = 16 * 1024 * 1024
    task_retention: float = 7 * _DAY
    question_timeout: float = _DAY
    park_after: float = 60.0
    idempotency_retention: float = _DAY
