"""Stores an admitted call as a task."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping

from agentserve.core import meta
from agentserve.core.calls import Call, Emit, Event
from agentserve.core.principals import owner_of
from agentserve.core.problems import Problem
from agentserve.storage.contract import VALUE, Record, StoreError, Write
from agentserve.tasks import idempotency, lifecycle
from agentserve.tasks.attempt import attempt_behind
from agentserve.tasks.caps import QueueCaps
from agentserve.tasks.operations import has_news, patience
from agentserve.tasks.owners import unless_parent_erased
from agentserve.tasks.queues import memory_for, skill_key
from agentserve.tasks.record import Change, Policy, Task, event_of, new_task_id, principal_snapshot
from agentserve.tasks.repository import TaskRepository, refusing_outages

# Any other entry could be a credential.
_KEPT_META = (
    "traceparent",
    "tracestate",
    "baggage",
    "accept-language",
    "x-request-id",
    "x-session-id",
    meta.CONVERSATION,
    meta.TURNS,
    meta.TOPIC_CHAIN,
)
_LONGEST_META = 8192
_EVENTS_PER_READ = 256


class Submissions:
    def __init__(
        self,
        repository: TaskRepository,
        policy: Policy,
        caps: QueueCaps,
        build: str,
        storing: dict[str, Call],
    ) -> None:
        """`storing` has each call by its task's id, until the task has been written and offered."""
        # Each may add to a task, such as labels or a webhook, or refuse it, before it is stored.
        self.preparers: list[Callable[[Call, Task], Awaitable[None]]] = []
        # Each gives entries to store in the same write as a new task, such as the message that began it.
        self.enclosures: list[Callable[[Call], Mapping[str, bytes]]] = []
        self.stopping = False
        self._storing = storing
        self._repository = repository
        self._policy = policy
        self._caps = caps
        self._build = build

    async def submit(self, call: Call, emit: Emit) -> Event:
        key = idempotency.Key.of(call) if idempotency.HEADER in call.meta else None
        with refusing_outages():
            if key is not None and (parent := attempt_behind(call.parent)) is not None:
                call.expires = call.deadline  # a child waits out an outage, as its parent does
                stored = await parent.patiently(lambda: self._find_or_create(call, key))
            else:
                stored = await self._find_or_create(call, key)
            idempotency.note_stored(call)
            if isinstance(stored, Record):
                assert key is not None
                return await idempotency.replay(key, stored.body, call, emit)
        task, accepted = stored
        if call.target and call.target.stateful and meta.CONVERSATION in task.meta:
            call.reply_meta = {**call.reply_meta, meta.CONVERSATION: task.meta[meta.CONVERSATION]}
        with contextlib.suppress(StoreError):  # it is stored, so a 503 would be untrue
            if seconds := patience(call):
                return await self._wait(task, call, emit, seconds) or Event("accepted", accepted)
        return Event("accepted", accepted)

    async def _find_or_create(self, call: Call, key: idempotency.Key | None) -> tuple[Task, bytes] | Record:
        """The task and its view, or the record of a direct call that used the key."""
        task, store = None, self._repository.store
        while task is None:
            if key is None or (record := await store.get(VALUE, key.name)) is None:
                task = await self._create(call, key)
            elif await idempotency.may_take_over(store, facts := key.read(record.body), call):
                task = await self._create(call, key, replacing=record.revision)
            elif "task" not in facts:
                return record
            elif (task := await self._repository.load(facts["task"])) is None:
                raise Problem.of("gone", "The task that this Idempotency-Key started has been erased.")
        return task, await self._repository.view(task)

    async def _create(
        self, call: Call, key: idempotency.Key | None, replacing: int | None = None
    ) -> Task | None:
        """None if another call took the key first, or its caller has just been erased."""
        skill, now = call.target, self._repository.store.clock()
        assert skill is not None
        task = Task(
            new_task_id(self._policy.device),
            skill.agent.key,
            skill.agent.definition.version,
            skill.id,
            now,
            now,
        )
        task.owner, task.transport = owner_of(call.principal), call.transport
        task.build, task.memory = self._build, memory_for(call.payload)
        if (parent := attempt_behind(call.parent)) is not None:
            task.ancestors = sorted({*parent.task.ancestors, skill_key(parent.task.agent, parent.task.skill)})
            task.parent = parent.task.id
            task.depth, task.inherited = parent.task.depth + 1, [*parent.task.account]
        task.content_type, task.reply_type = call.content_type, call.reply_type
        task.principal = principal_snapshot(call.principal, call.meta) if call.principal else None
        task.meta = {name: call.meta[name][:_LONGEST_META] for name in _KEPT_META if name in call.meta}
        if "baggage" in task.meta and (session := meta.baggage(task.meta).get("session.id")):
            task.labels["session.id"] = session
        for prepare in self.preparers:
            await prepare(call, task)
        change = Change(task, entries={lifecycle.PARAMETERS: call.payload})
        for enclose in self.enclosures:
            change.entries |= enclose(call)
        lifecycle.enqueue(change)
        if key is not None:
            expires = now + idempotency.retention_for(call, self._policy.idempotency_retention)
            change.others.append(Write(key.stored(key.record(task=task.id), expires), replacing))
        change.others += await unless_parent_erased(self._repository.store, call, task.owner)
        if call.amend is not None:
            await call.amend(change)
        async with self._caps.admitting(task):
            self._storing[task.id], written = call, False
            try:
                if parent is not None:
                    parent.count_child(1)
                written = await self._repository.write(change)
                return task if written else None
            finally:
                del self._storing[task.id]
                if parent is not None and not written:
                    parent.count_child(-1)

    async def _wait(self, task: Task, call: Call, emit: Emit, seconds: float) -> Event | None:
        """The outcome if it comes in time, or else the task as it is then."""
        latest = await self._repository.wait_until(
            task.id, lambda now: self.stopping or has_news(now), seconds
        )
        if latest is None or not latest.finished:
            return Event("accepted", lifecycle.view(latest)) if latest else None
        chunks: list[bytes] = []
        seen = 0 if call.target and call.target.signature.streams else latest.seq - 1
        while events := await self._repository.events(task.id, seen, _EVENTS_PER_READ):
            seen = events[-1].seq
            for logged in events:
                if logged.kind == "restarted":
                    chunks.clear()
                elif logged.kind == "chunk":
                    chunks.append(logged.data)
                elif logged.kind == "truncated":  # only a watch can say that chunks are missing
                    return Event("accepted", await self._repository.view(latest))
            if seen == latest.seq:
                for data in chunks:
                    await emit(Event("chunk", data))
                outcome = event_of(events[-1])
                outcome.seq = None
                return outcome
            await asyncio.sleep(0)
        return None
