"""Reading and rewriting Pydantic's core schemas."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from pydantic import EncodedBytes, EncodedStr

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


def rewrite(
    node: Any, change: Callable[[Node], Node], encoded: Callable[[Node], Node] = lambda node: node
) -> Any:
    """A copy of a core schema, with `change` applied to each node from the inside out.

    A model's configuration cannot be overridden from outside, so the wire's rules are written into such a copy.
    A type with an encoding of its own, such as Base64Bytes, is left whole to `encoded`.
    """
    if type(node) in (list, tuple):
        return type(node)(rewrite(item, change, encoded) for item in node)
    if not isinstance(node, dict):
        return node
    if not isinstance(node.get("type"), str):  # a mapping of field names or union tags
        return {key: rewrite(value, change, encoded) for key, value in node.items()}
    if _has_own_encoding(node):
        return encoded(node)
    return change(
        {
            key: value if key in OPAQUE or key == "serialization" else rewrite(value, change, encoded)
            for key, value in node.items()
        }
    )


def _has_own_encoding(node: Node) -> bool:
    function = node["function"].get("function") if isinstance(node.get("function"), dict) else None
    return isinstance(getattr(function, "__self__", None), EncodedBytes | EncodedStr)


def declare_extras(node: Node, change: Callable[[Node], Node]) -> None:
    """Members that a model allows without naming them follow the rules too."""
    behaviour = node.get("extra_behavior") or node.get("config", {}).get("extra_fields_behavior")
    if behaviour == "allow" and node["type"] in ("model", "typed-dict"):
        while node["type"] not in ("model-fields", "typed-dict") and "schema" in node:
            node = node["schema"]  # past the model's own validators
        if node["type"] in ("model-fields", "typed-dict"):
            node.setdefault("extras_schema", change({"type": "any"}))


def in_place_of(node: Node, wrap: Callable[[Any], Any]) -> Node:
    """What `wrap` makes of the node, under the name by which others refer to the node."""
    inner = {key: value for key, value in node.items() if key != "ref"}
    return {**wrap(inner), **{key: node[key] for key in ["ref"] if key in node}}


def fields_node(model: Node) -> Node | None:
    """The node with a model's fields, past the model's own validators. None for a root model."""
    node = body_of(model)
    return node if node["type"] == "model-fields" else None


def body_of(cls: Node) -> Node:
    """What the node of a model or a dataclass holds, past its own validators."""
    node: Node = cls["schema"]
    while node["type"] in WRAPPERS:
        node = node["schema"]
    return node
