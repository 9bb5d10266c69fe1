"""Holds output of any Pydantic type to the wire's rules.

The serialiser made here is the quick one. It fails on whatever needs more care, which is then left to `repair`.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter
from pydantic_core import SchemaSerializer, core_schema

from agentserve.core.values.nodes import (
    Node,
    body_of,
    declare_extras,
    fields_node,
    has_users_serialiser,
    in_place_of,
    rewrite,
    runs_users_code,
)
from agentserve.core.values.writing.refusals import Unsendable
from agentserve.core.values.writing.sdk_models import as_constructed
from agentserve.core.values.writing.undeclared import (
    SCALARS,
    drain,
    key_text,
    plain_with,
    reading_once,
    to_base64,
    unfold,
    with_keys,
    with_plain_keys,
)

log = logging.getLogger("agentserve")

Change = Callable[[Node], Node]

_CLASSES = ("model", "model-fields", "dataclass", "dataclass-args")


def output_serializer(schema: Any) -> SchemaSerializer:
    """The quick serialiser for a core schema."""
    return serializer_with(schema, _plain, _failing_early)


def serializer_with(schema: Any, plain: Callable[[Any], Any], finish: Change) -> SchemaSerializer:
    """`plain` converts values of undeclared type, and `finish` is the last change to each node."""

    def change(node: Node) -> Node:
        if node.get("serialization"):
            node["serialization"] = _rewrite_serialization(node["serialization"], plain, change)
        if "config" in node:
            node["config"] = node["config"] | {"ser_json_inf_nan": "constants"}
        declare_extras(node, change)
        if _hides_everything(node):
            _look_at(body_of(node), "__class__", partial(_warn_of_hiding, node["cls"]))
        if own := node.get("serialization"):
            if own["type"] == "function-wrap" and runs_users_code(own) and node["type"] not in _CLASSES:
                # What the function's handler writes by, which would be this node without the rules.
                bare = {key: value for key, value in node.items() if key not in ("serialization", "ref")}
                own.setdefault("schema", change(bare))
            return finish(node)
        if node["type"] in ("bytes", "any"):
            node["serialization"] = serialized_by(to_base64 if node["type"] == "bytes" else plain)
        if node["type"] == "generator":
            return converted_by(drain, finish(node | {"type": "list"}))
        if (
            node.get("keys_schema", {}).get("serialization", {}).get("function") is plain
            and node["type"] == "dict"
        ):
            del node["keys_schema"]  # `keys_converter` takes them all at once
        return finish(node)

    # Written as constants, NaN and infinity can be found afterwards; the default hides them as null.
    return SchemaSerializer(rewrite(schema, change), {"ser_json_inf_nan": "constants"}, _use_prebuilt=False)


def serialized_by(function: Callable[[Any], Any], then: Any = None) -> Node:
    """A node's `serialization`. What the function returns is written by the node `then`, if one is given."""
    return dict(core_schema.plain_serializer_function_ser_schema(function, return_schema=then))


def converted_by(function: Callable[[Any], Any], node: Node) -> Node:
    """A node that passes each value through the function before `node` writes it."""
    return in_place_of(node, lambda inner: {"type": "any", "serialization": serialized_by(function, inner)})


@lru_cache(maxsize=1024)
def schema_of(kind: type) -> Any:
    """The core schema of a model or a dataclass, or None if Pydantic cannot make one."""
    try:
        adapter = TypeAdapter[Any](kind)
        adapter.rebuild(raise_errors=False)  # for a model with `defer_build`
    except PydanticUserError:
        return None
    return as_constructed(adapter.core_schema) if adapter.pydantic_complete else None


def written_fields(model: Node) -> dict[str, Node]:
    """The fields that are written of a model's node."""
    fields = (fields_node(model) or {}).get("fields", {})
    return {name: field for name, field in fields.items() if not field.get("serialization_exclude")}


def admits_subclass_fields(model: Node) -> bool:
    """Whether the published schema of a model's node allows any further member."""
    if model.get("config", {}).get("extra_fields_behavior") != "allow" or has_users_serialiser(model):
        return False
    body = fields_node(model)
    return body is not None and _is_undeclared(body.get("extras_schema", {"type": "any"}))


def keys_converter(node: Node) -> Callable[[Any], Any] | None:
    """For a dict whose keys, being of several types, may be written alike. The function raises Unsendable."""
    if node["type"] != "dict" or "serialization" in node:
        return None
    if "keys_schema" not in node:
        return _undeclared_keys
    return _declared_keys if node["keys_schema"]["type"] in ("union", "nullable") else None


def _is_undeclared(node: Node) -> bool:
    return node["type"] == "any" and "return_schema" not in node.get("serialization", {})


def _rewrite_serialization(serialization: Node, plain: Callable[[Any], Any], change: Change) -> Node:
    if serialization["type"] == "any":
        return serialized_by(plain)
    if not serialization["type"].startswith("function-"):
        return rewrite(serialization, change)  # type: ignore[no-any-return]
    if "schema" in serialization and not runs_users_code(serialization):
        # PlainValidator declares the value's type for what has been written already, which fails as a mismatch.
        serialization = {key: value for key, value in serialization.items() if key != "return_schema"}
    inner = {key: serialization[key] for key in ("schema", "return_schema") if key in serialization}
    rewritten = serialization | {key: rewrite(value, change) for key, value in inner.items()}
    if runs_users_code(serialization):
        untyped = {"type": "any", "serialization": serialized_by(partial(_returned, plain))}
        rewritten.setdefault("return_schema", untyped)
        rewritten["function"] = reading_once(serialization["function"])
    return rewritten


def _returned(plain: Callable[[Any], Any], value: Any) -> Any:
    """What a serialiser with no return type gives. Its bytes are text already, as those of `b64encode` are."""
    if type(value) in SCALARS or isinstance(value, bytes | bytearray):
        return value
    if hasattr(type(value), "__pydantic_serializer__"):
        return plain(value)
    try:
        level, finished = unfold(value, lambda _: None)
    except Unsendable:
        return plain(value)  # which can say where
    if finished:
        return level
    if type(level) is dict:
        return {key: _returned(plain, item) for key, item in level.items()}
    return tuple(_returned(plain, item) for item in level)  # unlike a list, it may be a key


def _undeclared_keys(value: Any) -> Any:
    return with_plain_keys(value) if isinstance(value, dict) else value


def _declared_keys(value: Any) -> Any:
    if not isinstance(value, dict) or len(set(map(type, value))) < 2:
        return value
    with_keys(value, key_text)
    return {key: value[key] for key in {key_text(key): key for key in value}.values()}


def _failing_early(node: Node) -> Node:
    convert = keys_converter(node)
    return _failing_if_incomplete(node) if convert is None else converted_by(convert, node)


def _failing_if_incomplete(node: Node) -> Node:
    """Pydantic writes what is in a model's `__dict__` and is declared, and says nothing of the rest."""
    if node["type"] != "model" or (body := fields_node(node)) is None:
        return node
    if names := written_fields(node):
        read = itemgetter(*names)
        _look_at(body, "__dict__", lambda held: read(held) is not held)  # raises KeyError
    if node["cls"] is BaseModel:
        _look_at(body, "__class__", lambda _: False)
    elif admits_subclass_fields(node):
        _look_at(body, "__class__", frozenset([node["cls"]]).__contains__)
    return node


def _look_at(body: Node, attribute: str, passes: Callable[[Any], bool]) -> None:
    """A computed field that is left out if it passes is the cheapest way to have a look at each instance."""
    look = core_schema.computed_field(attribute, core_schema.none_schema(), serialization_exclude_if=passes)
    body["computed_fields"] = [*body.get("computed_fields", ()), look]


def _hides_everything(node: Node) -> bool:
    """Whether it is the node of a user's class with no fields, as which any subclass is written as `{}`."""
    if node["type"] not in ("model", "dataclass") or node["cls"] is BaseModel or "serialization" in node:
        return False
    body = body_of(node)
    if node.get("root_model") or node.get("config", {}).get("polymorphic_serialization"):
        return False
    if body["type"] not in _CLASSES or body["fields"] or body.get("computed_fields"):
        return False
    return not admits_subclass_fields(node)


@lru_cache(maxsize=1024)
def _warn_of_hiding(declared: type, kind: Any) -> bool:
    """Once for each pair. Sending the fields instead might give away what a program relies on hiding."""
    if dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else kind.model_fields:
        log.warning(
            "%s is sent without its fields, since it stands where %s is declared, which has none. "
            "To send them, declare a union of the subclasses, or SerializeAsAny[%s].",
            kind.__name__,
            declared.__name__,
            declared.__name__,
        )
    return True


@lru_cache(maxsize=1024)
def _writer_of(kind: type) -> Callable[[Any], Any] | None:
    if (schema := schema_of(kind)) is None:
        return None
    return partial(output_serializer(schema).to_python, mode="json", by_alias=True, warnings="error")


_plain = plain_with(_writer_of)
