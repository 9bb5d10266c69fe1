"""What `useChat` posts. There are no official Python types."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, StrictBool
from pydantic.alias_generators import to_camel

from agentserve.bridges.chat.endpoint import message_of
from agentserve.bridges.chat.files import file_from_url
from agentserve.core.messages import Message, Part, Text

QUESTION = "data-question"


class _Model(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class Approval(_Model):
    id: str
    approved: StrictBool | None = None
    reason: str | None = None

    @property
    def decision(self) -> dict[str, Any]:
        return {"approved": self.approved, "note": self.reason}


class UiPart(_Model):
    """Of any type, with the members that are read here."""

    type: str
    id: str | None = None
    text: str = ""
    url: str = ""
    media_type: str | None = None
    filename: str | None = None
    tool_call_id: str | None = None
    state: str | None = None
    approval: Approval | None = None


class UiMessage(_Model):
    id: str
    role: Literal["user", "assistant", "system"]
    parts: list[UiPart]

    def as_message(self) -> Message:
        """Its text and files."""
        return message_of(self.id, "user" if self.role == "user" else "assistant", self._content())

    def steps(self) -> tuple[list[UiPart], list[UiPart]]:
        """The parts of its earlier steps, and those of its last."""
        starts = [index for index, part in enumerate(self.parts) if part.type == "step-start"]
        start = starts[-1] if starts else 0
        return self.parts[:start], self.parts[start:]

    def _content(self) -> Iterator[Part]:
        for part in self.parts:
            if part.type == "text":
                yield Text(text=part.text)
            elif part.type == "file":
                yield file_from_url(part.url, part.media_type, part.filename)


class ChatBody(_Model):
    model_config = ConfigDict(extra="allow")

    id: str
    messages: list[UiMessage]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None

    def continued(self) -> UiMessage | None:
        """The agent's message that the page will add the response to."""
        if self.trigger == "regenerate-message" or not self.messages:
            return None
        message = next((one for one in self.messages if one.id == self.message_id), self.messages[-1])
        return message if message.role == "assistant" else None

    @property
    def extras(self) -> dict[str, Any]:
        """What the page has added with `body`."""
        return self.model_extra or {}
