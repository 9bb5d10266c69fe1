"""Settings from the environment, as container platforms provide it."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from agentserve.core.jsontext import decode_file
from agentserve.core.problems import Problem, SetupError

PREFIX = "AGENTSERVE_"


class Found(NamedTuple):
    value: str
    variable: str


def read_environment(names: Iterable[str]) -> dict[str, Found]:
    """Each setting's variable, or else the content of the file that the variable with `_FILE` names."""
    found = {}
    for name in names:
        variable = PREFIX + name.upper()
        value = os.environ.get(variable, "")
        # Kubernetes and Docker links set NAME_PORT=tcp://... for each service that a container can see.
        if value and not (name.endswith("port") and "://" in value):
            found[name] = Found(value, variable)
        elif path := os.environ.get(f"{variable}_FILE"):
            found[name] = Found(_read(Path(path), f"{variable}_FILE").strip(), f"{variable}_FILE")
    if "port" not in found and os.environ.get("PORT"):
        found["port"] = Found(os.environ["PORT"], "PORT")
    return found


def load_env_file(path: Path) -> None:
    """Into the process's environment, where the user's own code finds them too. What is already set wins."""
    from dotenv import load_dotenv
    from dotenv.parser import parse_stream

    text = _read(path, "--env-file")
    for binding in parse_stream(io.StringIO(text)):
        if binding.error or (binding.key and binding.value is None):
            source = binding.original
            line = source.line + source.string[: -len(source.string.lstrip())].count("\n")
            raise SetupError(f"Line {line} of --env-file {path} is not NAME=value.")
    load_dotenv(stream=io.StringIO(text), interpolate=False)  # a password may hold a dollar sign


def _read(path: Path, source: str) -> str:
    try:
        return decode_file(path.read_bytes(), f"{source} {path}").replace("\r\n", "\n")
    except OSError as error:
        raise SetupError(f"{source} {path} cannot be read ({error.strerror}).") from None
    except Problem as problem:
        raise SetupError(problem.detail) from None
