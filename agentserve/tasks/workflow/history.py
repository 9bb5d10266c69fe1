"""A task's records as `task.steps` shows them."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from agentserve.core.values import jsontext
from agentserve.core.values.encoder import to_plain
from agentserve.tasks import lifecycle
from agentserve.tasks.record import Task
from agentserve.tasks.repository import TaskRepository
from agentserve.tasks.workflow.arguments import digest
from agentserve.tasks.workflow.recording import exceptions, snapshots
from agentserve.tasks.workflow.records import CANCEL, PREFIX, RUNNING, StepRecord

_LONGEST_VALUE = 64 * 1024


def step_id(name: str) -> str:
    """The same for each try at a record's step."""
    parent, slash, own = name.rpartition("/")
    return digest(parent + slash + own.partition("#")[0])[:16]


async def load_records(repository: TaskRepository, task_id: str) -> dict[str, StepRecord]:
    stored = await repository.entries(task_id, PREFIX)
    return {name: StepRecord.decode(name, text) for name, text in stored.items()}


async def load_steps(repository: TaskRepository, task: Task) -> list[list[StepRecord]]:
    """The tries at each step, in the order in which the steps began."""
    running = json.loads(await repository.entry(task.id, RUNNING) or b"[]")
    records = {name: StepRecord(name, label, kind, started=at) for name, label, kind, at in running}
    records |= await load_records(repository, task.id)
    records.pop(CANCEL, None)
    return by_step(records.values())


def by_step(records: Iterable[StepRecord]) -> list[list[StepRecord]]:
    steps: defaultdict[str, list[StepRecord]] = defaultdict(list)
    # One that has no time is either from format 1, or waits for its retry.
    for record in sorted(records, key=lambda each: (each.started or each.opened * 1e12, each.opened)):
        steps[step_id(record.name)].append(record)
    return list(steps.values())


def view(tries: list[StepRecord], task: Task, with_outcome: bool) -> dict[str, Any]:
    first, last = tries[0], tries[-1]
    if last.abandoned is not None:
        status = "cancelled"
    elif last.status == "running" or last.retry_at is not None:
        status = "cancelled" if task.finished and task.lease is None and not task.ready else "running"
    else:
        status = last.status
    members: dict[str, Any] = {
        "id": step_id(last.name),
        "name": last.label,
        "kind": last.kind,
        "parent": step_id(last.name.rpartition("/")[0]) if "/" in last.name else None,
        "status": status,
        "attempts": sum(bool(each.started or each.settled) for each in tries),
        "started": lifecycle.timestamp(first.started) if first.started else None,
        "ended": lifecycle.timestamp(last.ended) if last.ended and status != "running" else None,
    }
    if with_outcome:
        failed = [each for each in tries if each.status == "failed"]
        members["result"] = _result(last) if last.status == "succeeded" else None
        members["error"] = _error(failed[-1]) if failed and last.status != "succeeded" else None
    return members


def _result(record: StepRecord) -> Any:
    """Text in angle brackets stands for one that cannot be shown."""
    if len(record.outcome) > _LONGEST_VALUE:
        return f"<a record of {len(record.outcome)} bytes>"
    try:
        value = snapshots.thaw(record.outcome)
    except (LookupError, TypeError, ValueError):
        return "<a value whose class is gone>"
    if record.kind in ("ask", "signal"):
        return jsontext.loads(value.encode())
    if record.kind == "approval":
        answer, by = jsontext.loads(value.encode())
        return {"answer": answer, "by": by and by["subject"]}
    try:
        return to_plain(value[0] if record.kind == "submit" else value)
    except Exception:  # a user's serialiser may raise anything
        return f"<{type(value).__qualname__}>"


def _error(record: StepRecord) -> dict[str, Any]:
    kind, message = exceptions.summary(record.outcome)
    return {"type": kind, "message": message}
