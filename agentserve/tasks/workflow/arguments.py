"""Steps' arguments as digests that are the same in any process."""

from __future__ import annotations

import hashlib
import inspect
from collections import deque
from collections.abc import Mapping
from types import NoneType
from typing import Any

from pydantic_core import to_jsonable_python

from agentserve.tasks.workflow.snapshots import fields_of

_PLAIN = (NoneType, bool, int, float, str)
_DEEPEST_ARGUMENT = 24


def digest(value: Any) -> str:
    """Equal for equal data. An object that is not data, such as a connection, counts only as its type."""
    return hashlib.sha256(_describe(value, _DEEPEST_ARGUMENT).encode(errors="replace")).hexdigest()[:32]


def _describe(value: Any, depth: int) -> str:
    if type(value) in _PLAIN or isinstance(value, bytes | bytearray | range):
        return ascii(value)  # what `repr` escapes depends on the Unicode version, and so on Python's
    if depth == 0:
        return "..."
    if (members := value if isinstance(value, Mapping) else fields_of(value)) is not None:
        pairs = (f"{_describe(key, depth - 1)}:{_describe(item, depth - 1)}" for key, item in members.items())
        return "{" + ",".join(sorted(pairs)) + "}"
    if isinstance(value, list | tuple | set | frozenset | deque):
        items = [_describe(item, depth - 1) for item in value]
        return "[" + ",".join(sorted(items) if isinstance(value, set | frozenset) else items) + "]"
    if inspect.isroutine(value) or inspect.isclass(value):
        return str(getattr(value, "__qualname__", ""))
    if hasattr(value, "__next__"):  # reading it would use it up
        return type(value).__qualname__
    return ascii(to_jsonable_python(value, fallback=lambda unknown: type(unknown).__qualname__))
