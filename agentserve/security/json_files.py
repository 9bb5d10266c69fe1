"""Settings files in JSON, read without repeating any of their content in an error."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from agentserve.core.problems import Problem, SetupError
from agentserve.core.values import saved


def read_json(path: Path, what: str) -> Any:
    """Raises SetupError naming the cause. `what` starts its sentence."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) != len(pairs):
            raise SetupError(f"{what} has the same member twice in one object. Keep one.")
        return members

    try:
        return saved.read_json(path.read_bytes(), what, object_pairs_hook=without_repeats)
    except OSError as error:
        raise SetupError(f"{what} cannot be read ({error.strerror}).") from None
    except Problem as problem:
        raise SetupError(problem.detail) from None
