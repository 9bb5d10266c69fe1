"""Holds any Pydantic type to the wire's rules, inside users' own models too.

A model's configuration cannot be overridden from outside, so the rules are written into a copy of
its core schema: bytes are base64, numbers are finite, and no integer is rounded.
"""

from __future__ import annotations

import base64
import binascii
import dataclasses
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set, ValuesView
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, EncodedBytes, EncodedStr, PydanticSchemaGenerationError, TypeAdapter
from pydantic_core import SchemaSerializer, SchemaValidator, core_schema

from agentserve.core.values.nodes import OPAQUE, Node, runs_users_code

# Labels of the two branches that a number is tried on. They appear in error locations.
EXACT, COERCED = "\x00exact", "\x00coerced"

_LARGEST_EXACT_FLOAT = 2**53
_URL_SAFE = str.maketrans("-_", "+/", "\r\n")
_PLAIN = frozenset({str, int, bool, float, type(None)})


def input_schema(adapter: TypeAdapter[Any]) -> Any:
    return rewrite(adapter.core_schema, _for_input)


def output_validator(adapter: TypeAdapter[Any]) -> SchemaValidator:
    """Types such as Base64Bytes decode as they validate, but what a skill returns is decoded already."""
    return SchemaValidator(rewrite(adapter.core_schema, _already_decoded))


def output_serializer(schema: Any) -> SchemaSerializer:
    schema = rewrite(schema, _for_output)
    # Written as constants, NaN and infinity can be found afterwards; the default hides them as null.
    return SchemaSerializer(schema, {"ser_json_inf_nan": "constants"}, _use_prebuilt=False)


def rewrite(node: Any, change: Callable[[Node], Node]) -> Any:
    """A copy of a core schema, with `change` applied to each node from the inside out."""
    if type(node) in (list, tuple):
        return type(node)(rewrite(item, change) for item in node)
    if not isinstance(node, dict):
        return node
    if not isinstance(node.get("type"), str):  # a mapping of field names or union tags
        return {key: rewrite(value, change) for key, value in node.items()}
    if _has_own_encoding(node):
        return change(node) if change is _already_decoded else node
    copy = {
        key: value if key in OPAQUE or key == "serialization" else rewrite(value, change)
        for key, value in node.items()
    }
    if (serialization := node.get("serialization")) and change is _for_output:
        copy["serialization"] = _rewrite_serialization(serialization)
    return change(copy)


def _rewrite_serialization(serialization: Node) -> Node:
    if serialization["type"] == "any":
        return _serialized_by(_plain)
    if not serialization["type"].startswith("function-"):
        return rewrite(serialization, _for_output)  # type: ignore[no-any-return]
    if "schema" in serialization and not runs_users_code(serialization):
        # PlainValidator declares the value's type for what has been written already, which fails as a mismatch.
        serialization = {key: value for key, value in serialization.items() if key != "return_schema"}
    inner = {key: serialization[key] for key in ("schema", "return_schema") if key in serialization}
    return serialization | {key: rewrite(value, _for_output) for key, value in inner.items()}


def _has_own_encoding(node: Node) -> bool:
    function = node["function"].get("function") if isinstance(node.get("function"), dict) else None
    return isinstance(getattr(function, "__self__", None), EncodedBytes | EncodedStr)


def _already_decoded(node: Node) -> Node:
    if not _has_own_encoding(node):
        return node
    return node["schema"] | {key: node[key] for key in ["ref"] if key in node}  # type: ignore[no-any-return]


def _for_input(node: Node) -> Node:
    kind = node["type"]
    if kind == "generator":  # or its items would be checked only as the skill reads them
        return node | {"type": "list"}
    _declare_extras(node, _for_input)
    if kind not in ("int", "float", "bytes", "any"):
        return node
    ref = node.pop("ref", None)
    checked: Any
    if kind == "bytes":
        checked = core_schema.no_info_before_validator_function(from_base64, node)
    elif kind == "any":
        checked = core_schema.no_info_after_validator_function(_all_finite, node)
    else:
        checked = _number(node)
    return {**checked, "ref": ref} if ref else dict(checked)


def _declare_extras(node: Node, change: Callable[[Node], Node]) -> None:
    """Members that a model allows without naming them follow the rules too."""
    behaviour = node.get("extra_behavior") or node.get("config", {}).get("extra_fields_behavior")
    if behaviour == "allow" and node["type"] in ("model", "typed-dict"):
        while node["type"] not in ("model-fields", "typed-dict") and "schema" in node:
            node = node["schema"]  # past the model's own validators
        if node["type"] in ("model-fields", "typed-dict"):
            node.setdefault("extras_schema", change({"type": "any"}))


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


def _for_output(node: Node) -> Node:
    kind = node["type"]
    if "config" in node:
        node["config"] = node["config"] | {"ser_json_inf_nan": "constants"}
    _declare_extras(node, _for_output)
    if kind in ("bytes", "any") and "serialization" not in node:
        node["serialization"] = _serialized_by(_to_base64 if kind == "bytes" else _plain)
    return node


def _serialized_by(function: Callable[[Any], Any]) -> Node:
    return dict(core_schema.plain_serializer_function_ser_schema(function))


def _to_base64(value: bytes) -> str:
    return base64.b64encode(value).decode()


def _plain(value: Any) -> Any:
    """An undeclared value, with the same rules applied to whatever it turns out to hold."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Mapping):
        return {_plain_key(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Set | deque | range | ValuesView | Iterator):
        return [_plain(item) for item in value]
    if isinstance(value, bytes | bytearray):
        return _to_base64(bytes(value))
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        kind: type = type(value)
        if serializer := _serializer_of(kind):
            return serializer.to_python(value, mode="json", by_alias=True, warnings="error")
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value


def _plain_key(key: Any) -> Any:
    return _to_base64(key) if isinstance(key, bytes) else key


@lru_cache(maxsize=1024)
def _serializer_of(kind: type) -> SchemaSerializer | None:
    try:
        adapter = TypeAdapter[Any](kind)
    except PydanticSchemaGenerationError:
        return None
    return output_serializer(adapter.core_schema) if adapter.pydantic_complete else None
