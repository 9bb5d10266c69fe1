"""Answer types that an MCP client supplies without its user. Elsewhere they are ordinary questions."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict

# The keyword that marks their schemas. Its value is the client capability that answers.
MARK = "x-mcp-capability"


class ModelReply(BaseModel):
    """What the caller's language model says to the question."""

    model_config = ConfigDict(json_schema_extra={MARK: "sampling"})

    text: str
    """The model's words."""
    model: str | None = None
    """The model's name, if the caller gives it."""


class Root(BaseModel):
    """One folder that the caller is working in."""

    # A stored question is known by its schema, and this one's never had a description.
    model_config = ConfigDict(json_schema_extra=lambda schema: schema.pop("description", None))

    uri: str
    """Where the folder is, on the caller's machine."""
    name: str | None = None
    """What the caller calls it."""


class Roots(BaseModel):
    """The folders that the caller is working in."""

    model_config = ConfigDict(json_schema_extra={MARK: "roots"})

    roots: list[Root]
    """One for each folder."""
