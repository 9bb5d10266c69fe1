"""Makes each server setting a flag, so that the two cannot drift apart."""

from __future__ import annotations

import functools
import inspect
import typing
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from agentserve.cli.groups import Command, declared, parameters_of
from agentserve.server.settings.model import Settings, flag_of, flag_type

Target = Annotated[
    str, typer.Argument(help="app:agents, shop.app, path/app.py or a package's folder", show_default=False)
]
EnvFile = Annotated[Path | None, typer.Option(help="A file of NAME=value lines, read before the target.")]


def with_server_flags(command: Command) -> Command:
    """The command takes `**settings`, and gets only the flags that were given, as text."""
    own = parameters_of(command)[:-1]
    flags = [_flag(name, field) for name, field in Settings.model_fields.items()]

    @functools.wraps(command)
    def with_flags(**given: Any) -> None:
        unset = [flag.name for flag in flags if given[flag.name] in (None, False, [])]
        command(**{name: value for name, value in given.items() if name not in unset})

    return declared(with_flags, [*own, *flags])


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    kinds = {field.annotation, *typing.get_args(field.annotation)}
    kind: Any = {bool: bool, list: list[str] | None, str: str | None}[flag_type(name)]
    owner = next(base for base in reversed(Settings.__mro__) if name in inspect.get_annotations(base))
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
