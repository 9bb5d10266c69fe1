"""The operands and replies of the `conversation.*` operations."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BaseModel, Field
from pydantic_core import from_json

from agentserve.conversations.record import StoredConversation
from agentserve.core.messages import Message
from agentserve.tasks.lifecycle import timestamp

_Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
_Agent = Annotated[str | None, Field(description="Default: the server's default agent.")]
_Next = Annotated[str | None, Field(description="The cursor of the next page.")]


class ConversationFilter(BaseModel):
    agent: _Agent = None
    owner: str | None = Field(None, description="A subject, or * for everyone. For operators.")
    limit: int = Field(50, ge=1, le=500)
    cursor: str | None = Field(None, pattern=r"^[0-9]{1,15}(\.[0-9]{1,20})?_[0-9a-f]{16}$")


class NamedConversation(BaseModel):
    conversation: str
    agent: _Agent = None
    owner: str | None = Field(None, description="The subject whose it is. For operators.")
    issuer: str | None = Field(None, description="The owner's, where two callers have that subject.")
    tenant: str | None = Field(None, description="The owner's, where two callers have that subject.")


class MessageFilter(NamedConversation):
    limit: int = Field(200, ge=1, le=10_000)
    cursor: str | None = Field(None, pattern="^[0-9]{1,9}$")
    latest: bool = Field(False, description="The latest first, with `tasks` and `turn`.")


class ConversationView(BaseModel):
    id: str
    agent: str
    turns: int = Field(description="How many have been saved.")
    created: _Time
    updated: _Time
    task: str | None = Field(description="The task of the turn under way, if it has one.")
    owner: str | None = Field(None, description="For operators: its owner's subject, unless anonymous.")
    issuer: str | None = Field(None, description="For operators: its owner's.")
    tenant: str | None = Field(None, description="For operators: its owner's.")
    state: dict[str, Any] | None = Field(None, description="For operators, and not in a list.")


class ConversationPage(BaseModel):
    conversations: list[ConversationView]
    next: _Next


class TurnUnderWay(BaseModel):
    task: str
    message: Message


class MessagePage(BaseModel):
    messages: list[Message]
    next: _Next
    tasks: dict[str, str] | None = Field(
        None, description="With `latest`: by a message's id, the task of the turn that it began."
    )
    turn: TurnUnderWay | None = Field(
        None,
        description="On the first page with `latest`, for the owner alone: the turn that is not saved yet.",
    )


def view(stored: StoredConversation, operator: bool) -> dict[str, Any]:
    """A `ConversationView`, but for its state."""
    shown = {
        "id": stored.id,
        "agent": stored.agent,
        "turns": stored.turns,
        "created": timestamp(stored.created),
        "updated": timestamp(stored.updated),
        # A turn with a `base` is saved, and only cleans up.
        "task": next((ticket.task for ticket in stored.queue if ticket.base is None), None),
    }
    if operator:
        tenant, issuer, subject = from_json(stored.owner) if stored.owner else (None, None, None)
        shown |= {"owner": subject, "issuer": issuer, "tenant": tenant}
    return shown
