"""Every command with its arguments and flags, and the variables that the product reads."""

import ast
import os
import re
import typing
from unittest import mock

import typer.main

from agentserve.cli import application
from agentserve.server.settings.model import load_settings
from tests.surface import source
from tests.surface.snapshot import REQUIRED


def flags():
    return _command("command agentserve", typer.main.get_command(application()))


def _command(label, command):
    yield label, "command"
    arguments = [entry for entry in command.params if entry.param_type_name == "argument"]
    for entry in command.params:
        required = REQUIRED if entry.required else ""
        if entry in arguments:
            many = ", repeated" if entry.nargs == -1 else ""
            yield f"{label} > <{entry.name}>", f"argument {arguments.index(entry) + 1}{many}{required}"
            continue
        kind = "switch" if entry.is_flag else "values" if entry.multiple else "value"
        for flag in (*entry.opts, *entry.secondary_opts):
            yield f"{label} > {flag}", kind + required
        if entry.envvar:
            yield f"{label} > {entry.opts[0]} > {entry.envvar}", "variable"
        if typing.get_origin(annotation := entry.type_descriptor.annotation) is typing.Literal:
            yield from (
                (f"{label} > {entry.opts[0]} > {one}", "choice") for one in typing.get_args(annotation)
            )
    for name, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{label} {name}", inner)


def variables():
    asked = set()

    class Watched(dict):
        def get(self, name, default=None):
            asked.add(name)
            return default

    with mock.patch.object(os, "environ", Watched()):
        load_settings({})
    asked |= {node.value for node in source.nodes() if isinstance(node, ast.Constant)}
    for name in asked:
        if isinstance(name, str) and re.fullmatch(r"AGENTSERVE_\w+|PORT", name):
            yield f"variable {name}", "read"
