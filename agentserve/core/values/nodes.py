"""Reading Pydantic's core schemas."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

Node = dict[str, Any]

# Members of a node that hold users' data or functions, and so no schema.
OPAQUE = frozenset({"metadata", "default", "expected", "members", "config", "custom_error_context"})
# Kinds of node that hold one other, under `schema`, and are published as it is.
WRAPPERS = ("function-before", "function-after", "function-wrap", "custom-error", "json")


def nodes_in(part: Any) -> Iterator[Node]:
    """Every node of a core schema that takes part in validation."""
    if type(part) in (list, tuple):
        for item in part:
            yield from nodes_in(item)
    elif isinstance(part, dict):
        is_node = isinstance(part.get("type"), str)
        if is_node:
            yield part
        for key, value in part.items():
            if not is_node or (key not in OPAQUE and key not in ("serialization", "function")):
                yield from nodes_in(value)


def runs_users_code(node: Node) -> bool:
    """Whether a validator's or a serialiser's node calls a function that is not Pydantic's own."""
    function = node.get("function")
    function = function["function"] if isinstance(function, dict) else function
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return function is not None and module.partition(".")[0] != "pydantic"


def has_users_serialiser(node: Node) -> bool:
    """If so, what is written need not resemble the value."""
    if runs_users_code(node.get("serialization", {})):
        return True
    return node["type"] in WRAPPERS and has_users_serialiser(node.get("schema", {"type": "any"}))
