"""Parses a document as people save it, noticing what a JSON parser would pass over in silence."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.core.values.conversion import json_pointer
from agentserve.descriptors.reading.validation import Fault

_CAUSES = {
    "/": "JSON has no comments",
    "#": "JSON has no comments",
    "'": "JSON takes double quotes",
    **dict.fromkeys("\u201c\u201d\u2018\u2019", "these are typographic quotes, and JSON takes plain ones"),
    "\u00a0": "this is a no-break space",
    "`": "this looks like a Markdown fence",
}
_PROTO = re.compile(r'^syntax = "proto[23]";', re.MULTILINE)


class _Object(dict[str, Any]):
    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        counts = Counter(name for name, _ in pairs) if len(self) != len(pairs) else {}
        self.repeated = [name for name, count in counts.items() if count > 1]


def parse_saved(content: bytes, what: str) -> tuple[Any, list[Fault]]:
    """The document, unwrapped if it is embedded in a string, and its repeated members. Raises `malformed`."""
    document = _parsed(jsontext.decode_file(content, what), what)
    if isinstance(document, str) and document.lstrip("\ufeff \t\r\n").startswith("{"):
        document = _parsed(document, f"The document embedded in {what}")
    return document, list(_repeats(document, ()))


def _parsed(text: str, what: str) -> Any:
    text = text.lstrip("\ufeff")
    if not text.strip():
        raise Problem.of("malformed", f"{what} is empty.")
    if text.lstrip().startswith("<"):
        raise Problem.of("malformed", f"{what} is a web page, not JSON.")
    if _PROTO.search(text):
        raise Problem.of("malformed", f"{what} is protobuf source, not JSON. Check it with protoc.")
    if jsontext.deeper_than(text.encode(errors="replace"), jsontext.DEPTH_CEILING):
        raise Problem.of("malformed", f"{what} is nested more than {jsontext.DEPTH_CEILING} deep.")
    try:
        return json.loads(text, object_pairs_hook=_Object, parse_float=_number)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise Problem.of("malformed", f"{what} is not valid JSON: {_cause(error)} ({place}).") from None
    except ValueError:
        raise Problem.of("malformed", f"{what} holds an integer that is too long to read.") from None


def _cause(error: json.JSONDecodeError) -> str:
    before, found = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 1]
    if "trailing comma" in error.msg or (before.endswith(",") and found in ("}", "]")):
        return "a comma comes before a closing bracket"
    if not found or error.msg.startswith("Unterminated"):
        return "it ends too early"
    return _CAUSES.get(found) or error.msg[0].lower() + error.msg[1:].removesuffix(" at")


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
