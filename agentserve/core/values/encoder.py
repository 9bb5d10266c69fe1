"""Turns Python values into JSON text."""

from __future__ import annotations

from functools import cache
from typing import Any

from pydantic_core import from_json

from agentserve.core.values import jsontext
from agentserve.core.values.adapters import adapter_for
from agentserve.core.values.instance_check import instance_check, with_checked_returns
from agentserve.core.values.output_rules import output_serializer, output_validator
from agentserve.core.values.schemas import Schema, json_schema


class ValueEncoder:
    """Turns a value into JSON that satisfies the published schema of one type."""

    def __init__(self, annotation: Any) -> None:
        adapter = adapter_for(annotation)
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


def to_json(value: Any) -> bytes:
    """JSON text for a value of undeclared type, by the wire's rules. Raises ValueError."""
    return _any_writer().write(value)


def to_plain(value: Any) -> Any:
    """The value as a caller would see it after parsing."""
    return from_json(to_json(value))


@cache
def _any_writer() -> ValueEncoder:
    return ValueEncoder(Any)
