"""Checks the fields of models and dataclasses in a result, which Pydantic takes on trust.

A dataclass was never validated, and a model may have been changed since. Validating them again would
run users' validators twice, so this builds a schema of only what the published one promises.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import SchemaValidator, core_schema

from agentserve.core.wire_types import Node, nodes_in

_ANY: Node = {"type": "any"}
_BOUNDS = ("gt", "ge", "lt", "le", "multiple_of")
_LENGTHS = ("min_length", "max_length")
_CONSTRAINTS = (*_BOUNDS, *_LENGTHS, "pattern", "expected")
# For each kind of plain value, the members of its node that are published.
_LEAVES = {
    **dict.fromkeys(("none", "bool", "bytes", "date", "time", "datetime", "timedelta", "uuid"), ()),
    "int": _BOUNDS,
    "float": _BOUNDS,
    "decimal": ("allow_inf_nan",),
    "str": (*_LENGTHS, "pattern", "regex_engine"),
    "literal": ("expected",),
    "enum": ("cls", "members", "sub_type"),
    "definition-ref": ("schema_ref",),
}
_WRAPPERS = ("function-before", "function-after", "function-wrap", "custom-error", "json")


def instance_check(adapter: TypeAdapter[Any]) -> Callable[[Any, bytes], None] | None:
    """A function of a value and its JSON that raises ValidationError, or None if the type holds no instances."""
    schema: Any = adapter.core_schema
    if not any(node["type"] in ("model", "dataclass") for node in nodes_in(schema)):
        return None
    promised = _promised(schema, {})
    validate = SchemaValidator(promised).validate_python
    constrained = any(key in node for node in nodes_in(promised) for key in _CONSTRAINTS)

    def check(value: Any, text: bytes) -> None:
        # The serialiser itself refuses any wrong type but None, and checking costs more than writing.
        if constrained or text.rfind(b"null") >= 0:
            validate(value)

    return check


def _promised(node: Node, config: Node) -> Any:
    # What a user's serialiser writes need not resemble the value.
    check = _ANY if "serialization" in node else _of_kind(node, node.get("config", config))
    if "ref" not in node:
        return check
    return {"type": "chain", "steps": [check], "ref": node["ref"]}


def _of_kind(node: Node, config: Node) -> Any:
    def inner(key: str) -> Any:
        return _promised(node.get(key, _ANY), config)

    kind = node["type"]
    lengths = {key: node[key] for key in _LENGTHS if key in node}
    if kind in _LEAVES:
        engine = {key: config[key] for key in ["regex_engine"] if kind == "str" and key in config}
        return {"type": kind, **engine, **{key: node[key] for key in _LEAVES[kind] if key in node}}
    if kind == "definitions":
        definitions = [_promised(definition, config) for definition in node["definitions"]]
        return core_schema.definitions_schema(inner("schema"), definitions)
    if kind in _WRAPPERS:
        return inner("schema")
    if kind == "nullable" or (kind == "default" and node.get("default", ...) is None):
        return core_schema.nullable_schema(inner("schema"))
    if kind == "default":
        return inner("schema")
    if kind in ("list", "set", "frozenset"):
        return core_schema.list_schema(inner("items_schema"), **lengths)
    if kind == "tuple":
        items = [_promised(item, config) for item in node["items_schema"]]
        return core_schema.tuple_schema(items, variadic_item_index=node.get("variadic_item_index"), **lengths)
    if kind == "dict":
        return core_schema.dict_schema(None, inner("values_schema"), **lengths)
    if kind in ("union", "tagged-union"):
        listed = node["choices"].values() if kind == "tagged-union" else node["choices"]
        choices = [_promised(choice[0] if type(choice) is tuple else choice, config) for choice in listed]
        return core_schema.union_schema(choices, mode="left_to_right")
    if kind == "typed-dict":
        fields = {
            name: core_schema.typed_dict_field(check, required=False)
            for name, check in _fields(node["fields"], config).items()
        }
        return core_schema.typed_dict_schema(fields)
    return _instance(node, config) if kind in ("model", "dataclass") else _ANY


def _instance(node: Node, config: Node) -> Any:
    body = node["schema"]
    if node.get("root_model"):
        declared = {"root": {"schema": body}}
    else:
        while body["type"] in _WRAPPERS:
            body = body["schema"]
        if body["type"] == "dataclass-args":
            declared = {field["name"]: field for field in body["fields"] if not field.get("init_only")}
        else:
            declared = body.get("fields", {})
    if node["cls"].__module__ == "builtins":  # Pydantic reads no attributes from those
        return _ANY
    fields = {name: core_schema.model_field(check) for name, check in _fields(declared, config).items()}
    return core_schema.chain_schema(
        [
            core_schema.is_instance_schema(node.get("generic_origin") or node["cls"]),
            core_schema.model_fields_schema(fields, from_attributes=True),
        ]
    )


def _fields(declared: dict[str, Node], config: Node) -> dict[str, Any]:
    return {
        name: _promised(field["schema"], config)
        for name, field in declared.items()
        if not field.get("serialization_exclude")
        and not field.get("serialization_exclude_if")
        and not field.get("metadata", {}).get("pydantic_js_updates", {}).get("deprecated")  # reading it warns
    }
