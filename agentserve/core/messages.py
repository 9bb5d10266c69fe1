"""The messages of a conversation, and their parts. Steps' records name these classes by this path."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from contextvars import ContextVar
from operator import attrgetter
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from agentserve.core.blobs import Blob
from agentserve.core.values.attachments import File

# A turn sets it, so that a task's rerun gets the same ids.
ID_SOURCE: ContextVar[Callable[[], str]] = ContextVar("gives new ids", default=lambda: secrets.token_hex(12))

_Id: TypeAlias = Annotated[str, Field(max_length=256)]
_id_of = attrgetter("id")


def _new_id() -> str:
    return ID_SOURCE.get()()


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid")

    metadata: dict[str, Any] = Field(
        default_factory=dict,
        exclude_if=lambda value: not value,
        repr=False,
        description="A provider's own data, such as a reasoning signature. It is kept as it is.",
    )
    """A provider's opaque data, such as a reasoning signature, kept as it is."""


class Text(_Model):
    """Words for the reader. Without an `id`, it is given one by its message."""

    type: Literal["text"] = "text"
    """Tells the parts apart in JSON."""
    id: _Id = ""
    """Without one, it is given one by its message."""
    text: str
    """The words, or a piece of them."""


class Reasoning(_Model):
    """A model's thinking. In a stream, pieces that follow each other or share an `id` make one part."""

    type: Literal["reasoning"] = "reasoning"
    """Tells the parts apart in JSON."""
    id: _Id = ""
    """Without one, it is given one by its message."""
    text: str
    """The thinking, or a piece of it."""


class ToolCall(_Model):
    """A tool that the agent has decided to run."""

    type: Literal["tool-call"] = "tool-call"
    """Tells the parts apart in JSON."""
    id: _Id = Field(default_factory=_new_id)
    """What its `ToolResult` and its approval name it by."""
    name: str
    """The tool's name."""
    arguments: Any = Field(default_factory=dict)
    """What the tool is given, as JSON data."""


class ToolResult(_Model):
    """How the tool call whose id is `call` ended."""

    type: Literal["tool-result"] = "tool-result"
    """Tells the parts apart in JSON."""
    id: _Id = ""
    """Without one, it is given one by its message."""
    call: _Id
    """The id of its `ToolCall`."""
    status: Literal["succeeded", "failed", "denied"] = "succeeded"
    """`denied` if its approval was refused."""
    value: Any = None
    """The tool's result, or why there is none."""


class FilePart(_Model):
    """An image, a sound or any other file: a small one inline, or a stored one by reference."""

    type: Literal["file"] = "file"
    """Tells the parts apart in JSON."""
    id: _Id = ""
    """Without one, it is given one by its message."""
    file: File | Blob
    """Either kind has `name`, `media_type` and `read()`."""


Part: TypeAlias = Annotated[Text | Reasoning | ToolCall | ToolResult | FilePart, Field(discriminator="type")]
"""Any part of a message. In JSON its `type` says which."""


class Message(_Model):
    """One message of a conversation. A bare string is read as a user's message, or as a part that is text."""

    # What a chat skill's parameter accepts.
    _incoming: ClassVar[Any]

    id: _Id = Field(default_factory=_new_id, min_length=1)
    """Unique in its conversation. One is made unless it is given."""
    role: Literal["user", "assistant", "system"] = "user"
    """Who speaks. An incoming message is the user's."""
    parts: list[Part]
    """What it holds, in order."""

    @classmethod
    def of(cls, *parts: str | Part, role: Literal["user", "assistant", "system"] = "user") -> Self:
        """A message with a new id."""
        return cls.model_validate({"role": role, "parts": [*parts]})

    @property
    def text(self) -> str:
        """That of its `text` parts, with a blank line between two."""
        return "\n\n".join(part.text for part in self.parts if isinstance(part, Text))

    @model_validator(mode="before")
    @classmethod
    def _read_strings(cls, given: Any) -> Any:
        if isinstance(given, str):
            return {"parts": [Text(text=given)]}
        if isinstance(given, dict) and isinstance(parts := given.get("parts"), list):
            for part in parts:
                if isinstance(part, str):
                    return given | {
                        "parts": [Text(text=one) if isinstance(one, str) else one for one in parts]
                    }
        return given

    @model_validator(mode="after")
    def _name_parts(self) -> Self:
        if not all(map(_id_of, self.parts)):
            self.parts = [
                part if part.id else part.model_copy(update={"id": f"{self.id[:240]}-{number}"})
                for number, part in enumerate(self.parts, 1)
            ]
        return self


class UserMessage(_Model):
    """A user's message. Sent again with the same id and other content, it replaces that one and all after it."""

    id: _Id | None = Field(None, min_length=1)
    role: Literal["user"] = "user"
    parts: list[Annotated[Text | FilePart, Field(discriminator="type")]] = Field(min_length=1)


def _as_message(given: str | UserMessage) -> Message:
    if isinstance(given, str):
        return Message.of(given)
    return Message(id=given.id or _new_id(), parts=[*given.parts], metadata=given.metadata)


Message._incoming = Annotated[str | UserMessage, AfterValidator(_as_message)]
