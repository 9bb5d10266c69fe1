"""The response types of the openai and anthropic SDKs, and of others from the same generator.

These SDKs build their models without validation, so that a provider may leave a field out, which then is None,
or add a value to an enum. What is sent, checked and published allows for both.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from agentserve.core.values.nodes import Node, nodes_in, rewrite

# The keyword that lists the known values of a string which may have others.
KNOWN_VALUES = "x-extensible-enum"


@lru_cache(maxsize=1024)
def is_sdk_model(kind: type) -> bool:
    """Not so for a user's own subclass, whose instances are validated."""
    kind = getattr(kind, "__pydantic_generic_metadata__", {}).get("origin") or kind
    construct = getattr(kind, "model_construct", None)
    return getattr(construct, "__module__", None) == kind.__module__.partition(".")[0] + "._models"


def as_constructed(schema: Any) -> Any:
    """The core schema, with what the SDKs' models may really hold."""
    return rewrite(schema, _loosened) if any(map(_is_sdk_node, nodes_in(schema))) else schema


def _is_sdk_node(node: Node) -> bool:
    return node["type"] == "model" and is_sdk_model(node["cls"])


def _loosened(node: Node) -> Node:
    if _is_sdk_node(node):
        for field in node["schema"].get("fields", {}).values():
            holder = field["schema"] if field["schema"]["type"] == "default" else field
            held = rewrite(holder["schema"], _open_enum)
            holder["schema"] = (
                held if held["type"] in ("nullable", "any") else {"type": "nullable", "schema": held}
            )
    return node


def _open_enum(node: Node) -> Node:
    if node["type"] != "literal" or not all(type(value) is str for value in node["expected"]):
        return node
    reference = {key: node[key] for key in ["ref"] if key in node}
    return {"type": "str", "metadata": {"pydantic_js_updates": {KNOWN_VALUES: node["expected"]}}, **reference}
