"""Makes each server setting a flag, so that the two cannot drift apart."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from agentserve.server.settings import Settings, flag_of

Target = Annotated[str, typer.Argument(help="app:agents, app or path/app.py", show_default=False)]
EnvFile = Annotated[Path | None, typer.Option(help="A file of NAME=value lines, read before the target.")]


def with_server_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command takes `**settings`, and gets only the flags that were given, as text."""
    signature = inspect.signature(command, eval_str=True)
    own = [entry for entry in signature.parameters.values() if entry.kind is not entry.VAR_KEYWORD]
    flags = [
        _flag(name, field)
        for name, field in Settings.model_fields.items()
        if name not in signature.parameters
    ]

    @functools.wraps(command)
    def with_flags(**given: Any) -> None:
        unset = [flag.name for flag in flags if given[flag.name] in (None, False, [])]
        command(**{name: value for name, value in given.items() if name not in unset})

    with_flags.__signature__ = signature.replace(parameters=[*own, *flags])  # type: ignore[attr-defined]
    with_flags.__annotations__ = {entry.name: entry.annotation for entry in (*own, *flags)}
    return with_flags


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    kinds = {field.annotation, *typing.get_args(field.annotation)}
    kind: Any = str | None
    if field.annotation is bool:
        kind = bool
    elif typing.get_origin(field.annotation) is tuple:
        kind = list[str] | None
    owner = next(base for base in reversed(Settings.__mro__) if name in getattr(base, "model_fields", ()))
    option = typer.Option(
        flag_of(name),
        help=field.description,
        metavar="PATH" if Path in kinds else "N" if kinds & {int, float} else None,
        show_default=str(field.default) if field.default else False,
        rich_help_panel=owner.__name__.removesuffix("Settings"),
    )
    default = False if kind is bool else None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )
