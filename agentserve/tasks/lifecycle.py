"""Every move in a task's life, as an edit of a `Change`. Nothing here waits or touches a store."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

import orjson

from agentserve.core.calls import Event
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.storage.contract import Logged
from agentserve.tasks.record import Change, OpenQuestion, Policy, Status, Task

PARAMETERS = "params"
# The entry of a question that got no answer in time. No JSON text is empty.
EXPIRED = b""


def answer_entry(question_id: str) -> str:
    return f"answer:{question_id}"


def log(change: Change, kind: str, data: bytes) -> None:
    task = change.task
    if not task.finished:  # the outcome is the last event, whatever the skill does while it unwinds
        task.seq += 1
        task.updated = change.now
        change.events.append(Logged(task.seq, kind, data, task.updated))


def enqueue(change: Change) -> None:
    task = change.task
    task.lease = task.wake = None
    task.ready = task.finished or task.question is not None
    if not task.ready:
        _enter(change, "queued")


def claim(change: Change, holder: str, until: float) -> None:
    task = change.task
    task.attempt += 1
    task.written = 0
    task.lease, task.holder = until, holder
    if not task.ready:
        _enter(change, "running")
    task.begun = True
    task.ready = task.idle = task.crashed = task.accompanied = False


def unclaim(change: Change) -> None:
    """Give back a task whose function was never called in this attempt."""
    task = change.task
    task.unstarted += 1
    if task.finished and task.attempt == task.unstarted:  # it has nothing to clean up
        task.lease = None
    else:
        enqueue(change)


def decline(change: Change, build: str) -> None:
    """Leave a task to servers with other code."""
    change.task.declined = sorted({*change.task.declined, build})
    if change.task.lease is not None:
        enqueue(change)


def restart(change: Change) -> None:
    """Void the chunks and the progress so far."""
    task = change.task
    if not task.finished:
        task.progress = None
        log(change, "restarted", orjson.dumps({"attempt": task.attempt - task.unstarted}))


def finish(
    change: Change, outcome: Event, policy: Policy, status: Status | None = None, *, cleanup: bool = False
) -> None:
    """With `cleanup`, an attempt goes on, or another is made, until the task is finished again without it."""
    task = change.task
    if not task.finished:
        log(change, outcome.kind, outcome.data)
        task.status = status or ("failed" if outcome.kind == "error" else "succeeded")
        task.keep_until = change.now + policy.task_retention
    task.question = task.wake = None
    task.lease = task.lease if cleanup else None
    task.ready = cleanup and task.lease is None


def cancel(change: Change, policy: Policy) -> bool:
    task = change.task
    if task.status == "cancelled":
        return False
    if task.finished:
        raise Problem.of("conflict", f"The task has already {task.status}, so it cannot be cancelled.")
    outcome = Event.error(Problem.of("cancelled", "The task was cancelled."))
    finish(change, outcome, policy, "cancelled", cleanup=task.lease is not None or task.suspended)
    return True


def park(change: Change, asking: bool, wake: float | None) -> None:
    """Let go of a task until `wake`, or until its question is closed."""
    task = change.task
    if task.finished or (task.question is None and (asking or wake is None)):  # that has just happened
        enqueue(change)
    else:
        task.lease, task.wake = None, wake


def ask(change: Change, text: str, schema: dict[str, Any], seconds: float) -> None:
    task = change.task
    if not task.finished:
        task.asked += 1
        task.question = question = OpenQuestion(f"q{task.asked}", text, schema, change.now + seconds)
        task.status = "input-required"
        log(change, "ask", jsontext.dumps(_published(question)))


def close_question(change: Change, answer: bytes | None) -> None:
    """With an answer, with EXPIRED, or with None when the skill no longer wants one."""
    task = change.task
    assert task.question is not None
    if answer is not None:
        change.entries[answer_entry(task.question.id)] = answer
    if answer:
        log(change, "answered", jsontext.dumps({"question": task.question.id}))
    task.question = None
    if task.lease is None:
        enqueue(change)
    else:
        _enter(change, "running")


def end_wait(change: Change) -> bool:
    """Wake a parked task whose time has come. False if it has not."""
    task = change.task
    if task.lease is not None:
        return False
    if task.question is not None and task.question.expires <= change.now:
        close_question(change, EXPIRED)
    elif task.wake is not None and task.wake <= change.now:
        enqueue(change)
    else:
        return False
    return True


def lose_attempt(change: Change, policy: Policy) -> None:
    """The process that held the task has died."""
    task = change.task
    task.losses += not task.idle
    task.crashes += not task.idle
    task.crashed = True
    if task.begun and not task.resumable:
        finish(change, interrupted("its server stopped"), policy)
    elif not task.idle and task.losses >= policy.task_attempts + (task.accompanied or not task.begun):
        detail = f"The task's server stopped during each of {task.losses} attempts (task_attempts)."
        finish(change, Event.error(Problem.of("interrupted", detail)), policy)
    else:
        (enqueue if task.begun else unclaim)(change)


def interrupted(cause: str) -> Event:
    detail = f"The task was cut off because {cause}. Only a skill with resume=True is run again."
    return Event.error(Problem.of("interrupted", detail))


def view(task: Task, outcome: bytes = b"null") -> bytes:
    """The task as callers see it. `outcome` is the data of a finished one's last event."""
    result, error = (outcome, b"null") if task.status == "succeeded" else (b"null", outcome)
    members = {
        "id": task.id,
        "agent": task.agent,
        "skill": task.skill,
        "status": task.status,
        "progress": jsontext.fragment(task.progress),
        "question": task.question and jsontext.fragment(_published(task.question)),
        "created": timestamp(task.created),
        "updated": timestamp(task.updated),
        "seq": task.seq,
        "labels": jsontext.fragment(task.labels),
        "result": jsontext.fragment(result),
        "error": jsontext.fragment(error),
    }
    return orjson.dumps(members)


def _enter(change: Change, status: Status) -> None:
    change.task.status = status
    log(change, "status", orjson.dumps({"status": status}))


def _published(question: OpenQuestion) -> dict[str, Any]:
    expires = timestamp(question.expires)
    return {"id": question.id, "text": question.text, "schema": question.schema, "expires": expires}


def timestamp(moment: float) -> str:
    latest = 253402300799.0  # the end of the year 9999
    return datetime.fromtimestamp(min(moment, latest), UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
