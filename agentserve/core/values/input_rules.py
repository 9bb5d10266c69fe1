"""Holds input of any type to the wire's rules: bytes are base64, numbers are finite, no integer is rounded."""

from __future__ import annotations

import base64
import binascii
import math
from decimal import Decimal
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import core_schema

from agentserve.core.values.model_init import with_validated_init
from agentserve.core.values.nodes import (
    Node,
    declare_extras,
    rewrite,
)

# Labels of the two branches that a number is tried on. They appear in error locations.
EXACT, COERCED = "\x00exact", "\x00coerced"

_LARGEST_EXACT_FLOAT = 2**53
_URL_SAFE = str.maketrans("-_", "+/", "\r\n")


def input_schema(adapter: TypeAdapter[Any]) -> Any:
    return rewrite(adapter.core_schema, _for_input)


def _for_input(node: Node) -> Node:
    kind = node["type"]
    if kind == "generator":  # or its items would be checked only as the skill reads them
        return node | {"type": "list"}
    declare_extras(node, _for_input)
    if kind == "tagged-union" and callable(node["discriminator"]):
        return _with_guarded_discriminator(node)
    if kind not in ("int", "float", "bytes", "any"):
        return with_validated_init(node)
    ref = node.pop("ref", None)
    checked: Any
    if kind == "bytes":
        checked = core_schema.no_info_before_validator_function(from_base64, node)
    elif kind == "any":
        checked = core_schema.no_info_after_validator_function(_all_finite, node)
    else:
        checked = _number(node)
    return {**checked, "ref": ref} if ref else dict(checked)


def _with_guarded_discriminator(node: Node) -> Node:
    """A function that picks a union's branch sees unchecked input, so its failure is the caller's fault."""
    pick = node["discriminator"]

    def tag_of(value: Any) -> Any:
        try:
            return pick(value)
        except (TypeError, LookupError, AttributeError, ValueError):
            return None

    tag_of.__name__ = getattr(pick, "__name__", "discriminator")
    if "custom_error_type" not in node:
        tags = ", ".join(map(repr, node["choices"]))
        message = f"Input should say which type it is, out of {tags}"
        node = node | {"custom_error_type": "unknown_tag", "custom_error_message": message}
    return node | {"discriminator": tag_of}


def _number(node: Node) -> Any:
    """Numbers that need no coercion stay in compiled code; the rest are looked at in Python."""
    exact = node | {"strict": True}
    if node["type"] == "int":
        coerced = core_schema.no_info_before_validator_function(_losslessly_int, node)
    else:
        finite = node | {"allow_inf_nan": False}
        coerced = core_schema.no_info_before_validator_function(_losslessly_float, finite)
        exact["gt"] = max(node.get("gt", -math.inf), -_LARGEST_EXACT_FLOAT)
        exact["lt"] = min(node.get("lt", math.inf), _LARGEST_EXACT_FLOAT)
    return core_schema.union_schema([(exact, EXACT), (coerced, COERCED)], mode="left_to_right")


def _losslessly_int(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be an integer, not a boolean")
    if isinstance(value, float) and _LARGEST_EXACT_FLOAT <= abs(value) < math.inf:
        raise ValueError("An integer this large must be written without a fraction or an exponent")
    return value


def _losslessly_float(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not a boolean")
    if isinstance(value, int):
        nearest = float(Decimal(value))
        if value not in (nearest, Decimal(repr(nearest))):
            raise ValueError("This integer cannot be held exactly by a floating-point number")
    return value


def from_base64(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = value.translate(_URL_SAFE)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except (binascii.Error, ValueError):
        raise ValueError("Input should be base64") from None


def _all_finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("Input should be a finite number")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _all_finite(item)
    return value
