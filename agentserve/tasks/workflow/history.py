"""A task's records as `task.steps` shows them."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from agentserve.core.values import jsontext
from agentserve.core.values.encoder import to_plain
from agentserve.core.values.schemas import Schema
from agentserve.tasks import lifecycle
from agentserve.tasks.record import Task
from agentserve.tasks.repository import TaskRepository
from agentserve.tasks.workflow.arguments import digest
from agentserve.tasks.workflow.recording import exceptions, snapshots
from agentserve.tasks.workflow.records import CANCEL, PREFIX, RUNNING, StepRecord

_LONGEST_VALUE = 64 * 1024
_MOST_TRIES = 50
_LONGEST_TRY_MESSAGE = 1000
_SECRET = [b'"writeOnly":true', b'"format":"password"']


class Mark(NamedTuple):
    """How much of a task's record a caller has been shown. `complete` and `latest` are places in its order.

    A read that meets a write may miss a record and still find a later one. The next read finds both.
    """

    revision: int = 0  # of the task
    complete: int = 0  # it has had every record up to here
    latest: int = 0

    def __str__(self) -> str:
        return "-".join(map(str, self))

    def lacks(self, tries: list[StepRecord]) -> bool:
        last = tries[-1]
        return _is_open(last) or not self.complete or any((each.order or 0) > self.complete for each in tries)


async def changed_steps(
    repository: TaskRepository, task: Task, after: str | None
) -> tuple[list[list[StepRecord]], str]:
    """Those that have changed since the mark `after` or are still open, and the next mark."""
    known = Mark(*map(int, after.split("-"))) if after else Mark()
    if after and known.revision == task.revision:
        return [], after
    steps = await load_steps(repository, task)
    latest = max((each.order or 0 for tries in steps for each in tries), default=0)
    undisturbed = (now := await repository.load(task.id)) is not None and now.revision == task.revision
    mark = Mark(task.revision, latest if undisturbed else known.latest, latest)
    return list(filter(known.lacks, steps)), str(mark)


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
    begun = [each for each in tries if each.started or each.settled]
    status = _status(last, task, _is_open(last))
    retry_at = begun[-1].retry_at if begun and status == "running" else None
    members: dict[str, Any] = {
        "id": step_id(last.name),
        "name": last.label,
        "kind": last.kind,
        "parent": step_id(last.name.rpartition("/")[0]) if "/" in last.name else None,
        "status": status,
        "attempts": len(begun),
        "started": _time(first.started),
        "ended": _time(last.ended or last.abandoned_at) if status != "running" else None,
    }
    if until := retry_at or last.note.get("until"):
        members["until"] = _time(until)
    # An id may be the key to its task. The owner is told those that the task waits for, as by `waiting`.
    if (with_outcome or last.kind != "submit") and (child := _child(last)):
        members["task"] = child
    if len(begun) > 1 or any(each.retry_at for each in begun):
        members["tries"] = [_try(each, task, with_outcome) for each in begun[-_MOST_TRIES:]]
    if with_outcome:
        failed = [each for each in tries if each.status == "failed"]
        members["result"] = _result(last) if last.status == "succeeded" else None
        members["error"] = _error(failed[-1]) if failed and last.status != "succeeded" else None
    return members


def shown_input(parameters: bytes, schema: Schema) -> Any:
    """As `_result`. A parameter is shown only if the schema says that it holds no secret."""
    if len(parameters) > _LONGEST_VALUE:
        return f"<an input of {len(parameters)} bytes>"
    given = jsontext.object_in(parameters, exact=True) or {}
    signs = [*_SECRET, b'"$ref"'] if _mentions(schema.get("$defs"), _SECRET) else _SECRET
    declared = schema["properties"]
    if _mentions({key: part for key, part in schema.items() if key not in ("properties", "$defs")}, signs):
        return dict.fromkeys(given, "<secret>")  # such as an `allOf`, which may be about any of them
    # Another name may be an alias of a secret, or one that the skill took when the task was made.
    others_plain = schema.get("additionalProperties") is not False and not _mentions(declared, signs)

    def is_plain(name: str) -> bool:
        return not _mentions(declared[name], signs) if name in declared else others_plain

    return {name: value if is_plain(name) else "<secret>" for name, value in given.items()}


def _mentions(schema: Any, signs: Iterable[bytes]) -> bool:
    text = jsontext.dumps(schema)
    return any(sign in text for sign in signs)


def _is_open(last: StepRecord) -> bool:
    return last.abandoned is None and (last.status == "running" or last.retry_at is not None)


def _status(record: StepRecord, task: Task, is_open: bool) -> str:
    if record.abandoned is not None or (is_open and (task.over or _is_superseded(record, task))):
        return "cancelled"
    return "running" if is_open else record.status


def _is_superseded(record: StepRecord, task: Task) -> bool:
    """Only a task's latest question is open. A rerun leaves an earlier one's record so if a deploy reworded it."""
    return "question" in record.note and int(record.note["question"][1:]) < task.asked


def _time(moment: float) -> str | None:
    return lifecycle.timestamp(moment) if moment else None


def _try(record: StepRecord, task: Task, with_outcome: bool) -> dict[str, Any]:
    status = _status(record, task, not record.settled)
    ended = _time(record.ended or record.abandoned_at) if status != "running" else None
    members: dict[str, Any] = {"status": status, "started": _time(record.started), "ended": ended}
    if with_outcome and record.status == "failed":
        error = _error(record)
        members["error"] = error | {"message": error["message"][:_LONGEST_TRY_MESSAGE]}
    return members


def _child(record: StepRecord) -> Any:
    if record.kind == "submit" and record.status == "succeeded":
        return snapshots.thaw(record.outcome)[0]
    return record.note.get("task")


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
