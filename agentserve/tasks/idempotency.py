"""`Idempotency-Key`: a repeat gets the first outcome instead of a second run."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from agentserve.core import meta
from agentserve.core.calls import Call, Emit, Event, Handler
from agentserve.core.definition.catalog import CompiledSkill
from agentserve.core.dispatch.failures import error_event
from agentserve.core.principals import ANONYMOUS, owner_of
from agentserve.core.problems import Problem
from agentserve.core.system.background import Background
from agentserve.core.values import jsontext
from agentserve.core.values.blob_references import without_ids
from agentserve.core.values.parameters import as_object
from agentserve.storage.contract import VALUE, Logged, Record, Store, StoreError, Write, new_revision
from agentserve.tasks.attempt import patiently
from agentserve.tasks.command_cap import CommandCap
from agentserve.tasks.owners import SkillName, owner_behind, unless_parent_erased
from agentserve.tasks.record import Policy, event_of, owner_index
from agentserve.tasks.repository import TaskRepository, refusing_outages

HEADER = "idempotency-key"
PREFIX = "idempotency:"  # of a record's id

_KEY = re.compile(r'"((?:[ !#-\[\]-~]|\\["\\]){1,255})"|([!#-~][ -~]{0,254})')
# These invite another try, which a skill that may run again is always given.
_REFUSALS = frozenset({"malformed", "invalid-input", "rate-limited", "unavailable"})
_RECORDING_SECONDS = 2.0


def given_key(meta: Mapping[str, str]) -> str | None:
    """Without its quotes. Raises `malformed`."""
    if HEADER not in meta:
        return None
    if (match := _KEY.fullmatch(meta[HEADER].strip())) is None:
        raise Problem.of("malformed", "An Idempotency-Key is 1 to 255 printable ASCII characters.")
    return match[2] or re.sub(r"\\(.)", r"\1", match[1])


def retention_for(call: Call, usual: float) -> float:
    """How long the call's key is remembered."""
    return usual if call.delivery is None else max(usual, call.delivery.retention)


def note_stored(call: Call) -> None:
    if call.delivery is not None:
        call.delivery.stored.set()


class Key(NamedTuple):
    """A record is a line of JSON about the first call, then a line for each event that it sent."""

    name: str
    fingerprint: str
    owner: str  # with the skill, for `caller.erase`
    skill: SkillName

    @classmethod
    def of(cls, call: Call, given: str | None = None) -> Key:
        """The caller's own, unless one is `given`."""
        given = given or given_key(call.meta)
        owner, stateful = owner_behind(call), call.target is not None and call.target.stateful
        named = stateful and meta.conversation_id(call.meta)
        # A turn's outcome comes from its owner's conversation, so it is replayed to nobody else.
        name = digest([owner if stateful else owner_of(call.principal), str(call.target), given])
        if (fingerprint := call.fingerprint) is None:
            params = as_object(without_ids(call.payload))
            fingerprint = digest([params, named] if named else params)
        return cls(PREFIX + name, fingerprint, owner, SkillName.of(call))

    def record(self, lines: bytes = b"", **facts: Any) -> bytes:
        return jsontext.dumps({"fingerprint": self.fingerprint, **facts, "skill": [*self.skill]}) + lines

    def stored(self, record: bytes, expires: float) -> Record:
        indexes = {owner_index(self.owner): 0.0} if self.owner != ANONYMOUS else {}
        return Record(VALUE, self.name, new_revision(), record, indexes, expires)

    def read(self, record: bytes) -> dict[str, Any]:
        facts: dict[str, Any] = json.loads(record.partition(b"\n")[0])
        if facts["fingerprint"] != self.fingerprint:
            raise Problem.of(
                "idempotency-mismatch", "That Idempotency-Key was used with other parameters. Use a new key."
            )
        return facts


def skill_of(record: Record) -> SkillName:
    """Format 1's records do not say."""
    return SkillName(*json.loads(record.body.partition(b"\n")[0]).get("skill", ("", None, "")))


class Idempotency:
    """A stage for direct calls. A task's key is written with its record, by `Submissions`."""

    def __init__(self, repository: TaskRepository, policy: Policy, submit: Handler, max_depth: int) -> None:
        self._repository = repository
        self._policy = policy
        self._submit = submit
        self.settling = Background()  # outcomes that wait for the store
        self._cap = CommandCap(repository.store, self.settling)
        self._max_depth = max_depth

    def stage(self, skill: CompiledSkill, inner: Handler) -> Handler:
        def handle(call: Call, emit: Emit) -> Any:
            return self._once(skill, inner, call, emit) if HEADER in call.meta else inner(call, emit)

        return handle

    async def _once(self, skill: CompiledSkill, inner: Handler, call: Call, emit: Emit) -> Event:
        if skill.task or meta.asks_for_task(call.meta):
            return await inner(call, emit)
        # A key that the caller chose is kept for as long as any other.
        is_command = call.delivery is not None and call.meta[HEADER] == call.delivery.key
        if is_command:
            if skill.read_only:  # a copy does no harm, and a poll should not wear out a device's storage
                note_stored(call)
                return await inner(call, emit)
        elif skill.signature.input_name and skill.signature.input_name not in call.params:
            detail = "An input stream cannot be compared with a repeat. Drop the Idempotency-Key, or give"
            raise Problem.of("malformed", f"{detail} {skill.signature.input_name!r} as a list.")
        hold = _Hold(
            self._repository,
            self._policy,
            Key.of(call),
            _may_rerun(call),
            self._max_depth,
            self.settling,
            retention_for(call, self._policy.idempotency_retention),
        )
        if is_command:
            hold.indexes[self._cap.index_of(hold.key.owner)] = self._repository.store.clock()
        with refusing_outages():
            record = await hold.acquire(call)
        note_stored(call)
        if record is None:
            if is_command:
                self._cap.note_added(hold.key.owner)
            return await hold.run(inner, call, emit)
        if "task" in hold.key.read(record):
            return await self._submit(call, emit)
        return await replay(hold.key, record, call, emit)


async def may_take_over(store: Store, facts: dict[str, Any], call: Call) -> bool:
    """Whether the key's direct call was cut off and may run again. Raises `conflict` while it runs.

    Ask once for each record that is read, since the lease may end between two askings.
    """
    if "until" not in facts:
        return False
    if await _is_held(store, facts, call):
        note_stored(call)
        raise Problem.of(
            "conflict", "The first call with that Idempotency-Key is still running.", retry_after=1
        )
    return _may_rerun(call)


async def replay(key: Key, record: bytes, call: Call, emit: Emit) -> Event:
    """The outcome of the direct call that first used the key, and no longer runs."""
    facts = key.read(record)
    if "until" in facts or facts.get("cut_off"):
        raise Problem.of(
            "interrupted",
            "The first call with that Idempotency-Key was cut off, and may have had its effect. "
            "Only a skill with idempotent=True or resume=True is run again; otherwise use a new key.",
        )
    if facts.get("too_long"):
        raise Problem.of("gone", "The first call's stream was too long to keep for a repeat (max_task_log).")
    call.reply_meta = {**call.reply_meta, "idempotent-replayed": "true", **facts.get("meta", {})}
    *chunks, last = (line.split(b" ", 1) for line in record.split(b"\n")[1:])
    for _, data in chunks:
        await emit(Event("chunk", data))
    event = event_of(Logged(0, last[0].decode(), last[1], 0.0))
    event.seq = None
    return event


class _Hold:
    """A direct call's lease on its key."""

    def __init__(
        self,
        repository: TaskRepository,
        policy: Policy,
        key: Key,
        may_rerun: bool,
        max_depth: int,
        settling: Background,
        retention: float,
    ) -> None:
        self._retention = retention
        self.key = key
        self.indexes: dict[str, float] = {}  # that list its record, besides the owner's
        self._repository = repository
        self._policy = policy
        self._may_rerun = may_rerun
        self._max_depth = max_depth
        self._settling = settling
        self._holder = os.urandom(8).hex()
        self._lines = bytearray()

    async def acquire(self, call: Call) -> bytes | None:
        """None once the key is ours, or else the record that is in the way."""
        store = self._repository.store
        await store.presence.start(self._policy.lease)
        while True:
            found = await store.get(VALUE, self.key.name)
            if found is not None and not await may_take_over(store, self.key.read(found.body), call):
                return found.body
            guard = await unless_parent_erased(store, call, self.key.owner)
            try:
                if await self._swap(found.revision if found else None, self._lease(), *guard):
                    return None
            except asyncio.CancelledError:
                await self._settle(None, unconfirmed=True)
                raise

    async def run(self, inner: Handler, call: Call, emit: Emit) -> Event:
        async def keeping(event: Event) -> None:
            if event.kind == "chunk" and len(self._lines) <= self._policy.max_task_log:
                self._lines += b"\nchunk " + event.data
            await emit(event)

        async def recording(event: Event) -> list[Write]:
            current = await self._repository.store.get(VALUE, self.key.name)
            if current is not None and not self._is_ours(current):
                raise Problem.of("conflict", "Another call has taken over that Idempotency-Key.")
            return [self._write(current.revision, self._outcome(call, event))] if current else []

        call.recording = recording
        record = None if self._may_rerun else self.key.record(cut_off=True)
        renewing = asyncio.create_task(self._renew())
        try:
            try:
                event = await inner(call, keeping)
            except Exception as error:
                event = error_event(call, error)
            refused = event.problem is not None and not self._lines and self._frees_key(call, event.problem)
            too_long = len(self._lines) > self._policy.max_task_log
            if refused or (too_long and self._may_rerun):
                record = None
            elif too_long or call.stopped is None:
                record = self._outcome(call, event)
            return event
        finally:
            renewing.cancel()
            # A caller that leaves now must not undo the record of work that is done.
            await self._settle(record)

    def _outcome(self, call: Call, event: Event) -> bytes:
        if len(self._lines) > self._policy.max_task_log:
            return self.key.record(too_long=True)
        named = call.reply_meta.get(meta.CONVERSATION)
        facts = {"meta": {meta.CONVERSATION: named}} if named else {}
        return self.key.record(b"%b\n%b %b" % (bytes(self._lines), event.kind.encode(), event.data), **facts)

    def _is_ours(self, record: Record) -> bool:
        return bool(json.loads(record.body.partition(b"\n")[0]).get("holder") == self._holder)

    def _frees_key(self, call: Call, problem: Problem) -> bool:
        """A skill may raise any code after its work is done, so the code alone proves nothing."""
        if problem.code == "input-required":  # its remedy is the same call as a task
            return True
        if problem.code not in _REFUSALS:
            return False
        return (
            self._may_rerun
            or problem.extensions.get("started") is False
            or _has_bad_input(call, self._max_depth)
        )

    def _lease(self) -> bytes:
        store = self._repository.store
        until = store.clock() + self._policy.lease
        return self.key.record(holder=self._holder, until=until, process=store.presence.name)

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(self._policy.lease / 3)
            with contextlib.suppress(StoreError):
                await self._replace(self._lease())

    async def _settle(self, record: bytes | None, unconfirmed: bool = False) -> None:
        """It goes on after the call, since the key reads as in use for as long as this process runs."""

        async def settle() -> None:
            if unconfirmed:  # a write that changes nothing returns after the one in doubt
                await patiently(lambda: self._swap(new_revision(), None))
            await patiently(lambda: self._replace(record))

        await asyncio.wait([self._settling.start(settle())], timeout=_RECORDING_SECONDS)

    async def _replace(self, record: bytes | None) -> None:
        while (current := await self._repository.store.get(VALUE, self.key.name)) is not None:
            if not self._is_ours(current) or await self._swap(current.revision, record):
                return

    async def _swap(self, expected: int | None, record: bytes | None, *others: Write) -> bool:
        writing = self._repository.store.write(self._write(expected, record), *others)
        return bool(await self._repository.checked(writing))

    def _write(self, expected: int | None, record: bytes | None) -> Write:
        kept = self._retention + (self._policy.lease if b'"until":' in (record or b"")[:160] else 0)
        value = self.key.stored(record or b"", self._repository.store.clock() + kept)
        return Write(
            value._replace(indexes={**value.indexes, **self.indexes}), expected, delete=record is None
        )


async def _is_held(store: Store, facts: dict[str, Any], call: Call) -> bool:
    """A process that holds the GIL cannot renew its lease, and is waited for."""
    # A broker's copy comes as soon as a server is back, and nobody would send it again after the lease.
    if facts["until"] > store.clock() and call.delivery is None:
        return True
    process = facts.get("process")
    return process is not None and await store.presence.is_running(process)


def _may_rerun(call: Call) -> bool:
    assert call.target is not None
    return call.target.idempotent or call.target.resume


def _has_bad_input(call: Call, max_depth: int) -> bool:
    assert call.target is not None
    try:
        call.target.signature.parameters.read(call.payload, max_depth)
    except Problem:
        return True
    return False


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
