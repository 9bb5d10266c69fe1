"""Joins the parts, and is what skills and operations use."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from agentserve.core.blobs import Blob, Content
from agentserve.core.calls import Call
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.problems import Problem, SetupError
from agentserve.core.system.background import TaskSet
from agentserve.core.values import jsontext
from agentserve.core.values.blob_references import UNSIGNED, new_id
from agentserve.core.values.schemas import Schema
from agentserve.descriptors.addresses import Site
from agentserve.files.access import FileAccess, SignedUrls
from agentserve.files.admission import Admission
from agentserve.files.holds import Holds
from agentserve.files.record import StoredFile, file_not_found
from agentserve.files.repository import FileRepository
from agentserve.files.sweeper import Sweeper
from agentserve.files.upload import FileUpload, checked_labels
from agentserve.storage.contract import Record, StoreError
from agentserve.tasks.owners import SkillName, using_store
from agentserve.tasks.record import Task


class StoredContent(NamedTuple):
    """Fills `Content`."""

    size: int
    pieces: Callable[[int, int], AsyncGenerator[bytes, None]]


class FileService:
    """Fills `FileStore`. From its making on, each write to the store is made with its holds."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        repository: FileRepository,
        site: Site,
        holders: Mapping[str, Callable[[Record], SkillName]],
        replacing: Collection[str],
        lease: float,
    ) -> None:
        self.repository = repository
        self.access = FileAccess(repository, dispatcher.catalog)
        self.urls = SignedUrls(repository, site)
        self.admission = Admission(repository, self.access, self.begin)
        self.cleaning = TaskSet()
        holds = Holds(repository, dispatcher.catalog, holders, replacing)
        repository.store.write = holds.write  # type: ignore[method-assign]
        repository.store.append = holds.append  # type: ignore[method-assign]
        self.sweeper = Sweeper(repository, holds, lease)
        self._lease = lease
        self._resources = dispatcher.resources

    async def check_place(self) -> None:
        """Raises SetupError unless the storage works, and is the one that the store's other servers have."""
        bucket, own = self.repository.bucket, os.urandom(8).hex()
        await bucket.mark(own)
        first = (await self.repository.store.setdefault("shared:file-place", own.encode())).decode()
        if first != own:
            await bucket.unmark(own)
            if not await bucket.has_mark(first):
                raise SetupError(
                    f"{bucket.place} is not where this store's files are kept. Give every server the same "
                    "--files: an S3 bucket, or a folder that they all mount. To move the files, copy all of the "
                    f"old place; to begin anew without them, make the empty file marks/{first} in the new one."
                )

    async def begin(
        self, call: Call, name: str | None, media_type: str | None, size: int | None = None
    ) -> FileUpload:
        labels = checked_labels(name, media_type)
        owner = await using_store(call, lambda: self.access.owner_for(call))
        stored = StoredFile(new_id(), *owner, *labels, segment=0)
        upload = FileUpload(self.repository, call, stored, size, self.cleaning)
        try:
            await upload.check(self._lease)
        except BaseException:
            await upload.aclose()
            raise
        return upload

    async def get(self, call: Call, blob_id: str) -> Blob:
        return Blob(**(await self._usable(call, blob_id)).members())

    async def content(self, call: Call, blob: Blob) -> Content:
        """A Blob that another server has signed is read from there."""
        url, outbound = blob.url, self._resources.outbound
        try:
            return self.content_of(await self._usable(call, blob.id, url))
        except Problem as problem:
            if problem.status != 404 or not url or outbound is None:
                raise
            if await using_store(call, lambda: self.urls.is_ours(blob.id, url)):
                raise
        if blob.size > (limit := self.repository.limits.max_file):
            detail = f"The other server's file is larger than the limit of {limit} bytes (max_file)."
            raise Problem.of("too-large", detail)
        return outbound.content(call, blob)

    def content_of(self, stored: StoredFile) -> Content:
        read = functools.partial(self.repository.bucket.read, stored.id, stored.segment)
        return StoredContent(stored.size, read)  # type: ignore[return-value]

    async def delete(self, call: Call, blob_id: str) -> None:
        async def erase() -> None:
            stored = (await self.repository.ready([blob_id])).get(blob_id)
            if stored is not None and (
                await self.access.owns(call, stored)
                or (await self.access.owner_for(call))[::2] == _whose(stored)
            ):
                await self.repository.erase(blob_id)

        await using_store(call, erase)

    async def discard(self, ids: Sequence[str]) -> None:
        await asyncio.shield(self.cleaning.spawn(self.admission.discard([*ids]), contextvars.Context()))

    async def url(self, call: Call, blob_id: str) -> str:
        await self._usable(call, blob_id)
        if (url := await using_store(call, lambda: self.urls.make(blob_id, call.base_url))) is None:
            raise Problem.of("not-found", "A file has no URL on a server with --no-http.")
        return url

    async def admit(self, call: Call, text: bytes, schema: Schema, task: str | None = None) -> bytes:
        return await self.admission.admit(call, text, schema, task)

    async def sign(self, call: Call, text: bytes) -> bytes:
        async def gets_url(stored: StoredFile) -> bool:
            # A skill that may read it needs none, and would only record it.
            if call.parent is not None and await self.access.may_use(call.parent, stored):
                return False
            return await self.access.may_see(call, stored)

        return await self._signed(text, gets_url, call.base_url)

    async def sign_for(self, task: Task, text: bytes, base_url: str | None = None) -> bytes:
        """For what is sent of a task with no call behind it, such as a webhook."""
        return await self._signed(text, functools.partial(self.access.is_shown_in, task), base_url)

    async def url_for(self, task: Task, blob_id: str, base_url: str | None) -> str | None:
        """Likewise for one file. None if it is gone, or is not the task's to show. Raises StoreError."""
        stored = (await self.repository.ready([blob_id])).get(blob_id)
        if stored is None or not await self.access.is_shown_in(task, stored):
            return None
        return await self.urls.make(blob_id, base_url)

    async def _signed(
        self, text: bytes, gets_url: Callable[[StoredFile], Awaitable[bool]], base_url: str | None
    ) -> bytes:
        urls: dict[bytes, bytes] = {}
        with contextlib.suppress(StoreError):  # the work is done, so a 503 would be untrue
            for stored in (
                await self.repository.ready(found[0].decode() for found in UNSIGNED.findall(text))
            ).values():
                if await gets_url(stored):
                    urls[stored.id.encode()] = jsontext.dumps(await self.urls.make(stored.id, base_url))
        return UNSIGNED.sub(lambda found: found[0].removesuffix(b"null") + urls.get(found[1], b"null"), text)

    async def _usable(self, call: Call, blob_id: str, url: str | None = None) -> StoredFile:
        async def find() -> StoredFile:
            stored = (await self.repository.ready([blob_id])).get(blob_id)
            if stored is None or not (
                await self.access.may_use(call, stored) or (url and await self.urls.is_valid(blob_id, url))
            ):
                raise file_not_found()
            return stored

        return await using_store(call, find)


def _whose(stored: StoredFile) -> tuple[str, SkillName]:
    return stored.owner, stored.skill
