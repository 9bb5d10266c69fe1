"""`ctx.files`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import os
from collections.abc import AsyncIterable, Awaitable, Callable, Generator, Iterable
from typing import IO, Any, NamedTuple, TypeAlias, TypeVar

from agentserve.core.blobs import Blob
from agentserve.core.calls import Call
from agentserve.core.file_store import FileStore
from agentserve.core.ports import Activity
from agentserve.core.problems import quoted
from agentserve.core.sync_steps import SyncStep, Waiter
from agentserve.core.threads import ThreadPool, portal
from agentserve.core.values.attachments import File
from agentserve.core.workflow.steps import Step

T = TypeVar("T")

_Bytes: TypeAlias = bytes | bytearray | memoryview
Source: TypeAlias = (
    _Bytes | str | os.PathLike[str] | File | IO[Any] | Iterable[_Bytes | str] | AsyncIterable[_Bytes | str]
)

# A thread hands over this much at a time, since each handover costs a turn of the loop.
_BATCH = 512 * 1024


class Files:
    """Stores files for this call's caller. In a task `put`, `get` and `delete` are recorded like steps."""

    def __init__(
        self, store: Callable[[], FileStore], call: Call, pool: ThreadPool, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._store = store
        self._call = call
        self._pool = pool
        self._loop = loop

    async def put(
        self, source: Source, *, name: str | None = None, media_type: str | None = None, key: Any = None
    ) -> Blob:
        """Store bytes, the file at a path, an open file, or what an iterator yields. Text is written as UTF-8.

        A `str` alone is a path. The media type is guessed from the name unless given. A rerun of a task finds
        the file by `key`, or else by its name and its place in the skill.
        Raises `too-large` at a limit, and whatever the source raises; nothing is then stored.
        """
        put = _Put.of(source, name, media_type)

        def run(_: object) -> Awaitable[Blob]:
            if isinstance(put.source, AsyncIterable | _Bytes):
                return self._put_async(put)
            return self._pool.run(lambda: self._put_blocking(put, portal(self._loop)))

        blob: Blob = await self._perform(put.activity(key, run))
        return blob

    async def get(self, file: Blob | str) -> Blob:
        """The caller's stored file, given as a Blob or its id. Raises `not-found`."""
        return await self._use("get", file, self._store().get)

    async def delete(self, file: Blob | str) -> None:
        """Remove the caller's file now, whatever holds it. Does nothing if there is none."""
        await self._use("delete", file, self._store().delete)

    async def url(self, file: Blob | str) -> str:
        """A new signed URL, to hand to someone other than the caller. Raises `not-found`."""
        blob_id, url = (file, None) if isinstance(file, str) else (file.id, file.url)
        return url or await self._store().url(self._call, blob_id)

    async def _use(self, verb: str, file: Blob | str, use: Callable[[Call, str], Awaitable[T]]) -> T:
        blob_id = file if isinstance(file, str) else file.id
        activity = Activity("file", Step(f"files.{verb}"), [blob_id], lambda _: use(self._call, blob_id))
        outcome: T = await self._perform(activity)
        return outcome

    async def _perform(self, activity: Activity) -> Any:
        journal = self._call.journal
        return await (activity.run(None) if journal is None else journal.run(activity))

    async def _put_async(self, put: _Put) -> Blob:
        async with contextlib.aclosing(
            await self._store().begin(self._call, put.name, put.media_type)
        ) as upload:
            if isinstance(put.source, AsyncIterable):
                async with contextlib.AsyncExitStack() as stack:
                    if hasattr(pieces := aiter(put.source), "aclose"):
                        stack.push_async_callback(pieces.aclose)
                    async for piece in pieces:
                        await upload.write(as_bytes(piece))
            else:
                await upload.write(as_bytes(put.source))
            return await upload.finish()

    def _put_blocking(self, put: _Put, wait: Callable[..., Any]) -> Blob:
        """The source stays on this thread from start to end, as a database's cursor needs."""
        upload = wait(lambda: self._store().begin(self._call, put.name, put.media_type))
        try:
            with contextlib.closing(batches(put.source)) as read:
                for batch in read:
                    wait(functools.partial(upload.write, batch))
            blob: Blob = wait(upload.finish)
            return blob
        finally:
            wait(upload.aclose, True)


class SyncFiles:
    """`Files` for code that is not async. Its methods block."""

    def __init__(self, files: Files, waiter: Waiter) -> None:
        self._files = files
        self._waiter = waiter

    def put(
        self, source: Source, *, name: str | None = None, media_type: str | None = None, key: Any = None
    ) -> Blob:
        """As `Files.put`. The source is read on this thread, unless it is async."""
        files, put = self._files, _Put.of(source, name, media_type)
        wait = functools.partial(self._waiter.wait, cleaning_up=self._waiter.cleaning_up)
        on_loop = isinstance(put.source, AsyncIterable | _Bytes)
        step = SyncStep(lambda: files._put_blocking(put, self._waiter.wait))
        activity = put.activity(key, lambda _: files._put_async(put) if on_loop else step.run())
        if files._call.journal is not None:
            files._call.journal.place(activity)
        blob: Blob = step.serve(lambda: files._perform(activity), wait)
        return blob

    def get(self, file: Blob | str) -> Blob:
        """As `Files.get`."""
        return self._waiter.wait(lambda: self._files.get(file))

    def delete(self, file: Blob | str) -> None:
        """As `Files.delete`."""
        self._waiter.wait(lambda: self._files.delete(file))

    def url(self, file: Blob | str) -> str:
        """As `Files.url`."""
        return self._waiter.wait(lambda: self._files.url(file))


class _Put(NamedTuple):
    source: Any
    name: str | None
    media_type: str | None
    hint: str  # tells it from others of that name that run beside it

    @classmethod
    def of(cls, source: Any, name: str | None, media_type: str | None) -> _Put:
        mark = b""
        if isinstance(source, File | Blob):
            name, media_type = name or source.name, media_type or (None if name else source.media_type)
            source, mark = (source.data, b"") if isinstance(source, File) else (source, source.id.encode())
        if isinstance(source, str | os.PathLike):
            source = os.fspath(source)
            return cls(source, name or os.path.basename(source), media_type, _digest(os.fsencode(source)))
        if isinstance(source, _Bytes):
            source = as_bytes(source)
            mark = b"%d %b" % (len(source), source[:_BATCH])
        elif not isinstance(source, Iterable | AsyncIterable) and not hasattr(source, "read"):
            raise TypeError(f"A file is put as bytes, a path or an iterator, not {type(source).__name__}.")
        return cls(source, name, media_type, _digest(mark))

    def activity(self, key: Any, run: Callable[[Any], Awaitable[Blob]]) -> Activity:
        """Neither the bytes nor a temporary file's name need be the same in a rerun."""
        named = None if isinstance(self.source, str) and self.source.endswith(self.name or "") else self.name
        return Activity(
            "file", Step("files.put", key=key), [named], run, hint=self.hint if key is None else None
        )


def batches(source: Any) -> Generator[bytes, None, None]:
    with contextlib.ExitStack() as stack:
        if isinstance(source, str):
            source = stack.enter_context(_opened(source))
        elif isinstance(source, Generator):
            stack.callback(source.close)
        if hasattr(source, "read"):
            while piece := source.read(_BATCH):
                yield as_bytes(piece)
            return
        batch: list[bytes] = []
        size = 0
        for piece in source:
            batch.append(data := as_bytes(piece))
            if (size := size + len(data)) >= _BATCH:
                yield b"".join(batch)
                batch, size = [], 0
        yield b"".join(batch)


def _opened(path: str) -> IO[bytes]:
    try:
        return open(path, "rb")
    except (OSError, ValueError) as error:
        error.add_note(f"ctx.files.put took {quoted(path)} for a path. To store text, give text.encode().")
        raise


def as_bytes(piece: object) -> bytes:
    if isinstance(piece, str):
        return piece.encode()
    if not isinstance(piece, _Bytes):
        raise TypeError(f"The pieces of a file are bytes or text, not {type(piece).__name__}.")
    return bytes(piece)


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
