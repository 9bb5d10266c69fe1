"""Makes a file live as long as what holds it.

A record holds each of its owner's files whose id is in anything written to it. So a step's result, a chunk, a message
and a retry's copy of them need no code of their own for that, and no write can be made without its holds.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence

from agentserve.core.definition.catalog import Catalog
from agentserve.core.principals import ANONYMOUS
from agentserve.core.values.blob_references import MENTION
from agentserve.files.record import HOLD, KIND, Hold, StoredFile, file_not_found, holder_index
from agentserve.files.repository import FileRepository
from agentserve.storage.contract import ANY, Append, Record, StoreError, Write
from agentserve.tasks.owners import SkillName
from agentserve.tasks.record import KIND as TASK
from agentserve.tasks.record import Task, owner_index

# A hold is dropped as its holder is deleted, or expires. This is for when a crash has come between the two.
_CHECK_SECONDS = 24 * 3600.0
_PAGE = 256


class Holds:
    """Stands in for the store's `write` and `append`.

    `holders` gives, for each kind that can hold, the skill of a record.
    A record of a `replacing` kind may never expire, so it holds a file only while an entry still names it.
    """

    def __init__(
        self,
        files: FileRepository,
        catalog: Catalog,
        holders: Mapping[str, Callable[[Record], SkillName]],
        replacing: Collection[str],
    ) -> None:
        self._files = files
        self._store = files.store
        self._catalog = catalog
        self._holders = holders
        self._replacing = replacing
        self._write: Callable[..., Awaitable[bool]] = files.store.write
        self._append = files.store.append

    async def write(self, *writes: Write) -> bool:
        """Raises `not-found`, and writes nothing, if it would grant a file that has gone."""
        holding = [write for write in writes if write.record.kind in self._holders]
        while True:
            added = {
                hold.record.id: hold
                for write in holding
                if not write.delete
                for hold in await self._new(write, holding)
            }
            for write in writes if added else ():
                added.pop(write.record.id, None)  # it is granted in this very write
            guards = await self._guards(writes, added.values())
            if await self._write(*writes, *added.values(), *guards):
                break
            if not await self._has_changed(guards):
                return False
        if added:
            self._files.changed.set()
        for write in holding:
            if write.delete:
                with contextlib.suppress(StoreError):  # the holds come due
                    await self._release(write.record)
        return True

    async def append(self, kind: str, appends: Sequence[Append]) -> list[bool]:
        """One that mentions a file is refused, and so comes again as a write."""
        plain = [one for one in appends if not any(MENTION.search(item.data) for item in one.items)]
        outcomes = await self._append(kind, plain) if plain else []
        made = {one.id for one, stored in zip(plain, outcomes, strict=True) if stored}
        return [one.id in made for one in appends]

    async def check(self, hold_id: str) -> None:
        """For one that is due."""
        if (record := await self._store.get(HOLD, hold_id)) is not None:
            hold = Hold.decode(record)
            holder = await self._store.get(hold.kind, hold.holder)
            if holder is None or (hold.kind in self._replacing and not await self._is_named(hold)):
                await self._drop([record])
            else:
                await self._files.write(hold.write(self._next_check(holder), record.revision))

    async def _is_named(self, hold: Hold) -> bool:
        entries = await self._store.entries(hold.kind, hold.holder, "")
        return any(hold.file.encode() in text for text in entries.values())

    async def _new(self, write: Write, beside: Sequence[Write]) -> list[Write]:
        holder = write.record
        texts = [holder.body, *filter(None, write.entries.values()), *(item.data for item in write.append)]
        if not (ids := {found.decode() for text in texts for found in MENTION.findall(text)}):
            return []
        mentioned = (await self._files.ready(ids)).values()
        holds = [Hold(each.id, holder.kind, holder.id) for each in mentioned if self._may_hold(holder, each)]
        # Otherwise one that is there may be about to be dropped, which writing it anew prevents.
        if not write.creates and holder.kind not in self._replacing:
            known = {record.id for record in await self._store.get_many(HOLD, [hold.id for hold in holds])}
            holds = [hold for hold in holds if hold.id not in known]
        elif retried := next((each.record for each in beside if _is_retried_as(each.record, holder)), None):
            theirs = await self._store.get_many(HOLD, [Hold(each, TASK, retried.id).id for each in ids])
            holds += [hold._replace(holder=holder.id) for hold in map(Hold.decode, theirs) if hold.granted]
        return [hold.write(self._next_check(holder)) for hold in holds]

    async def _guards(self, writes: Sequence[Write], added: Iterable[Write]) -> list[Write]:
        """With these, either the new holds fail or a sweeper that has just counted none does."""
        new = (each for each in (*writes, *added) if each.record.kind == HOLD and each.expected == ANY)
        if not (holds := [Hold.decode(each.record) for each in new if not each.delete]):
            return []
        written = {write.record.id for write in writes if write.record.kind == KIND}
        holds = [hold for hold in holds if hold.file not in written]
        found = await self._files.ready(hold.file for hold in holds)
        if any(hold.granted and hold.file not in found for hold in holds):
            raise file_not_found()
        return [*map(_held, found.values())]

    async def _has_changed(self, guards: Sequence[Write]) -> bool:
        found = await self._files.ready(guard.record.id for guard in guards)
        revisions = {stored.id: stored.revision for stored in found.values()}
        return any(revisions.get(guard.record.id) != guard.expected for guard in guards)

    def _may_hold(self, holder: Record, stored: StoredFile) -> bool:
        """Or whoever knew an id could prolong that file's life, or end it."""
        if stored.owner == ANONYMOUS:
            return True
        if owner_index(stored.owner) not in holder.indexes:
            return False
        gates = [skill.gate_in(self._catalog) for skill in (stored.skill, self._holders[holder.kind](holder))]
        return len({gate.authenticators for gate in gates if gate and gate.authenticators}) < 2

    def _next_check(self, holder: Record) -> float:
        left = _CHECK_SECONDS if holder.expires is None else holder.expires - self._store.clock()
        return self._files.clock.now() + min(left, _CHECK_SECONDS)

    async def _release(self, holder: Record) -> None:
        while page := await self._store.find(HOLD, holder_index(holder.kind, holder.id), None, _PAGE):
            if await self._store.get(holder.kind, holder.id) is not None:  # its id is in use again
                return
            await self._drop(page)

    async def _drop(self, records: Sequence[Record]) -> None:
        """One holder's holds, unless any has changed since it was read.

        Their files come due in the same write, and the sweeper then counts the holds that are left.
        """
        holds = [Hold.decode(record) for record in records]
        while True:
            files = (await self._files.ready(hold.file for hold in holds)).values()
            due = [dataclasses.replace(stored, due=0.0).write() for stored in files]
            dropped = (Write(record, record.revision, delete=True) for record in records)
            if await self._files.write(*dropped, *due) or not await self._has_changed(due):
                return


def _is_retried_as(old: Record, new: Record) -> bool:
    """A retry may read the files that were granted to the task before it, which may be erased first."""
    both_tasks = old.kind == new.kind == TASK and old.id != new.id and old.body
    return bool(both_tasks and (retried := Task.decode(old.body).retried) and retried[0] == new.id)


def _held(stored: StoredFile) -> Write:
    """One that is left to its holds already keeps its revision, so many may take it at once."""
    write = dataclasses.replace(stored, due=None).write()
    if stored.due is None and stored.revision is not None:
        return write._replace(record=write.record._replace(revision=stored.revision))
    return write


def granting(ids: Iterable[str], task_id: str, now: float) -> list[Write]:
    """The task holds these files, and may read them whoever owns them."""
    return [Hold(file_id, TASK, task_id, True).write(now + _CHECK_SECONDS) for file_id in set(ids)]
