"""Validates a result against its declared type, taking other libraries' values for what they are.

Left to itself, Pydantic reads any number through a float and any iterable as a list. So a large numpy.int64
would lose digits, and a DataFrame would become its column names.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic_core import SchemaValidator, core_schema

from agentserve.core.values.jsontext import well_formed
from agentserve.core.values.nodes import Node, in_place_of, nodes_in, rewrite, runs_users_code
from agentserve.core.values.writing import foreign, rows
from agentserve.core.values.writing.refusals import Unsendable
from agentserve.core.values.writing.undeclared import SCALARS, drain, is_read_once, with_keys

_LISTS = ("list", "tuple", "named-tuple", "set", "frozenset", "deque", "generator")
_MAPPINGS = ("dict", "typed-dict", "ordered-dict", "counter")
_TIMES = ("date", "datetime", "timedelta")
_SCALARS = ("none", "bool", "int", "float", "complex", "decimal", "bytes", "literal", "enum", *_TIMES)
# Nothing converts these, so they are passed without a call to Python.
_BUILT_IN = core_schema.is_instance_schema((*SCALARS, dict, list, tuple, set, frozenset, deque))
_WELL_FORMED = core_schema.str_schema(strict=True, min_length=0)  # a bound makes it read the text


def exact_validator(schema: Any) -> SchemaValidator | None:
    """In strict mode it passes a value that needs no conversion. None if trying it could have an effect."""
    exact = rewrite(schema, _exact, _already_decoded)
    return None if any(map(_has_effects, nodes_in(exact))) else SchemaValidator(exact)


def coercing_validator(schema: Any) -> SchemaValidator:
    """Converts what it must, and runs users' validators once."""
    return SchemaValidator(rewrite(schema, _coercing, _already_decoded), _use_prebuilt=False)


def converter_for(node: Node) -> Callable[[Any], Any] | None:
    """What makes a value fit for this kind of node, if it can be. The function raises Unsendable."""
    kind = node["type"]
    if kind in _SCALARS:
        return foreign.native
    if kind in _LISTS or _is_sequence(node):
        return _as_list
    if kind in _MAPPINGS:
        return _as_mapping
    # What a nullable holds may be declared as an array, or have a validator that expects one.
    return {"str": _as_text, "nullable": _or_none}.get(kind)


def _already_decoded(node: Node) -> Node:
    """Types such as Base64Bytes decode as they validate, but what a skill returns is decoded already."""
    return node["schema"] | {key: node[key] for key in ["ref"] if key in node}  # type: ignore[no-any-return]


def _exact(node: Node) -> Node:
    if node["type"] in ("model", "dataclass") and not _revalidates(node):
        return in_place_of(node, lambda _: core_schema.is_instance_schema(node["cls"]))
    if node["type"] == "float":  # even when strict, it takes whatever has `__float__`
        is_float = core_schema.is_instance_schema(float)
        if node.keys() <= {"type", "metadata"}:
            return dict(is_float)
        return in_place_of(node, lambda inner: core_schema.chain_schema([is_float, inner]))
    return node


def _revalidates(node: Node) -> bool:
    return bool(
        node.get("revalidate_instances", node.get("config", {}).get("revalidate_instances", "never"))
        != "never"
    )


def _has_effects(node: Node) -> bool:
    """It runs users' code or reads an iterator, or else strict mode would change what it gives."""
    lenient = node.get("mode") == "left_to_right" or "on_error" in node
    return lenient or runs_users_code(node) or node["type"] in ("generator", "model", "dataclass", "call")


def _coercing(node: Node) -> Node:
    if node["type"] == "model" and node.get("config", {}).get("from_attributes"):
        return _loading_rows(node)
    if (convert := converter_for(node)) is None:
        return node
    if node["type"] == "generator":  # read now, so that a fault has a path
        listed = node | {"type": "list"}
        return in_place_of(listed, lambda inner: core_schema.no_info_before_validator_function(_items, inner))
    fit = _WELL_FORMED if node["type"] == "str" else _BUILT_IN
    converting = core_schema.no_info_plain_validator_function(convert)
    first = core_schema.union_schema([fit, converting], mode="left_to_right")
    if node["type"] in _MAPPINGS:
        first = converting  # type: ignore[assignment]
    if node.get("keys_schema", {}).get("type", "any") != "any":
        node = in_place_of(node, lambda inner: core_schema.no_info_wrap_validator_function(_whole, inner))
    return in_place_of(node, lambda inner: core_schema.chain_schema([first, inner]))


def _loading_rows(model: Node) -> Node:
    """Pydantic would load a row's attributes too, but would flush its session first."""
    fields = model["schema"].get("fields", {})  # none if a validator sees the row before they are read
    names = [name for name, field in fields.items() if field.get("validation_alias", name) == name]

    def load(value: Any) -> Any:
        if rows.is_row(value) and not isinstance(value, model["cls"]):
            mapped = {*rows.columns(value), *rows.relationships(value)}
            for name in names:
                if name in mapped and name not in vars(value):
                    foreign.attribute(value, name)
        return value

    return in_place_of(model, lambda inner: core_schema.no_info_before_validator_function(load, inner))


def _is_sequence(node: Node) -> bool:
    writer = node.get("serialization", {}).get("function")
    return getattr(writer, "__name__", None) == "serialize_sequence_via_list"


def _whole(mapping: Any, validate: Callable[[Any], Any]) -> Any:
    """Validating keys may make two of them one."""
    validated = validate(mapping)
    if len(validated) < len(mapping):
        with_keys(mapping, lambda key: next(iter(validate({key: mapping[key]})), key))
    return validated


def _as_text(value: Any) -> Any:
    if not isinstance(value, str):
        return foreign.native(value)
    return value if (mended := well_formed(value)) == value else mended


def _or_none(value: Any) -> Any:
    return None if foreign.is_missing(value) else value


def _as_list(value: Any) -> Any:
    if foreign.is_instance(value, "pandas", "DataFrame"):
        raise Unsendable(value)
    if getattr(type(value), "__iter__", None) is BaseModel.__iter__:
        raise Unsendable(value, "A list is declared. Put the model in one, or change the declaration.")
    if is_read_once(value):  # or the first branch of a union would use it up
        return drain(value)
    return value.tolist() if foreign.is_instance(value, "pandas", "Series") else foreign.native(value)


def _items(value: Any) -> Any:
    value = _as_list(value)
    return list(value) if isinstance(value, str | bytes | bytearray | Mapping) else value


def _as_mapping(value: Any) -> Any:
    if type(value) is not dict:
        value = foreign.native(value)
        if not isinstance(value, BaseModel) and (named := foreign.members(value)) is not None:
            value = named
    if isinstance(value, Mapping) and any(isinstance(key, str) and _as_text(key) is not key for key in value):
        return with_keys(value, lambda key: _as_text(key) if isinstance(key, str) else key)
    return value
