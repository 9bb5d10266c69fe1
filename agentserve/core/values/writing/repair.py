"""The second try at a value that the quick serialiser failed on. It mends what it can, or says where the fault is.

It converts other libraries' values in declared fields, loads rows, adds the fields of subclasses and replaces
lone surrogates. Doing all that for every value would make the common case several times dearer.
"""

from __future__ import annotations

import math
import os
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import core_schema, to_jsonable_python

from agentserve.core.values.jsontext import well_formed
from agentserve.core.values.nodes import Node, in_place_of
from agentserve.core.values.writing import foreign, rows
from agentserve.core.values.writing.coercion import coercing_validator, converter_for
from agentserve.core.values.writing.instance_check import promised_by, with_checked_returns
from agentserve.core.values.writing.output_rules import (
    admits_subclass_fields,
    converted_by,
    keys_converter,
    schema_of,
    serializer_with,
    written_fields,
)
from agentserve.core.values.writing.refusals import CYCLE, NOT_FINITE, Unsendable, mismatch, missing
from agentserve.core.values.writing.undeclared import SCALARS, key_text, unfold, with_keys

# Pydantic does not say where a serialiser failed. So a refused part is written as this, and then looked for.
_REFUSED = f"refused {os.urandom(16).hex()}"
# The check reads every collection as a list and every enum as its members, which strict mode takes amiss.
_NOT_FAULTS = ("list_type", "tuple_type", "dict_type", "is_instance_of")
# What each kind of node writes, for a value that has been converted to a plain list or dict.
_LISTS: dict[str, type] = {"set": set, "frozenset": frozenset, "deque": deque}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered-dict": OrderedDict, "counter": Counter}


@dataclass
class _Progress:
    holders: set[int] = field(default_factory=set)  # the values that the current one is inside
    refusal: Unsendable | None = None


_progress = ContextVar[_Progress]("progress")


class Repairer:
    """Makes plain data of values of one core schema."""

    def __init__(self, schema: Any, check_returns: bool = False) -> None:
        """`check_returns` holds users' serialisers and computed fields to their return types."""
        self._schema = schema
        written = with_checked_returns(schema, _checking) if check_returns else schema
        self._serialize = serializer_with(written, _undeclared, _mending).to_python

    def plain(self, value: Any, include: set[str] | None = None) -> Any:
        """Data that JSON can hold. Raises Unsendable."""
        outer = _progress.get(None)
        progress = _Progress(outer.holders if outer else set())
        token = _progress.set(progress)
        try:
            data = self._serialize(
                value, mode="json", by_alias=True, warnings="error", include=include, fallback=_undeclared
            )
        except ValueError as error:
            raise progress.refusal or self._fault(value, error) from None
        finally:
            _progress.reset(token)
        data = _finished(data, progress.refusal)
        if progress.refusal:  # a user's serialiser has dropped the mark
            raise progress.refusal
        return data

    def check(self, value: Any) -> None:
        """Raises Unsendable if the value breaks what the schema promises."""
        _check(self._validate, value)

    @cached_property
    def _validate(self) -> Callable[..., Any]:
        return coercing_validator(promised_by(self._schema)).validate_python

    def _fault(self, value: Any, error: ValueError) -> Unsendable:
        self.check(value)
        _check(self._validate, value, strict=True)
        if "Circular reference" in str(error):
            return Unsendable(value, CYCLE)
        cause = " ".join(str(error).split()).rstrip(".")
        return Unsendable(value, f"{cause}. Mend the field, serialiser or iterator that this names.")


def _check(validate: Callable[..., Any], value: Any, strict: bool | None = None) -> None:
    try:
        validate(value, strict=strict)
    except ValidationError as error:
        if refusal := mismatch(error, value, _NOT_FAULTS if strict else ()):
            raise refusal from None


def _checking(promised: Node, returned: Node) -> Any:
    validate = coercing_validator(promised).validate_python

    def checked(value: Any, write: Callable[[Any], Any]) -> Any:
        _check(validate, value)
        return write(value)

    return _written_by(checked, returned)


@lru_cache(maxsize=1024)
def _writer_of(kind: type) -> Callable[..., Any] | None:
    return None if (schema := schema_of(kind)) is None else Repairer(schema).plain


def _marking(function: Callable[..., Any], *arguments: Any) -> Any:
    """Keeps the first refusal, and leaves the mark for it. What follows is not worth converting."""
    progress = _progress.get()
    if progress.refusal is not None:
        return None
    try:
        return function(*arguments)
    except Unsendable as refusal:
        progress.refusal = refusal
        return _REFUSED


def _walk(value: Any) -> Any:
    if type(value) in SCALARS or isinstance(value, str):
        return _finished(value, None)
    holders = _progress.get().holders
    if id(value) in holders or len(holders) > 200:
        raise Unsendable(value, CYCLE)
    holders.add(id(value))
    try:
        level, finished = unfold(value, _writer_of)
        if not finished:
            return _each(with_keys(level, key_text) if type(level) is dict else level, _walk)
    finally:
        holders.remove(id(value))
    try:
        return _finished(level if isinstance(level, str) else to_jsonable_python(level), None)
    except Unsendable as refusal:
        raise Unsendable(value, refusal.reason) from None
    except (TypeError, ValueError):
        raise Unsendable(value) from None


_undeclared = partial(_marking, _walk)


def _each(members: Any, convert: Callable[[Any], Any]) -> Any:
    converted = {}
    for step, item in members.items() if type(members) is dict else enumerate(members):
        try:
            converted[step] = convert(item)
        except Unsendable as refusal:
            refusal.under(step)
            raise
    return converted if type(members) is dict else list(converted.values())


def _finished(data: Any, refusal: Unsendable | None) -> Any:
    """Raises the refusal from where its mark is."""
    if type(data) is dict or type(data) is list:
        return _each(data, lambda item: _finished(item, refusal))
    if isinstance(data, str):
        if refusal is not None and data == _REFUSED:
            raise refusal
        return well_formed(str.__str__(data))
    if isinstance(data, float) and not math.isfinite(data):
        raise Unsendable(data, NOT_FINITE)
    return data


def _mending(node: Node) -> Node:
    write: Callable[[Any, Callable[[Any], Any]], Any]
    if node["type"] == "model":
        is_plain = node.get("serialization", {}).get("type") == "function-plain"  # so it reads what it likes
        write = partial(
            _model, node["cls"], {} if is_plain else written_fields(node), admits_subclass_fields(node)
        )
    elif node["type"] == "dataclass":
        write = partial(_dataclass, node)
    elif node["type"] == "tuple" and "serialization" not in node:
        return converted_by(_as_tuple, node)  # `_written_by` would make a list of one that is a key
    elif "serialization" not in node and (convert := converter_for(node)):
        write = partial(_converted, node["type"], convert, keys_converter(node))
    else:
        return node
    return in_place_of(node, partial(_written_by, write))


def _written_by(write: Callable[[Any, Callable[[Any], Any]], Any], inner: Any) -> Any:
    """`write` takes a value and the function that writes it as `inner`. It may raise Unsendable."""
    writer = core_schema.wrap_serializer_function_ser_schema(partial(_marking, write), schema=inner)
    return core_schema.any_schema(serialization=writer)


def _converted(
    kind: str,
    convert: Callable[[Any], Any],
    convert_keys: Callable[[Any], Any] | None,
    value: Any,
    write: Callable[[Any], Any],
) -> Any:
    converted = convert(value)
    if converted is None and value is not None and kind not in ("nullable", "none"):
        return write(value)  # Pydantic would write None, whatever is declared
    if converted is not value and type(converted) is (dict if kind in _MAPPINGS else list):
        converted = (_MAPPINGS | _LISTS).get(kind, list)(converted)
    return write(convert_keys(converted) if convert_keys else converted)


def _as_tuple(value: Any) -> Any:
    converted = foreign.native(value)
    return tuple(converted) if converted is not value and type(converted) is list else value


def _dataclass(node: Node, value: Any, write: Callable[[Any], Any]) -> Any:
    if isinstance(value, node["cls"]):
        for name in node["fields"]:
            foreign.attribute(value, name)
    return write(value)


def _model(
    declared: Any, fields: dict[str, Node], is_open: bool, value: Any, write: Callable[[Any], Any]
) -> Any:
    kind: Any = type(value)
    if not issubclass(kind, declared):
        return write(value)
    if kind is BaseModel:
        raise Unsendable(
            value, "Pydantic made it of a dict, and kept none of that. Send a model, or declare a dict."
        )
    if declared is BaseModel:  # which can only mean any model
        write(value)  # fails while a union looks for a closer choice
        return _walk(value)
    if not fields.keys() <= vars(value).keys():
        _complete(value, fields)
    if value.model_extra and any(
        well_formed(key) != key for key in value.model_extra if isinstance(key, str)
    ):
        value = value.model_copy()
        object.__setattr__(value, "__pydantic_extra__", with_keys(value.model_extra, key_text))
    data = write(value)
    if not is_open or _progress.get().refusal is not None:
        return data
    added = _added_fields(kind, declared)
    writer = _writer_of(kind) if added else None
    more = writer(value, added) if writer else None
    return data | {key: item for key, item in more.items() if key not in data} if type(more) is dict else data


def _complete(model: Any, fields: dict[str, Node]) -> None:
    """Loads what a row lacks. Raises Unsendable if that fails, or if another model lacks a required field."""
    for name, declared in fields.items():
        if name in vars(model):
            continue
        if rows.is_row(model) and name in rows.columns(model):
            vars(model).setdefault(name, foreign.attribute(model, name))
        elif declared["schema"]["type"] != "default":
            raise missing(model).under(declared.get("serialization_alias", name))


@lru_cache(maxsize=1024)
def _added_fields(subclass: Any, declared: Any) -> set[str]:
    own, inherited = ({*kind.model_fields, *kind.model_computed_fields} for kind in (subclass, declared))
    return own - inherited
