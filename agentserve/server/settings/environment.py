"""Settings from the environment, as container platforms provide it."""

from __future__ import annotations

import io
import os
from collections.abc import Container, Iterable
from pathlib import Path
from typing import NamedTuple

from agentserve.core.problems import Problem, SetupError, quoted
from agentserve.core.values import saved

PREFIX = "AGENTSERVE_"


class Found(NamedTuple):
    value: str
    variable: str


def read_environment(names: Iterable[str], paths: Container[str] = ()) -> dict[str, Found]:
    """Each setting's variable, or else the content of the file that the variable with `_FILE` names.

    The settings in `paths` take a file already. Its content, a private key perhaps, is never their value.
    """
    found = {}
    for name in names:
        variable = PREFIX + name.upper()
        if (value := os.environ.get(variable)) and not _is_link(variable):
            found[name] = Found(value, variable)
        elif path := os.environ.get(source := f"{variable}_FILE"):
            value = path if name in paths else _read(Path(path), source).strip()
            if not value:  # or a replica whose secret is missing would quietly keep a store of its own
                raise SetupError(f"{source} {path} is empty.")
            found[name] = Found(value, source)
    if "port" not in found and os.environ.get("PORT"):
        found["port"] = Found(os.environ["PORT"], "PORT")
    return found


def load_env_file(path: Path) -> None:
    """Into the process's environment, where the user's own code finds them too. What is already set wins."""
    for name, value in read_env_file(path).items():
        try:
            os.environ[name] = value
        except ValueError:
            raise SetupError(
                f"{quoted(name)} in --env-file {path} holds a character that this environment cannot. "
                "Remove any NUL, and use a UTF-8 locale."
            ) from None


def read_env_file(path: Path) -> dict[str, str]:
    """The variables that it adds. Nothing is expanded, since a password may hold a dollar sign."""
    from dotenv.parser import parse_stream

    variables = {}
    for binding in parse_stream(io.StringIO(_read(path, "--env-file"))):
        if binding.key and binding.value is not None:
            variables[binding.key] = binding.value
        elif binding.error or binding.key:
            source = binding.original
            line = source.line + source.string[: -len(source.string.lstrip())].count("\n")
            raise SetupError(f"Line {line} of --env-file {path} is not NAME=value.")
    return {name: value for name, value in variables.items() if not _is_set(name)}


def _is_set(variable: str) -> bool:
    as_a_file = variable.startswith(PREFIX) and f"{variable}_FILE" in os.environ
    return as_a_file or (variable in os.environ and not _is_link(variable))


def _is_link(variable: str) -> bool:
    """Kubernetes and Docker set NAME_PORT=tcp://... for each service that a container can see."""
    return variable.startswith(PREFIX) and variable.endswith("PORT") and "://" in os.environ[variable]


def _read(path: Path, source: str) -> str:
    try:
        return saved.read_text(path.read_bytes(), f"{source} {path}").replace("\r\n", "\n")
    except OSError as error:
        raise SetupError(f"{source} {path} cannot be read ({error.strerror}).") from None
    except Problem as problem:
        raise SetupError(problem.detail) from None
