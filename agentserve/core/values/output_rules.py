"""Holds output of any Pydantic type to the wire's rules, and writes values whose type is not declared."""

from __future__ import annotations

import base64
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set, ValuesView
from enum import Enum
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, PydanticSchemaGenerationError, TypeAdapter
from pydantic_core import SchemaSerializer, SchemaValidator, core_schema

from agentserve.core.values.nodes import (
    Node,
    declare_extras,
    rewrite,
    runs_users_code,
)

_PLAIN = frozenset({str, int, bool, float, type(None)})


def output_validator(adapter: TypeAdapter[Any]) -> SchemaValidator:
    """Types such as Base64Bytes decode as they validate, but what a skill returns is decoded already."""
    return SchemaValidator(rewrite(adapter.core_schema, lambda node: node, _already_decoded))


def output_serializer(schema: Any) -> SchemaSerializer:
    schema = rewrite(schema, _for_output)
    # Written as constants, NaN and infinity can be found afterwards; the default hides them as null.
    return SchemaSerializer(schema, {"ser_json_inf_nan": "constants"}, _use_prebuilt=False)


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


def _already_decoded(node: Node) -> Node:
    return node["schema"] | {key: node[key] for key in ["ref"] if key in node}  # type: ignore[no-any-return]


def _for_output(node: Node) -> Node:
    kind = node["type"]
    if node.get("serialization"):
        node["serialization"] = _rewrite_serialization(node["serialization"])
    if "config" in node:
        node["config"] = node["config"] | {"ser_json_inf_nan": "constants"}
    declare_extras(node, _for_output)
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
