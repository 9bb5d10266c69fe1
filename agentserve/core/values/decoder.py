"""Turns callers' JSON text into typed Python values."""

from __future__ import annotations

import codecs
from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from agentserve.core.problems import Problem, quoted, suggestion
from agentserve.core.values import jsontext
from agentserve.core.values.adapters import adapter_for
from agentserve.core.values.costly_input import guarded_validator
from agentserve.core.values.encoder import to_plain
from agentserve.core.values.input_rules import EXACT, input_schema
from agentserve.core.values.jsontext import json_pointer
from agentserve.core.values.schemas import Schema, json_schema

Location = tuple[str | int, ...]

_MOST_ERRORS = 20
_LONG_TEXT = 16 * 1024
_MOST_FAULTS_READ = 20_000


class ValueDecoder:
    """Turns a caller's JSON into a value of one type."""

    def __init__(self, annotation: Any) -> None:
        adapter = adapter_for(annotation)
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
            if mended := jsontext.without_lone_surrogates(text):
                return self.read(mended, what, max_depth)
            if error.error_count() > _MOST_FAULTS_READ:
                errors = [{"pointer": "", "detail": "It has too many unknown or faulty members to list."}]
                detail = f"{what} is not valid. {errors[0]['detail']}"
                raise Problem.of("invalid-input", detail, errors=errors) from None
            faults = error.errors(include_url=False, include_input=False, include_context=False)
        raise self._refusal(faults, jsontext.loads(text, what), what)

    def _refusal(self, faults: list[ErrorDetails], document: Any, what: str) -> Problem:
        errors: list[dict[str, str]] = []
        for fault in _of_likely_branches([fault for fault in faults if EXACT not in fault["loc"]], document):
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


def reader_for(annotation: Any) -> ValueDecoder:
    """A shared reader, for a type that is only known once a call is running."""
    try:
        hash(annotation)
    except TypeError:
        return ValueDecoder(annotation)
    # Literal["a", "b"] equals Literal["b", "a"], yet their schemas differ in order.
    return _cached_reader(annotation, repr(annotation))


@lru_cache(maxsize=512)
def _cached_reader(annotation: Any, _spelling: str) -> ValueDecoder:
    return ValueDecoder(annotation)


def _of_likely_branches(faults: list[ErrorDetails], document: Any) -> list[ErrorDetails]:
    """Without the faults of a union's branches that a Literal, such as a message's `role`, has ruled out."""
    branches = {
        fault["loc"][:-1] for fault in faults if fault["type"] == "literal_error" and len(fault["loc"]) > 1
    }
    ruled_out = {branch for branch in branches if _path(branch, document) == _path(branch[:-1], document)}

    def starts(fault: ErrorDetails) -> list[Location]:
        return [fault["loc"][:length] for length in range(len(fault["loc"]) + 1)]

    if not ruled_out:
        return faults
    # A union that has no branch left keeps all its faults.
    unions = {branch[:-1] for branch in ruled_out}
    undecided = {
        union
        for fault in faults
        for union, branch in pairwise(starts(fault))
        if union in unions and branch not in ruled_out and fault["loc"] != branch
    }
    dropped = {branch for branch in ruled_out if branch[:-1] in undecided}
    return [fault for fault in faults if dropped.isdisjoint(starts(fault))]


def _pointer(fault: ErrorDetails, document: Any) -> str:
    if fault["type"] == "missing" and fault["loc"]:
        return json_pointer([*_path(fault["loc"][:-1], document), fault["loc"][-1]])
    return json_pointer(_path(fault["loc"], document))


def _path(location: Location, document: Any) -> list[str | int]:
    """Follow the location through the caller's own document, which drops the names of union branches."""
    path: list[str | int] = []
    for step in location:
        in_list = isinstance(document, list) and isinstance(step, int) and step < len(document)
        if in_list or (isinstance(document, dict) and step in document):
            document = document[step]
            path.append(step)
    return path
