"""A stored file. Steps' records name `Blob` by this path."""

from __future__ import annotations

import asyncio
import contextlib
import io
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, BinaryIO, Protocol, cast

from pydantic import BaseModel, ConfigDict, Field, GetJsonSchemaHandler

from agentserve.core.current import running_context
from agentserve.core.threads import portal
from agentserve.core.values.schemas import ATTACHMENT, Schema

# In base64 and in its frame, this fits a Matrix event and the packets of any usual MQTT broker.
BROKERED_PIECE = 36 * 1024
_READ_AHEAD = 1024 * 1024
_ACCEPTED: Schema = {
    "description": "A stored file. Give the `id` of an upload, or else a small file's `data`.",
    "properties": {
        "id": {"type": "string"},
        "data": {"type": "string", "contentEncoding": "base64"},
        "name": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "media_type": {"type": "string"},
        "size": {"type": "integer", "description": "Ignored."},
        "sha256": {"type": "string", "description": "Ignored."},
        "url": {
            "anyOf": [{"type": "string"}, {"type": "null"}],
            "description": "Ignored, and never fetched.",
        },
    },
    "minProperties": 1,
}


class Blob(BaseModel):
    """A stored file of any size, which travels by reference."""

    model_config = ConfigDict(frozen=True, extra="forbid", json_schema_serialization_defaults_required=True)

    # In this order, which `blob_references.UNSIGNED` relies on.
    id: str
    """Names it at the server that stores it."""
    name: str | None = None
    """A caller's text: never use it as a path."""
    media_type: str
    """Such as `application/pdf`."""
    size: int
    """In bytes."""
    sha256: str
    """The digest of its bytes, in hex."""
    url: str | None = Field(None, repr=False, description="Signed, and good for a while with no credentials.")
    """Signed, and good for a while with no credentials. It is None inside a skill: see `Files.url`."""

    def __aiter__(self) -> AsyncGenerator[bytes, None]:
        """Its bytes in pieces, inside a skill. Raises `not-found` unless the skill's caller has this file."""
        return _pieces(_opener(self)[0])

    async def read(self) -> bytes:
        """All its bytes, in memory."""
        return await _joined(aiter(self))

    def open(self) -> BinaryIO:
        """A file to read and seek in, for blocking code. Once it is open, any thread may use it."""
        return cast(BinaryIO, io.BufferedReader(_Reader(self, *_opener(self)), _READ_AHEAD))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blob) and vars(self) | {"url": None} == vars(other) | {"url": None}

    def __hash__(self) -> int:
        return hash(self.id)

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> Schema:
        published = handler.resolve_ref_schema(schema := handler(core_schema))
        published[ATTACHMENT] = "blob"
        if handler.mode == "validation":  # the server fills in the rest before it validates
            del published["required"]
            published |= _ACCEPTED
        return schema


class Content(Protocol):
    """The bytes of one file."""

    size: int

    def pieces(self, start: int, end: int) -> AsyncGenerator[bytes, None]: ...


_Open = Callable[[], Awaitable[Content]]


def _opener(blob: Blob) -> tuple[_Open, asyncio.AbstractEventLoop]:
    try:
        context = running_context()
    except RuntimeError as error:
        raise RuntimeError(
            "A Blob reads itself only inside a skill. A caller uses client.download_file(uri, blob, path) "
            f"or client.stream_file(uri, blob). {error}"
        ) from None
    call, resources = context._call, context._resources
    return lambda: resources.file_store().content(call, blob), resources.loop


async def _pieces(opening: _Open) -> AsyncGenerator[bytes, None]:
    content = await opening()
    async with contextlib.aclosing(content.pieces(0, content.size)) as pieces:
        async for piece in pieces:
            yield piece


async def _joined(pieces: AsyncGenerator[bytes, None]) -> bytes:
    with io.BytesIO() as whole:  # unlike a join, it ends without a second copy
        async with contextlib.aclosing(pieces):
            async for piece in pieces:
                whole.write(piece)
        return whole.getvalue()


class _Reader(io.RawIOBase):
    def __init__(self, blob: Blob, opening: _Open, loop: asyncio.AbstractEventLoop) -> None:
        self._size = blob.size
        self._opening = opening
        self._loop = loop
        self._content: Content | None = None
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(22, "That position is before the start of the file.")
        self._position = position
        return position

    def readinto(self, buffer: Any, /) -> int:
        view = memoryview(buffer).cast("B")
        data = self._take(len(view))
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, most: int) -> bytes:
        async def read() -> bytes:
            content = self._content = self._content or await self._opening()
            return await _joined(content.pieces(self._position, min(self._position + most, content.size)))

        if asyncio._get_running_loop() is self._loop:
            raise RuntimeError(
                "Reading blob.open() blocks, so do it on a thread. Here, use `async for` or `await blob.read()`."
            )
        data = portal(self._loop)(read)
        self._position += len(data)
        return data
