"""Checks a parsed request against one of our own models, and says what is wrong as `invalid-input`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticCustomError

from agentserve.core.problems import Problem, quoted, suggestion
from agentserve.core.values.jsontext import json_pointer

M = TypeVar("M", bound=BaseModel)


def checked(model: type[M], given: Any, what: str, at: str = "") -> M:
    """Raises `invalid-input`, naming each field at fault. `at` is the value's own pointer."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        faults: dict[str, str] = {}
        for fault in error.errors(include_url=False, include_input=False)[:20]:
            detail = fault["msg"].removeprefix("Value error, ") + "."
            if fault["type"] == "extra_forbidden":
                detail = "Unknown field." + suggestion(str(fault["loc"][-1]), model.model_fields)
            elif fault["type"] == "model_type":
                detail = "It should be a JSON object."
            faults.setdefault(at + _pointer(fault["loc"], given, fault["type"] == "missing"), detail)
        raise invalid(what, faults) from None


def invalid(what: str, faults: Mapping[str, str]) -> Problem:
    summary = " ".join(f"{quoted(at)[1:-1]}: {text}".removeprefix(": ") for at, text in faults.items())
    errors = [{"pointer": pointer, "detail": detail} for pointer, detail in faults.items()]
    return Problem.of("invalid-input", f"{what} is not valid. {summary[:600]}", errors=errors)


def fault_at(path: Iterable[str | int], message: str) -> ValidationError:
    """What a validator raises for a fault inside its value."""
    kind = PydanticCustomError("value_error", "{it}", {"it": message})
    return ValidationError.from_exception_data("input", [{"type": kind, "loc": tuple(path), "input": None}])


def _pointer(location: tuple[int | str, ...], document: Any, missing: bool) -> str:
    """Followed through the document itself, which drops the names of a union's branches."""
    path: list[str | int] = []
    for step in location:
        known = range(len(document)) if isinstance(document, list) else document
        if isinstance(document, list | dict) and step in known:
            document = document[step]  # type: ignore[index]
            path.append(step)
    return json_pointer([*path, *location[-1:]] if missing else path)
