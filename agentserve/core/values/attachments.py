"""Files that skills take and return. On the wire, each is an object whose `data` is base64."""

from __future__ import annotations

import mimetypes
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from agentserve.core.values.schemas import Schema

# The keyword that marks an attachment's schema. Its value is `file`, `image` or `audio`.
MARK = "x-agentserve-attachment"

_UNKNOWN_TYPE = "application/octet-stream"
_MEMBERS = frozenset({"data", "media_type", "name"})


class File(BaseModel):
    """A file: its bytes, its media type, and perhaps a name."""

    model_config = ConfigDict(json_schema_extra={MARK: "file"}, extra="forbid")

    data: bytes = Field(repr=False)
    media_type: str = Field(default=_UNKNOWN_TYPE, pattern=r"^[^/\s]+/[^\r\n]+$")
    name: str | None = None  # a caller's text: never use it as a path

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], media_type: str | None = None) -> Self:
        """Read a file. Its media type is guessed from its name unless given. Raises OSError."""
        found = Path(path)
        media_type = media_type or mimetypes.guess_type(found.name)[0] or _UNKNOWN_TYPE
        return cls(data=found.read_bytes(), media_type=media_type, name=found.name)


class Image(File):
    """An image: its bytes, its media type, and perhaps a name."""

    model_config = ConfigDict(json_schema_extra={MARK: "image"})

    media_type: str = Field(pattern=r"^image/[^\r\n]+$")


class Audio(File):
    """A sound: its bytes, its media type, and perhaps a name."""

    model_config = ConfigDict(json_schema_extra={MARK: "audio"})

    media_type: str = Field(pattern=r"^audio/[^\r\n]+$")


def is_attachment(schema: Schema | bool, root: Schema) -> bool:
    """Whether a part of the `root` schema is an attachment, or a choice that includes one."""
    return any(MARK in choice for choice in _choices(schema, root))


def holds_attachments(root: Schema) -> bool:
    """Whether a value of this schema can have an attachment anywhere in it."""
    return MARK in root or any(MARK in part for part in root.get("$defs", {}).values())


def find_attachments(value: Any, schema: Schema | bool, root: Schema) -> Iterator[dict[str, Any]]:
    """The attachments in a parsed JSON value, in order. They are the value's own objects, not copies."""
    if not isinstance(value, dict | list):
        return
    choices = list(_choices(schema, root))
    if isinstance(value, dict) and value.keys() >= _MEMBERS and any(MARK in choice for choice in choices):
        yield value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list):
            yield from find_attachments(item, {"anyOf": [_part(choice, key) for choice in choices]}, root)


def _choices(schema: Schema | bool, root: Schema, depth: int = 0) -> Iterator[Schema]:
    if isinstance(schema, bool) or depth > 16:
        return
    if "$ref" in schema:
        yield from _choices(root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {}), root, depth + 1)
    elif "anyOf" in schema or "oneOf" in schema:
        for choice in schema.get("anyOf") or schema.get("oneOf", ()):
            yield from _choices(choice, root, depth + 1)
    else:
        yield schema


def _part(schema: Schema, key: str | int) -> Any:
    if isinstance(key, str):
        return schema.get("properties", {}).get(key, schema.get("additionalProperties", False))
    leading = schema.get("prefixItems", ())
    return leading[key] if key < len(leading) else schema.get("items", False)
