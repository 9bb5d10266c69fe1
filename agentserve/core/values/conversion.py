"""Compiled conversions between JSON text and typed Python values."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterable
from functools import cache, cached_property, lru_cache
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, from_json

from agentserve.core.problems import Problem, quoted, suggestion
from agentserve.core.values import jsontext
from agentserve.core.values.costly_input import guarded_validator
from agentserve.core.values.instance_check import instance_check, with_checked_returns
from agentserve.core.values.schemas import Schema, json_schema
from agentserve.core.values.wire_types import (
    COERCED,
    EXACT,
    input_schema,
    output_serializer,
    output_validator,
)

_MOST_ERRORS = 20
_LONG_TEXT = 16 * 1024
_MOST_FAULTS_READ = 20_000


class ValueDecoder:
    """Turns a caller's JSON into a value of one type."""

    def __init__(self, annotation: Any) -> None:
        adapter = _adapter(annotation)
        self.schema: Schema = json_schema(adapter, "validation", to_plain)
        self._adapter = adapter
        self._validate = guarded_validator(input_schema(adapter), long=False)

    @cached_property
    def _validate_long(self) -> Callable[[bytes], Any]:
        return guarded_validator(input_schema(self._adapter), long=True)

    def read(self, text: bytes, what: str, max_depth: int = jsontext.DEPTH_CEILING) -> Any:
        """Raises `malformed` or `invalid-input`; `what` names the text in the message."""
        if len(text) > 2 * max_depth and jsontext.deeper_than(text, max_depth):
            raise Problem.of("malformed", f"{what} is nested too deeply (max_depth).")
        try:
            return self._validate(text) if len(text) < _LONG_TEXT else self._validate_long(text)
        except ValidationError as error:
            if text.startswith(codecs.BOM_UTF8):
                return self.read(text.lstrip(codecs.BOM_UTF8), what, max_depth)
            if error.error_count() > _MOST_FAULTS_READ:
                errors = [{"pointer": "", "detail": "It has too many unknown or faulty members to list."}]
                detail = f"{what} is not valid. {errors[0]['detail']}"
                raise Problem.of("invalid-input", detail, errors=errors) from None
            faults = error.errors(include_url=False, include_input=False, include_context=False)
        raise self._refusal(faults, jsontext.loads(text, what), what)

    def _refusal(self, faults: list[ErrorDetails], document: Any, what: str) -> Problem:
        errors: list[dict[str, str]] = []
        for fault in faults:
            if EXACT in fault["loc"]:
                continue
            error = {"pointer": _pointer(fault, document), "detail": self._explain(fault)}
            if error not in errors:
                errors.append(error)
            if len(errors) == _MOST_ERRORS:
                break
        summary = " ".join(
            f"{quoted(error['pointer'])[1:-1]}: {error['detail']}".removeprefix(": ") for error in errors[:3]
        )
        return Problem.of("invalid-input", f"{what} is not valid. {summary}", errors=errors)

    def _explain(self, fault: ErrorDetails) -> str:
        if fault["type"] == "extra_forbidden" and len(fault["loc"]) == 1:
            return "Unknown parameter." + suggestion(str(fault["loc"][0]), self.schema.get("properties", ()))
        return fault["msg"].removeprefix("Value error, ")[:300].rstrip(".") + "."


class ValueEncoder:
    """Turns a value into JSON that satisfies the published schema of one type."""

    def __init__(self, annotation: Any) -> None:
        adapter = _adapter(annotation)
        self.schema: Schema = json_schema(adapter, "serialization", to_plain)
        self._validate = output_validator(adapter).validate_python
        self._check = instance_check(adapter)
        self._serialize = output_serializer(with_checked_returns(adapter.core_schema)).to_json

    def write(self, value: Any) -> bytes:
        """Raises ValueError for a value of the wrong shape, or one that JSON cannot hold."""
        value = self._validate(value, by_name=True)
        text = self._serialize(value, by_alias=True, warnings="error")
        if self._check is not None:
            self._check(value, text)
        if text.rfind(b"NaN") >= 0 or text.rfind(b"Infinity") >= 0:  # twice as fast as find
            try:
                from_json(text, allow_inf_nan=False)
            except ValueError:
                raise ValueError("JSON cannot hold NaN or infinity") from None
        return text if text.isascii() else jsontext.one_line(text)


def reader_for(annotation: Any) -> ValueDecoder:
    """A shared reader, for a type that is only known once a call is running."""
    try:
        hash(annotation)
    except TypeError:
        return ValueDecoder(annotation)
    # Literal["a", "b"] equals Literal["b", "a"], yet their schemas differ in order.
    return _cached_reader(annotation, repr(annotation))


def to_json(value: Any) -> bytes:
    """JSON text for a value of undeclared type, by the wire's rules. Raises ValueError."""
    return _any_writer().write(value)


def to_plain(value: Any) -> Any:
    """The value as a caller would see it after parsing."""
    return from_json(to_json(value))


def json_pointer(path: Iterable[str | int]) -> str:
    return "".join("/" + str(step)[:200].replace("~", "~0").replace("/", "~1") for step in path)


@lru_cache(maxsize=512)
def _cached_reader(annotation: Any, _spelling: str) -> ValueDecoder:
    return ValueDecoder(annotation)


@cache
def _any_writer() -> ValueEncoder:
    return ValueEncoder(Any)


def _adapter(annotation: Any) -> TypeAdapter[Any]:
    adapter = TypeAdapter[Any](annotation)
    adapter.rebuild(raise_errors=True)  # an undefined name must fail now, not on the first call
    return adapter


def _pointer(fault: ErrorDetails, document: Any) -> str:
    """Follow the location through the caller's own document, which drops the names of union branches."""
    path: list[str | int] = []
    location = [step for step in fault["loc"] if step != COERCED]
    for position, step in enumerate(location, 1):
        in_list = isinstance(document, list) and isinstance(step, int) and step < len(document)
        if in_list or (isinstance(document, dict) and step in document):
            document = document[step]
            path.append(step)
        elif position == len(location) and fault["type"] == "missing":
            path.append(step)
    return json_pointer(path)
