"""Version numbers of what is stored. docs/serving.md lists them, and tests/stored holds a sample of each."""

from __future__ import annotations

from typing import Any

from agentserve.core.problems import SetupError


def newer_format(what: str, found: int, known: int) -> SetupError:
    return SetupError(
        f"{what} has format {found}, and this version of agentserve reads up to {known}. "
        "It was left untouched. Run the newer version that wrote it."
    )


def check_format(document: Any, what: str, known: int) -> None:
    """Raises SetupError unless we read the JSON document's `format`. One written by hand may have none."""
    found = document.get("format", 1) if isinstance(document, dict) else 1
    if type(found) is not int or found < 1:
        raise SetupError(f"{what} has a `format` that is not a whole number from 1.")
    if found > known:
        raise newer_format(what, found, known)
