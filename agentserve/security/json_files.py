"""Settings files in JSON, read without repeating any of their content in an error."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from agentserve.core.problems import Problem, SetupError
from agentserve.core.values.jsontext import decode_file


def read_json(path: Path, what: str) -> Any:
    """Raises SetupError naming the cause. `what` starts its sentence."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) != len(pairs):
            raise SetupError(f"{what} has the same member twice in one object. Keep one.")
        return members

    try:
        text = decode_file(path.read_bytes(), what).lstrip("\ufeff")
        return json.loads(text, object_pairs_hook=without_repeats)
    except OSError as error:
        raise SetupError(f"{what} cannot be read ({error.strerror}).") from None
    except Problem as problem:
        raise SetupError(problem.detail) from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg} at line {error.lineno}, column {error.colno}" if text.strip() else "it is empty"
        raise SetupError(
            f"{what} is not valid JSON: {'it is PEM' if '-----BEGIN' in text else cause}."
        ) from None
    except (ValueError, RecursionError):
        raise SetupError(f"{what} is nested too deeply, or holds a number that is too long.") from None
