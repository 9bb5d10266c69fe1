"""Checks the parts of a result that Pydantic takes on trust.

A dataclass was never validated, a model may have been changed since, and users' validators, serialisers
and computed fields may return anything. Validating again would run users' code twice, so this builds a
schema of only what the published one promises.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from agentserve.core.values.nodes import (
    WRAPPERS,
    Node,
    has_users_serialiser,
    nodes_in,
    rewrite,
    runs_users_code,
)

_ANY: Node = {"type": "any"}
_BOUNDS = ("gt", "ge", "lt", "le", "multiple_of")
_LENGTHS = ("min_length", "max_length")
_CONSTRAINTS = (*_BOUNDS, *_LENGTHS, "pattern", "expected", "tz_constraint", "function")
# For each kind of plain value, the members of its node that are published.
_LEAVES = {
    **dict.fromkeys(("none", "bool", "bytes", "date", "timedelta", "uuid"), ()),
    **dict.fromkeys(("time", "datetime"), ("tz_constraint",)),
    "int": _BOUNDS,
    "float": _BOUNDS,
    "decimal": ("allow_inf_nan",),
    "str": (*_LENGTHS, "pattern", "regex_engine"),
    "literal": ("expected",),
    "enum": ("cls", "members", "sub_type"),
    "definition-ref": ("schema_ref",),
}


def instance_check(schema: Any) -> Callable[[Any, bytes], None] | None:
    """A function of a value and its JSON that raises ValidationError, or None if the type needs no check."""
    if not any(map(_is_taken_on_trust, nodes_in(schema))):
        return None
    promised = promised_by(schema)
    validate = SchemaValidator(promised).validate_python
    constrained = any(key in node for node in nodes_in(promised) for key in _CONSTRAINTS)

    def check(value: Any, text: bytes) -> None:
        # The serialiser itself refuses any wrong type but None, and checking costs more than writing.
        if constrained or text.rfind(b"null") >= 0:
            validate(value)

    return check


def promised_by(schema: Any) -> Any:
    """A core schema that checks an instance against what `schema` publishes, and runs none of users' code."""
    return _promised(schema, {})


def with_checked_returns(schema: Any, checking: Callable[[Node, Node], Any] | None = None) -> Any:
    """For the serialiser, which alone sees what users' serialisers and computed fields return.

    `checking` makes the node that checks such a value and writes it, from its promise and its own node.
    """

    def checked(returned: Node) -> Any:
        if returned["type"] == "any" and "serialization" not in returned:
            return returned
        alone = {"type": "definitions", "schema": returned, "definitions": schema.get("definitions", [])}
        try:
            return (checking or _checking)(_promised(alone, {}), returned)
        except SchemaError:  # a pattern from a model that chose the other engine
            return (checking or _checking)(_promised(alone, {"regex_engine": "python-re"}), returned)

    def change(node: Node) -> Node:
        if node["type"] == "computed-field":
            node["return_schema"] = checked(node["return_schema"])
        if "serialization" in node:
            own = node["serialization"] = dict(node["serialization"])
            own |= {key: rewrite(own[key], change) for key in ("schema", "return_schema") if key in own}
            if "return_schema" in own and runs_users_code(own):
                own["return_schema"] = checked(own["return_schema"])
        return node

    return rewrite(schema, change)


def _checking(promised: Node, returned: Node) -> Any:
    validate = SchemaValidator(promised).validate_python

    def check(value: Any) -> Any:
        validate(value)
        return value

    passing = core_schema.plain_serializer_function_ser_schema(check, return_schema=returned)
    return core_schema.any_schema(serialization=passing)


def _is_taken_on_trust(node: Node) -> bool:
    kind = node["type"]
    if kind in ("function-after", "function-wrap", "function-plain"):
        return runs_users_code(node)
    if kind == "str":  # its case is changed after it is checked
        return bool(node.get("to_lower") or node.get("to_upper"))
    return kind in ("model", "dataclass") or (kind == "any" and "serialization" in node)  # SkipValidation


def _promised(node: Node, config: Node) -> Any:
    serialization, config = node.get("serialization"), node.get("config", config)
    check: Any
    if has_users_serialiser(node):
        check = _ANY
    elif serialization is None:
        check = _of_kind(node, config)
    elif serialization["type"] != "function-wrap" or "schema" not in serialization:
        check = _ANY
    elif node["type"] == "json-or-python":  # a Sequence
        check = core_schema.chain_schema(
            [core_schema.is_instance_schema(Sequence), _promised(node["json_schema"], config)]
        )
    else:
        check = _promised(serialization["schema"], config)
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
    if kind == "function-after" and _is_late_bound(node):
        return core_schema.no_info_after_validator_function(node["function"]["function"], inner("schema"))
    if kind in WRAPPERS:
        return inner("schema")
    if kind == "chain":
        return _promised(node["steps"][-1], config)
    if kind == "nullable" or (kind == "default" and node.get("default", ...) is None):
        return core_schema.nullable_schema(inner("schema"))
    if kind == "default":
        return inner("schema")
    if kind in ("list", "set", "frozenset", "deque"):
        return core_schema.list_schema(inner("items_schema"), **lengths)
    if kind == "tuple":
        items = [_promised(item, config) for item in node["items_schema"]]
        return core_schema.tuple_schema(items, variadic_item_index=node.get("variadic_item_index"), **lengths)
    if kind == "named-tuple":
        return core_schema.tuple_schema([_promised(field["schema"], config) for field in node["fields"]])
    if kind in ("dict", "ordered-dict", "counter"):
        textual = node.get("keys_schema", _ANY)["type"] in ("str", "literal", "enum")
        return core_schema.dict_schema(
            inner("keys_schema") if textual else None, inner("values_schema"), **lengths
        )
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


def _is_late_bound(node: Node) -> bool:
    """A bound that follows a validator cannot go on the type's own node, so Pydantic makes it a function."""
    keywords = getattr(node["function"]["function"], "keywords", ())
    return not runs_users_code(node) and any(key in keywords for key in (*_BOUNDS, *_LENGTHS))


def _instance(node: Node, config: Node) -> Any:
    body = node["schema"]
    if node.get("root_model"):
        declared = {"root": {"schema": body}}
    else:
        while body["type"] in WRAPPERS:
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
        name: _field(field, config)
        for name, field in declared.items()
        if not field.get("serialization_exclude")
        and not field.get("metadata", {}).get("pydantic_js_updates", {}).get("deprecated")  # reading it warns
    }


def _field(field: Node, config: Node) -> Any:
    check = _promised(field["schema"], config)
    if (left_out := field.get("serialization_exclude_if")) is None:
        return check

    def unwritten(value: Any) -> None:
        if not left_out(value):
            raise ValueError("This value is written")

    return core_schema.union_schema(
        [check, core_schema.no_info_plain_validator_function(unwritten)], mode="left_to_right"
    )
