"""JSON Schema for a type, saying what really travels on the wire."""

from __future__ import annotations

from enum import Flag
from typing import Any, Literal

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

Schema = dict[str, Any]

JSON_TYPES = frozenset({"string", "integer", "number", "boolean", "array", "object", "null"})

_CLOCK = r"\d{2}:\d{2}:\d{2}(\.\d+)?"
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


class _WireSchema(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def bytes_schema(self, schema: core_schema.BytesSchema) -> JsonSchemaValue:
        # Length bounds count bytes, not base64 characters, so they cannot be published.
        return {"type": "string", "contentEncoding": "base64"}

    def encode_default(self, dft: Any) -> Any:
        from agentserve.core.values import to_plain  # values builds on this module

        try:
            return to_plain(dft)
        except ValueError:
            return super().encode_default(object())  # raises what leaves the default out

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        if self.mode == "serialization" and schema.get("default", ...) is None:
            # `count: int = None` is written as null, whatever its type says.
            inner = schema["schema"]
            if inner["type"] not in ("nullable", "any", "none"):
                schema = {**schema, "schema": core_schema.nullable_schema(inner)}
        return super().default_schema(schema)

    def enum_schema(self, schema: core_schema.EnumSchema) -> JsonSchemaValue:
        published = super().enum_schema(schema)
        if issubclass(schema["cls"], Flag):  # members combine into values that none of them has
            del published["enum"]
        return published

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        published = super().dict_schema(schema)
        if "propertyNames" in published:
            names = self.resolve_ref_schema(published["propertyNames"])
            if not all(isinstance(name, str) for name in names.get("enum", ())) or (
                names.get("type", "string") != "string"
            ):
                del published["propertyNames"]  # keys travel as text, which that schema would refuse
        return published

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        if self.mode == "serialization":
            return {"type": "string", "format": "decimal"}
        published = super().decimal_schema(schema)
        published["anyOf"][-1]["format"] = "decimal"  # or it would look like `float | str`
        return published

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JsonSchemaValue:
        return self._or_naive(super().datetime_schema(schema), schema, rf"^\d{{4}}-\d\d-\d\dT{_CLOCK}$")

    def time_schema(self, schema: core_schema.TimeSchema) -> JsonSchemaValue:
        return self._or_naive(super().time_schema(schema), schema, rf"^{_CLOCK}$")

    def timedelta_schema(self, schema: core_schema.TimedeltaSchema) -> JsonSchemaValue:
        published = super().timedelta_schema(schema)
        if self.mode == "serialization" and published.get("format") == "duration":
            return {"type": "string", "pattern": "^-?P"}  # the format allows no sign or fraction
        return published

    def _or_naive(self, published: JsonSchemaValue, schema: Any, pattern: str) -> JsonSchemaValue:
        """The standard formats demand an offset, and inventing one would change the value."""
        if self.mode == "validation" or "format" not in published or schema.get("tz_constraint") == "aware":
            return published
        return {"type": "string", "anyOf": [{"format": published["format"]}, {"pattern": pattern}]}


def json_schema(adapter: TypeAdapter[Any], mode: Literal["validation", "serialization"]) -> Schema:
    schema = adapter.json_schema(mode=mode, schema_generator=_WireSchema)
    if "$ref" in schema:  # a recursive type: tools expect to find the object at the root
        schema = _referent(schema, schema) | {key: schema[key] for key in schema if key != "$ref"}
    return schema


def admitted_types(schema: Schema | bool, root: Schema, _depth: int = 0) -> frozenset[str]:
    """The JSON types that a part of the `root` schema can accept."""
    if isinstance(schema, bool) or _depth > 16:
        return JSON_TYPES if schema is True else frozenset()
    if "$ref" in schema:
        return admitted_types(_referent(schema, root), root, _depth + 1)
    if declared := schema.get("type"):
        return frozenset([declared] if isinstance(declared, str) else declared)
    if "enum" in schema:
        return frozenset(_TYPE_OF.get(type(value), "null") for value in schema["enum"])
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return frozenset().union(*(admitted_types(choice, root, _depth + 1) for choice in choices))
    return JSON_TYPES


def item_schema(schema: Schema, root: Schema) -> Schema | bool:
    """The schema of the items, where `schema` can be an array."""
    if "$ref" in schema:
        schema = _referent(schema, root)
    for choice in (schema, *schema.get("anyOf", ())):
        if "items" in choice:
            return choice["items"]  # type: ignore[no-any-return]
    return True


def _referent(schema: Schema, root: Schema) -> Schema:
    return dict(root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {}))
