"""Flags that several commands take, declared once. Typer reads a command's flags from its signature."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, get_type_hints

Command = Callable[..., None]


def declared(command: Command, parameters: Iterable[inspect.Parameter]) -> Command:
    """Have Typer see these parameters in place of the command's own. It passes them all by name."""
    named = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    command.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in named}
    return command


def parameters_of(command: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(command, eval_str=True).parameters.values())


def with_groups(command: Command) -> Command:
    """A parameter whose type is a dataclass stands for its fields, each of which is a flag."""
    own = parameters_of(command)
    groups = {entry.name: entry.annotation for entry in own if dataclasses.is_dataclass(entry.annotation)}

    @functools.wraps(command)
    def grouped(**given: Any) -> None:
        made = {name: _filled(group, given) for name, group in groups.items()}
        command(**given, **made)

    flags = [flag for group in groups.values() for flag in _flags(group)]
    return declared(grouped, [*(entry for entry in own if entry.name not in groups), *flags])


def _flags(group: Any) -> list[inspect.Parameter]:
    hints = get_type_hints(group, include_extras=True)
    return [
        flag.replace(annotation=hints[name]) for name, flag in inspect.signature(group).parameters.items()
    ]


def _filled(group: Any, given: dict[str, Any]) -> Any:
    return group(**{field.name: given.pop(field.name) for field in dataclasses.fields(group)})
