"""The HTTP routes of the operations on conversations."""

from __future__ import annotations

from agentserve.core.operations import Route

_ONE = "/-/conversations/{conversation}"

ROUTES = {
    "conversation.list": Route("GET", "/-/conversations", id="conversations:list"),
    "conversation.get": Route("GET", _ONE, id="conversations:get"),
    "conversation.delete": Route("DELETE", _ONE, 204, id="conversations:delete"),
    "conversation.messages": Route("GET", f"{_ONE}/messages", id="conversations:messages"),
}
