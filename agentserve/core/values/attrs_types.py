"""The core schema of an attrs class. Its own `__init__` runs, with its defaults, converters and validators."""

from __future__ import annotations

import contextlib
import inspect
import traceback
import typing
from collections.abc import Callable
from typing import Any, Optional

from pydantic_core import PydanticSerializationUnexpectedValue, core_schema

from agentserve.core.values.checking import fault_at
from agentserve.core.values.nodes import Node


def attrs_schema(
    cls: Any, hints: dict[str, Any], schema_of: Callable[[str, Any], Any], extra: Any = None
) -> Node:
    """An object whose keys are those of `__init__`, so that `_secret` travels as `secret`.

    `schema_of` gives the schema for a field's name and type. `extra` says what to do with an unknown key.
    """
    fields = [field for field in cls.__attrs_attrs__ if field.init or not field.name.startswith("_")]
    taken, written = {}, {}
    for field in fields:
        declared = hints.get(field.name, field.type) or Any
        held = Optional[declared] if field.default is None else declared  # noqa: UP045
        written[field.alias] = core_schema.typed_dict_field(schema_of(field.name, held))
        if field.init:
            taken[field.alias] = _argument(field, schema_of(field.name, _taken_type(field, declared)))

    def build(value: Any, validate: Callable[[Any], Any]) -> Any:
        if isinstance(value, cls):
            return value
        arguments = validate(value)
        try:
            return cls(**arguments)
        except (ValueError, TypeError, AttributeError) as error:  # how converters and validators refuse
            raise _refusal(error, fields) from error

    def write(value: Any) -> dict[str, Any]:
        if not isinstance(value, cls):
            raise PydanticSerializationUnexpectedValue(f"Expected {cls.__name__}")
        return {field.alias: getattr(value, field.name) for field in fields}

    facts = {"title": cls.__name__} | ({"description": inspect.cleandoc(cls.__doc__)} if cls.__doc__ else {})
    return dict(
        core_schema.no_info_wrap_validator_function(
            build,
            core_schema.typed_dict_schema(taken, extra_behavior="forbid" if extra == "forbid" else "ignore"),
            serialization=core_schema.plain_serializer_function_ser_schema(
                write, return_schema=core_schema.typed_dict_schema(written)
            ),
            metadata={"pydantic_js_updates": facts},
        )
    )


def _argument(field: Any, schema: Any) -> core_schema.TypedDictField:
    import attr  # loaded already, by the class

    if field.default is attr.NOTHING:
        return core_schema.typed_dict_field(schema)
    if not hasattr(field.default, "factory"):  # so that it is published
        schema = core_schema.with_default_schema(schema, default=field.default)
    return core_schema.typed_dict_field(schema, required=False)


def _taken_type(field: Any, declared: Any) -> Any:
    """A field's type is what its converter returns. Only a class, such as `tuple`, surely takes that too."""
    converter = getattr(field.converter, "converter", field.converter)
    if converter is None or isinstance(converter, type):
        return declared
    with contextlib.suppress(Exception):  # a built-in has no signature
        return typing.get_type_hints(converter)[next(iter(inspect.signature(converter).parameters))]
    return Any


def _refusal(error: Exception, fields: list[Any]) -> Exception:
    """A validator is handed its field, so the frames of the traceback show which one refused."""
    held = [local for frame, _ in traceback.walk_tb(error.__traceback__) for local in frame.f_locals.values()]
    at = [field.alias for field in fields if any(local is field for local in held)]
    return fault_at(at[:1], str(error.args[0]) if error.args else type(error).__name__)
