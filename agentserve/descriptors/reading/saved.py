"""Parses a document as people save it, noticing what a JSON parser would pass over in silence."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from agentserve.core.values import saved
from agentserve.core.values.conversion import json_pointer
from agentserve.descriptors.reading.validation import Fault


class _Object(dict[str, Any]):
    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        counts = Counter(name for name, _ in pairs) if len(self) != len(pairs) else {}
        self.repeated = [name for name, count in counts.items() if count > 1]


def parse_saved(content: bytes, what: str) -> tuple[Any, list[Fault]]:
    """The document, unwrapped if it is embedded in a string, and its repeated members. Raises `malformed`."""
    parse = functools.partial(saved.read_json, object_pairs_hook=_Object, parse_float=_number)
    document = parse(content, what)
    if isinstance(document, str) and document.lstrip("\ufeff \t\r\n").startswith("{"):
        document = parse(document.lstrip("\ufeff"), f"The document embedded in {what}")
    return document, list(_repeats(document, ()))


def _number(text: str) -> float:
    """A value too small for a double must not pass for the zero that a price may be."""
    value = float(text)
    vanished = value == 0 and text.lower().partition("e")[0].strip("-0.")
    return math.copysign(math.ulp(0), value) if vanished else value


def _repeats(value: Any, path: tuple[str | int, ...]) -> Iterator[Fault]:
    for name in value.repeated if isinstance(value, _Object) else ():
        yield Fault(json_pointer((*path, name)), "It is given twice, and readers differ on which one counts.")
    if isinstance(value, dict | list):
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _repeats(inner, (*path, step))
