"""Every move in a task's life, as an edit of a `Change`. Nothing here waits or touches a store."""

from __future__ import annotations

import time
from datetime import UTC, datetime
from typing import Any

from agentserve.core import jsontext
from agentserve.core.calls import Event
from agentserve.core.problems import Problem
from agentserve.tasks.policy import Policy
from agentserve.tasks.record import Logged, OpenQuestion, Status, Task
from agentserve.tasks.store import Change

PARAMETERS = "params"
# The entry of a question that got no answer in time. No JSON text is empty.
EXPIRED = b""


def answer_entry(question_id: str) -> str:
    return f"answer:{question_id}"


def log(change: Change, kind: str, data: bytes) -> None:
    task = change.task
    task.seq += 1
    task.updated = time.time()
    change.events.append(Logged(task.seq, kind, data, task.updated))


def enqueue(change: Change) -> None:
    change.task.lease = None
    _enter(change, "queued")


def claim(change: Change, policy: Policy) -> None:
    task = change.task
    task.attempt += 1
    task.written = 0
    task.lease = time.time() + policy.lease
    if (number := task.attempt - task.unstarted) > 1:
        task.progress = None
        log(change, "restarted", b'{"attempt":%d}' % number)
    _enter(change, "running")


def finish(change: Change, outcome: Event, policy: Policy, status: Status | None = None) -> None:
    task = change.task
    task.status = status or ("failed" if outcome.kind == "error" else "succeeded")
    task.lease = task.question = None
    task.keep_until = time.time() + policy.task_retention
    log(change, outcome.kind, outcome.data)


def cancel(change: Change, policy: Policy) -> bool:
    task = change.task
    if task.status == "cancelled":
        return False
    if task.finished:
        raise Problem.of("conflict", f"The task has already {task.status}, so it cannot be cancelled.")
    finish(change, Event.error(Problem.of("cancelled", "The task was cancelled.")), policy, "cancelled")
    return True


def release(change: Change) -> None:
    """Let go of a resumable task: parked if it waits for an answer, and otherwise queued."""
    if change.task.question is None:
        enqueue(change)
    else:
        change.task.lease = None


def ask(change: Change, text: str, schema: dict[str, Any], seconds: float) -> str:
    task = change.task
    task.asked += 1
    task.question = question = OpenQuestion(f"q{task.asked}", text, schema, time.time() + seconds)
    task.status = "input-required"
    log(change, "ask", jsontext.dumps(_published(question)))
    return question.id


def close_question(change: Change, answer: bytes | None) -> None:
    """With an answer, with EXPIRED, or with None when the skill no longer wants one."""
    task = change.task
    assert task.question is not None
    if answer is not None:
        change.entries[answer_entry(task.question.id)] = answer
    if answer:
        log(change, "answered", jsontext.dumps({"question": task.question.id}))
    task.question = None
    _enter(change, "queued" if task.lease is None else "running")


def time_out(change: Change, policy: Policy) -> bool:
    """Act on a lease or a parked question that has run out. False if none has."""
    task = change.task
    timer = task.schedule()[1]
    if task.finished or timer is None or timer > time.time():
        return False
    if task.lease is None:
        close_question(change, EXPIRED)
        return True
    task.losses += task.question is None  # waiting for an answer cannot be what killed the process
    if not task.resumable:
        finish(change, interrupted("its server stopped"), policy)
    elif task.losses >= policy.task_attempts:
        detail = f"The task's server stopped during each of {task.losses} attempts (task_attempts)."
        finish(change, Event.error(Problem.of("interrupted", detail)), policy)
    else:
        release(change)
    return True


def interrupted(cause: str) -> Event:
    detail = f"The task was cut off because {cause}. Only a skill with resume=True is run again."
    return Event.error(Problem.of("interrupted", detail))


def view(task: Task, outcome: bytes = b"null") -> bytes:
    """The task as callers see it. `outcome` is the data of a finished one's last event."""
    members = {
        "id": task.id,
        "agent": task.agent,
        "skill": task.skill,
        "status": task.status,
        "progress": task.progress,
        "question": task.question and _published(task.question),
        "created": timestamp(task.created),
        "updated": timestamp(task.updated),
        "seq": task.seq,
        "labels": task.labels,
    }
    result, error = (outcome, b"null") if task.status == "succeeded" else (b"null", outcome)
    return b'%b,"result":%b,"error":%b}' % (jsontext.dumps(members)[:-1], result, error)


def _enter(change: Change, status: Status) -> None:
    change.task.status = status
    log(change, "status", b'{"status":"%b"}' % status.encode())


def _published(question: OpenQuestion) -> dict[str, Any]:
    expires = timestamp(question.expires)
    return {"id": question.id, "text": question.text, "schema": question.schema, "expires": expires}


def timestamp(moment: float) -> str:
    latest = 253402300799.0  # the end of the year 9999
    return datetime.fromtimestamp(min(moment, latest), UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
