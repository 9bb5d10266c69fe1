"""Turns Python values into JSON text."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property
from threading import get_ident
from typing import TYPE_CHECKING, Any, Protocol

from pydantic import ValidationError
from pydantic_core import from_json

from agentserve.core.values import jsontext
from agentserve.core.values.adapters import adapter_for
from agentserve.core.values.schemas import Schema, json_schema
from agentserve.core.values.writing.coercion import coercing_validator, exact_validator
from agentserve.core.values.writing.instance_check import instance_check, with_checked_returns
from agentserve.core.values.writing.output_rules import output_serializer
from agentserve.core.values.writing.refusals import CYCLE, Unsendable, mismatch
from agentserve.core.values.writing.sdk_models import as_constructed
from agentserve.core.values.writing.undeclared import drained

if TYPE_CHECKING:
    from agentserve.core.values.writing.repair import Repairer

# What Pydantic makes of a lone surrogate in a key, without failing.
_GARBLED = "\ufffd\ufffd\ufffd".encode()


class Writer(Protocol):
    """Writes JSON that satisfies `schema`, or raises ValueError."""

    schema: Schema

    def write(self, value: Any) -> bytes: ...


class ValueEncoder:
    """Turns a value into JSON that satisfies the published schema of one type.

    Validating and writing each have a quick way, for a value that is just as declared, and a thorough one that is
    compiled when a value first needs it.
    """

    def __init__(self, annotation: Any) -> None:
        adapter = adapter_for(annotation)
        self._declared = adapter.core_schema
        self._sent = adapter.core_schema = as_constructed(self._declared)
        self.schema: Schema = json_schema(adapter, "serialization", to_plain)
        exact = exact_validator(self._declared)
        self._validate = self._coerce if exact is None else exact.validate_python
        self._strict = None if exact is None else True
        self._check = instance_check(self._sent)
        self._serialize = output_serializer(with_checked_returns(self._sent)).to_json
        first = self._declared["choices"][0] if self._declared["type"] == "union" else self._declared
        if first == {"type": "str"}:
            self.write = self._write_text  # type: ignore[method-assign]

    def write(self, value: Any) -> bytes:
        """Raises ValueError, with the path, type and remedy, for a value that cannot be sent faithfully."""
        valid = False
        try:
            try:
                value = self._validate(value, strict=self._strict, by_name=True)
            except ValidationError as error:
                value = self._coerced(value, error)
            valid = True
            text = self._serialize(value, by_alias=True, warnings="error")
            if self._check is not None:
                self._check(value, text)
            if text.rfind(b"NaN") >= 0 or text.rfind(b"Infinity") >= 0:  # twice as fast as find
                from_json(text, allow_inf_nan=False)
            if text.isascii():
                return text
            return (
                self._repaired(value) if _GARBLED[0] in text and _GARBLED in text else jsontext.one_line(text)
            )
        except Unsendable:
            raise
        except ValueError:
            if not valid:
                raise
            return self._repaired(value)
        finally:
            if drained:
                drained.pop(get_ident(), None)

    def _write_text(self, value: Any) -> bytes:
        """Where any string will do, as for a model's tokens, there is nothing to check in one."""
        return jsontext.dumps(value) if type(value) is str else ValueEncoder.write(self, value)

    def _coerced(self, value: Any, error: ValidationError) -> Any:
        if self._strict:
            try:
                return self._coerce(value, by_name=True)
            except ValidationError as again:
                error = again
        raise mismatch(error, value) or error from None

    def _repaired(self, value: Any) -> bytes:
        try:
            data = self._repairer.plain(value)
            if self._check is not None:
                self._repairer.check(value)
            return jsontext.dumps(data)
        except RecursionError:
            raise Unsendable(value, CYCLE) from None
        except Unsendable as refusal:
            raise refusal from refusal.__cause__  # not from the first try, which says less

    @cached_property
    def _coerce(self) -> Callable[..., Any]:
        return coercing_validator(self._declared).validate_python

    @cached_property
    def _repairer(self) -> Repairer:
        from agentserve.core.values.writing.repair import Repairer

        return Repairer(self._sent, check_returns=True)


def to_json(value: Any) -> bytes:
    """JSON text for a value of undeclared type, by the wire's rules. Raises ValueError."""
    return _any_writer().write(value)


def to_plain(value: Any) -> Any:
    """The value as a caller would see it after parsing."""
    return from_json(to_json(value))


@cache
def _any_writer() -> ValueEncoder:
    return ValueEncoder(Any)
