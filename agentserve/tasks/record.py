"""What is stored about a task. Times are seconds since the epoch, since processes share them."""

from __future__ import annotations

import functools
import hashlib
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import compress
from operator import ne
from typing import Any, Literal, TypeAlias

from pydantic_core import from_json, to_json, to_jsonable_python

from agentserve.core.calls import Event
from agentserve.core.principals import ANONYMOUS, Principal, bearer_token
from agentserve.core.problems import Problem
from agentserve.storage.contract import Append, Logged, Record, StoreError, Write
from agentserve.tasks.queues import LEAST_MEMORY, Account, Demand, Queue, digest, skill_key

Status: TypeAlias = Literal["queued", "running", "input-required", "succeeded", "failed", "cancelled"]
FINISHED = frozenset({"succeeded", "failed", "cancelled"})
STATUSES = ("queued", "running", "input-required", *sorted(FINISHED))

# Each is an index of task ids by time. See `Task.indexes`.
Index: TypeAlias = Literal["leased", "timer", "webhook"]
INDEXES: tuple[Index, ...] = ("leased", "timer", "webhook")

KIND = "task"
ANY_TENANT = "tenanted"
_DAY = 24 * 3600.0


@dataclass(frozen=True, slots=True)
class Policy:
    lease: float = 15.0
    task_attempts: int = 3
    task_concurrency: int = 256
    max_queued_tasks: int = 10_000
    max_queued_per_caller: int | None = None
    max_queued_per_tenant: int | None = None
    max_task_log: int = 16 * 1024 * 1024
    max_task_steps: int = 100_000
    max_task_children: int = 50_000
    max_task_signals: int = 1000
    task_retention: float = 7 * _DAY
    question_timeout: float = _DAY
    park_after: float = 60.0
    idempotency_retention: float = _DAY
    device: str | None = None

    def is_last_attempt(self, losses: int) -> bool:
        """Whether a task that has met that many crashes would fail at the next."""
        return losses >= max(1, self.task_attempts - 1)


@dataclass
class Webhook:
    """A URL that is sent a task's events, and how far that has got."""

    id: str
    url: str
    style: str = "events"  # how the body is written
    credentials: str | None = None  # already encrypted; opaque to the store
    cursor: int = 0  # the last event that was delivered or given up on
    failures: int = 0  # of the event after the cursor
    retry_at: float = 0.0  # nothing is sent before this, so it also serves as a sender's lease


@dataclass
class OpenQuestion:
    id: str
    text: str
    schema: dict[str, Any]
    expires: float
    # An answer waits here for the process that asked, which alone has the type to check it with.
    offer: str | None = None
    refused: str | None = None  # the last offer that did not fit
    refusal: dict[str, Any] | None = None
    approval: bool = False  # its schema is the whole check
    scope: str | None = None  # only another caller who has it may answer
    tool_call: str | None = None
    asked: float | None = None  # format 1 did not say


@dataclass
class Task:
    """Small, as it is rewritten on each change: the parameters are an entry, and the outcome is an event."""

    id: str
    agent: str
    version: str
    skill: str
    created: float
    updated: float
    owner: str = ANONYMOUS
    principal: dict[str, Any] | None = None
    meta: dict[str, str] = field(default_factory=dict)
    transport: str = ""
    content_type: str | None = None
    reply_type: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    resumable: bool = False
    memory: int = LEAST_MEMORY  # what its parameters count for in a worker's budget
    parent: str | None = None  # the task that submitted it
    children: int = 0
    conversation: str | None = None  # the record in whose queue it has a place, until it is over
    origin: str | None = None  # the first of the tasks that it is a retry of, whose `step_key`s it has
    retried: list[str] | None = (
        None  # the task that retries it, and a digest of that request's idempotency key
    )
    depth: int = 0  # how many tasks it descends from
    ancestors: list[str] = field(default_factory=list)  # the `skill_key` of each, once
    inherited: list[str] | None = None  # the account of the first of them
    build: str = ""  # of the server that accepted it or last ran it, as is `version`
    declined: list[str] = field(default_factory=list)  # builds that cannot run it
    status: Status = "queued"
    progress: dict[str, Any] | None = None
    question: OpenQuestion | None = None
    waiting: dict[str, Any] | None = None  # as callers see it, but with `until` as a number
    usage: dict[str, Any] | None = None
    signals: dict[str, list[int]] = field(default_factory=dict)  # how many were sent and taken, by name
    signal_bytes: int = 0  # of those that are not taken
    # What else wakes it while it is parked. It is `listed` once each of the tasks has it among its `waiters`.
    awaited_signals: list[str] = field(default_factory=list)
    awaited_tasks: list[str] = field(default_factory=list)
    listed: bool = True
    waiters: list[str] = field(default_factory=list)
    webhooks: list[Webhook] = field(default_factory=list)
    revision: int = 0  # how many times the record has been written
    seq: int = 0  # the last event's number
    asked: int = 0
    attempt: int = 0  # rises with each claim, and fences off the writes of earlier ones
    written: int = 0  # the attempt's count of its writes, so that one in doubt is not made twice
    unstarted: int = 0  # claims that were given back before the skill began
    begun: bool = True  # False while its attempt is known to wait for its function to be called
    losses: int = 0  # attempts that ended with their process, since it last got further
    crashes: int = 0  # the same in all
    accompanied: bool = False  # other tasks run beside its last attempt, so a crash may be theirs
    lease: float | None = None  # a process holds the task until then, by the store's clock
    holder: str | None = None  # that process, which keeps the task for longer while it is seen to run
    idle: bool = False  # its attempt only waits, so it cannot be what kills the process
    crashed: bool = False  # its last attempt ended with its process
    wake: float | None = None  # it is parked, and runs again then
    ready: bool = False  # it waits for a worker, though its status says that it asks, or that it has ended
    keep_until: float | None = None

    @property
    def finished(self) -> bool:
        return self.status in FINISHED

    @property
    def over(self) -> bool:
        """Whether it has ended, and has no clean-up left."""
        return self.finished and self.lease is None and not self.ready

    @property
    def suspended(self) -> bool:
        """Whether its skill has begun, and is to carry on in another attempt."""
        return self.resumable and self.attempt > self.unstarted and self.lease is None and not self.finished

    @property
    def runnable(self) -> bool:
        return self.status == "queued" or self.ready

    @property
    def parked(self) -> bool:
        return self.suspended and not self.runnable

    @property
    def needs_caller(self) -> bool:
        """Whether it has ended, or has a question for its owner."""
        return self.finished or (self.question is not None and self.question.scope is None)

    @property
    def tenant(self) -> str:
        """Its owner's, or else its agent's. Empty for none."""
        return (self.principal or {}).get("tenant") or self.agent.rpartition("/")[0]

    @property
    def subject(self) -> str | None:
        """Its owner's."""
        return from_json(self.owner)[2] if self.owner else None

    @property
    def account(self) -> Account:
        """Whose turn it takes."""
        if self.inherited is not None:
            return Account(*self.inherited)
        return Account(digest(self.tenant), digest(self.owner))

    def queue(self) -> Queue:
        skill, declined = skill_key(self.agent, self.skill), tuple(self.declined)
        recursive = skill in self.ancestors
        demand = Demand(
            skill, self.version, self.build, declined, self.depth, recursive, self.losses, self.memory
        )
        return Queue(self.account, demand)

    def indexes(self) -> dict[str, float]:
        """The task's time in each of `INDEXES` that lists it, in its queue's, and in those that it is found by.

        `leased` is the end of its lease. `timer` is the end of its wait while it is parked, or of its retention,
        or 0 if it has other tasks to wake or to be listed with. `webhook` has an event to deliver.
        """
        waits = filter(None, [self.question.expires if self.question else None, self.wake])
        found = {tenant_index(tenant := self.tenant): 0.0}
        if tenant:
            found[ANY_TENANT] = 0.0
        if self.owner != ANONYMOUS:
            found[owner_index(self.owner)] = 0.0
        if self.parent is not None:
            found[parent_index(self.parent)] = 0.0
        if self.question is not None:
            scope = self.question.scope
            found[question_index(self.owner) if scope is None else approval_index(tenant, scope)] = 0.0
        if self.waiting is not None and self.waiting["for"] == "turn":
            found[turn_index(self.owner)] = 0.0
        if self.runnable:
            found[self.queue().name] = self.created
        if self.lease is not None:
            found["leased"] = self.lease
        elif (timer := min(waits, default=self.keep_until)) is not None:
            found["timer"] = timer
        if not self.listed or (self.waiters and self.needs_caller):
            found["timer"] = 0.0
        if unsent := [hook.retry_at for hook in self.webhooks if hook.cursor < self.seq]:
            found["webhook"] = min(unsent)
        return found

    def copy(self) -> Task:
        """One that a change may edit. Changes replace the dictionaries, so those can be shared."""
        twin = object.__new__(Task)
        twin.__dict__ = vars(self).copy()
        twin.question = self.question and replace(self.question)
        twin.webhooks = [replace(hook) for hook in self.webhooks]
        return twin

    def encode(self) -> bytes:
        return to_json(self._members())

    def after(self, append: Append) -> Task:
        """As it is stored, if only chunks have been logged since. `append` is the last of them."""
        twin, last = self.copy(), append.items[-1]
        twin.revision, twin.seq, twin.updated = append.revision, last.seq, last.at
        return twin

    def template(self) -> bytes:
        """As `encode`, with places for what chunks change: `updated` as JSON, `revision`, `seq` and `written`."""
        lasting = to_json({name: value for name, value in self._members().items() if name not in _MOVING})
        return lasting[:-1].replace(b"%", b"%%") + b',"updated":%b,"revision":%d,"seq":%d,"written":%d}'

    def _members(self) -> dict[str, Any]:
        """Most of the fields are seldom used, and those that still have their defaults are left out."""
        members = vars(self)
        return dict(compress(members.items(), map(ne, members.values(), map(_DEFAULTS.__getitem__, members))))

    @classmethod
    def decode(cls, text: bytes) -> Task:
        """A process that is still running when a newer one migrates the store meets fields that it lacks."""
        fields = from_json(text)
        try:
            task = cls(**fields)
            if fields.get("question"):
                task.question = OpenQuestion(**fields["question"])
                task.idle = fields.get("idle", True)  # format 1 did not say
            if fields.get("webhooks"):
                task.webhooks = [Webhook(**hook) for hook in fields["webhooks"]]
        except TypeError:
            raise StoreError("a task's record is in another version's format") from None
        return task


# These are part of the format. `idle` is always written, since its absence marks format 1.
_DEFAULTS = vars(Task("", "", "", "", 0, 0)) | dict.fromkeys(
    ("id", "agent", "version", "skill", "created", "updated", "idle"), ...
)
_MOVING = ("updated", "revision", "seq", "written")


@dataclass(slots=True)
class Change:
    """One write, made whole or not at all."""

    task: Task
    events: list[Logged] = field(default_factory=list)
    entries: dict[str, bytes] = field(default_factory=dict)  # parameters, steps and answers; these overwrite
    others: list[Write] = field(default_factory=list)  # such as its idempotency key
    turn: Any = None  # for `TaskRepository.turn_writer`
    # On the clock of waits and timeouts; a test may have moved it ahead of the store's.
    now: float = field(default_factory=time.time)

    def writes(self) -> list[Write]:
        """`task.revision` is already the new one; 1 creates the task."""
        task = self.task
        record = Record(KIND, task.id, task.revision, task.encode(), task.indexes())
        return [Write(record, task.revision - 1 or None, self.events, self.entries), *self.others]


def event_of(logged: Logged) -> Event:
    problem = Problem.from_dict(from_json(logged.data)) if logged.kind == "error" else None
    return Event(logged.kind, logged.data, problem, logged.seq)


def new_task_id(device: str | None = None) -> str:
    """Ids sort by age, and 128 random bits make them unguessable."""
    return f"{time.time_ns() // 1000:014x}{os.urandom(16).hex()}" + (f"@{device}" if device else "")


def made_at(task_id: str) -> float:
    """By the clock of the machine that made the id."""
    return int(task_id[:14], 16) / 1e6


def first_id_at(moment: float) -> str:
    """What sorts just below the ids that were made from then on."""
    return f"{max(0, min(int(moment * 1e6), 16**14 - 1)):014x}".ljust(46, "0")


@functools.lru_cache(maxsize=4096)
def owner_index(owner: str) -> str:
    return f"owner:{hashlib.sha256(owner.encode()).hexdigest()}"


def tenant_index(tenant: str) -> str:
    return f"tenant:{digest(tenant)}"


def parent_index(task_id: str) -> str:
    return f"parent:{task_id}"


def question_index(owner: str) -> str:
    return f"asks:{digest(owner)}"


def turn_index(owner: str) -> str:
    return f"awaits-turn:{digest(owner)}"


def approval_index(tenant: str, scope: str) -> str:
    return f"approves:{digest(tenant)}:{digest(scope)}"


def principal_snapshot(principal: Principal, given: Mapping[str, str]) -> dict[str, Any]:
    """An authenticator may have put the credential itself among the claims."""
    secrets = {bearer_token(given), given.get("authorization"), given.get("x-api-key")} - {principal.subject}
    claims = to_jsonable_python(dict(principal.claims), fallback=lambda _: None, bytes_mode="base64")
    return {
        "subject": principal.subject,
        "scopes": sorted(principal.scopes),
        "claims": _scrubbed(claims, secrets),
        "actors": list(principal.actors),
        "issuer": principal.issuer,
        "tenant": principal.tenant,
    }


def _scrubbed(value: Any, secrets: set[str | None]) -> Any:
    if isinstance(value, dict):
        return {name: _scrubbed(member, secrets) for name, member in value.items()}
    if isinstance(value, list):
        return [_scrubbed(item, secrets) for item in value]
    return None if isinstance(value, str) and value in secrets else value
