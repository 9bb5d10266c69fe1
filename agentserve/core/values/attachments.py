"""Files that skills take and return. On the wire, each is an object whose `data` is base64."""

from __future__ import annotations

import mimetypes
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from agentserve.core.values.schemas import ATTACHMENT, Schema, choices_of, member_schema

_UNKNOWN_TYPE = "application/octet-stream"
_MEMBERS = frozenset({"data", "media_type", "name"})


class File(BaseModel):
    """A file: its bytes, its media type, and perhaps a name."""

    model_config = ConfigDict(json_schema_extra={ATTACHMENT: "file"}, extra="forbid")

    data: bytes = Field(repr=False)
    """Its bytes, which JSON carries as base64."""
    media_type: str = Field(default=_UNKNOWN_TYPE, pattern=r"^[^/\s]+/[^\r\n]+$")
    """Such as `application/pdf`."""
    name: str | None = None
    """A caller's text: never use it as a path."""

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], media_type: str | None = None) -> Self:
        """Read a file. Its media type is guessed from its name unless given. Raises OSError."""
        found = Path(path)
        media_type = media_type or mimetypes.guess_type(found.name)[0] or _UNKNOWN_TYPE
        return cls(data=found.read_bytes(), media_type=media_type, name=found.name)

    async def read(self) -> bytes:
        """Its `data`, as a `Blob` gives it, for a message's file, which may be either."""
        return self.data


class Image(File):
    """An image: its bytes, its media type, and perhaps a name."""

    model_config = ConfigDict(json_schema_extra={ATTACHMENT: "image"})

    media_type: str = Field(pattern=r"^image/[^\r\n]+$")
    """It starts with `image/`."""


class Audio(File):
    """A sound: its bytes, its media type, and perhaps a name."""

    model_config = ConfigDict(json_schema_extra={ATTACHMENT: "audio"})

    media_type: str = Field(pattern=r"^audio/[^\r\n]+$")
    """It starts with `audio/`."""


def is_attachment(schema: Schema | bool, root: Schema) -> bool:
    """Whether a part of the `root` schema is an attachment, or a choice that includes one."""
    return any(ATTACHMENT in choice for choice in choices_of(schema, root))


def holds_attachments(root: Schema) -> bool:
    """Whether a value of this schema can have an attachment anywhere in it."""
    return ATTACHMENT in root or any(ATTACHMENT in part for part in root.get("$defs", {}).values())


def find_attachments(value: Any, schema: Schema | bool, root: Schema) -> Iterator[dict[str, Any]]:
    """The attachments in a parsed JSON value, in order. They are the value's own objects, not copies."""
    if not isinstance(value, dict | list):
        return
    choices = list(choices_of(schema, root))
    if (
        isinstance(value, dict)
        and value.keys() >= _MEMBERS
        and any(ATTACHMENT in choice for choice in choices)
    ):
        yield value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list):
            yield from find_attachments(
                item, {"anyOf": [member_schema(choice, key) for choice in choices]}, root
            )
