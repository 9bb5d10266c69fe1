"""Reads and changes the records of files, and keeps each owner's usage in step with them."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from pydantic_core import from_json, to_json

from agentserve.core.problems import Problem
from agentserve.core.values.blob_references import ID
from agentserve.files.record import HOLD, KIND, USAGE, FileLimits, Hold, StoredFile, file_index
from agentserve.storage.contract import Record, Write, new_revision
from agentserve.tasks.record import owner_index
from agentserve.tasks.repository import TaskRepository

if TYPE_CHECKING:
    from agentserve.files.bucket import Bucket

_PAGE = 256


class FileRepository:
    """Every coroutine raises StoreError when the store fails. `place` is None where replicas share none."""

    def __init__(self, tasks: TaskRepository, limits: FileLimits, place: Callable[[], str] | None) -> None:
        self.tasks = tasks
        self.store = tasks.store
        self.clock = tasks.clock
        self.limits = limits
        self.place = place
        self.uploading: set[str] = set()  # the ids that this process is writing
        self.changed = asyncio.Event()  # something may be due sooner than it was
        # One process's changes to an owner's usage go in order, or each would be tried again for every other.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @cached_property
    def bucket(self) -> Bucket:
        from agentserve.files.bucket import Bucket

        if self.place is None:
            raise Problem(501, "This server has replicas, and no place for files that they share (--files).")
        return Bucket(self.place())

    def close(self) -> None:
        if "bucket" in vars(self):
            self.bucket.close()

    async def load(self, file_id: str) -> StoredFile | None:
        """In any state."""
        record = await self.store.get(KIND, file_id)
        return record and StoredFile.decode(record)

    async def ready(self, ids: Iterable[str]) -> dict[str, StoredFile]:
        """Those of them that can be read. An id may be any text."""
        wanted, found = [each for each in dict.fromkeys(ids) if ID.fullmatch(each)], {}
        for start in range(0, len(wanted), _PAGE):
            for record in await self.store.get_many(KIND, wanted[start : start + _PAGE]):
                if (stored := StoredFile.decode(record)).state == "ready":
                    found[stored.id] = stored
            if start:
                await asyncio.sleep(0)
        return found

    async def write(self, *writes: Write) -> bool:
        written = bool(await self.tasks.checked(self.store.write(*writes)))
        self.changed.set()
        return written

    async def room_for(self, owner: str) -> int:
        """The bytes that are left of the owner's quota. Raises `too-large` if it may have no more files."""
        count, used, _ = await self._usage(owner)
        self._check(count + 1, used)
        return self.limits.file_quota - used

    async def count_as(self, stored: StoredFile, size: int, others: Sequence[Write] = ()) -> bool:
        """Write the record with that size. False if it has changed. Raises `too-large` beyond the quota."""
        more, new = size - stored.size, stored.revision is None
        async with self._turns.setdefault(stored.owner, asyncio.Lock()):
            count, used, revision = await self._usage(stored.owner)
            if more > 0 or new:
                self._check(count + new, used + more)
            sized = dataclasses.replace(stored, size=size).write()
            return await self.write(sized, _usage(stored.owner, count + new, used + more, revision), *others)

    async def erase(self, file_id: str) -> None:
        """Returns once its bytes are gone. After a failure it cannot be read, and the sweeper does the rest."""
        while (stored := await self.load(file_id)) is not None and not await self.erase_if_unchanged(stored):
            pass

    async def erase_if_unchanged(self, stored: StoredFile) -> bool:
        if stored.state != "deleted":
            # Not due at once, or a sweeper would do the same work beside this.
            stored.state, stored.due = "deleted", self.clock.now() + 1
            if not await self.write(stored.write()):
                return False
        await self.bucket.remove(stored.id)
        while holds := await self.store.find(HOLD, file_index(stored.id), None, _PAGE):
            await self.write(*(Hold.decode(record).write(delete=True) for record in holds))
        async with self._turns.setdefault(stored.owner, asyncio.Lock()):
            while (latest := await self.load(stored.id)) is not None:
                count, used, revision = await self._usage(stored.owner)
                if await self.write(
                    latest.write(delete=True), _usage(stored.owner, count - 1, used - latest.size, revision)
                ):
                    break
        return True

    async def _usage(self, owner: str) -> tuple[int, int, int | None]:
        record = await self.store.get(USAGE, owner_index(owner))
        count, used = from_json(record.body) if record else (0, 0)
        return count, used, record.revision if record else None

    def _check(self, count: int, used: int) -> None:
        if count > (most := self.limits.max_files_per_caller):
            raise Problem.of(
                "too-large", f"This caller has {most} files already (max_files_per_caller). Delete some."
            )
        if used > self.limits.file_quota:
            raise over_quota(self.limits)


def _usage(owner: str, count: int, used: int, revision: int | None) -> Write:
    record = Record(USAGE, owner_index(owner), new_revision(), to_json([count, used]))
    return Write(record, revision, delete=count <= 0)


def over_quota(limits: FileLimits) -> Problem:
    detail = (
        f"This caller's files would pass their limit of {limits.file_quota} bytes (file_quota). Delete some."
    )
    return Problem.of("too-large", detail)
