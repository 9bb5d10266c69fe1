"""JSON text, read and written by the same rules everywhere.

pydantic-core reads and writes values, because it keeps integers of any size exact. orjson, which does not,
writes only our own objects around them, since it can take JSON text as a member.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import orjson
from pydantic_core import PydanticSerializationError, from_json, to_json, to_jsonable_python

from agentserve.core.problems import Problem

# The parser gives up a little beyond this, so no setting may exceed it.
DEPTH_CEILING = 190

_LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\u2028\u2029\u0085"]
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_EMPTY_PAIR = b"\x01\xff"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_NOT_SEPARATORS = bytes(set(range(256)) - set(b'[{,:"'))
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])"
    rb"|[c-fC-F][0-9a-fA-F]{2}(?<!\\u[dD][89abAB]..\\u....))"
)


def dumps(value: Any) -> bytes:
    """Compact JSON that is one line for any line splitter. A lone surrogate is written as U+FFFD."""
    try:
        return one_line(to_json(value))
    except PydanticSerializationError as error:
        if "surrogates not allowed" not in str(error):
            raise
    return one_line(to_json(_all_well_formed(value)))


def well_formed(text: str) -> str:
    """The text with U+FFFD for each lone surrogate, which UTF-8 cannot hold. Adjacent halves are joined."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def _all_well_formed(value: Any) -> Any:
    if not isinstance(value, dict | list | tuple):
        value = to_jsonable_python(value)
    if isinstance(value, dict):
        return {
            well_formed(key) if isinstance(key, str) else key: _all_well_formed(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_all_well_formed(item) for item in value]
    return well_formed(value) if isinstance(value, str) else value


def without_lone_surrogates(text: bytes) -> bytes | None:
    """JSON text with the escape of U+FFFD for that of each lone surrogate, or None if it has none.

    JavaScript writes one for a string that was cut inside an emoji. Call this only once a parse has failed.
    """
    if b"\xff" in text:  # never in UTF-8, so below it can stand for an escaped backslash
        return None
    mended, count = _LONE_SURROGATE.subn(rb"\\ufffd", text.replace(b"\\\\", b"\xff"))
    return mended.replace(b"\xff", b"\\\\") if count else None


def fragment(value: Any) -> orjson.Fragment:
    """A user's value or id as a member for `orjson.dumps`. Bytes are JSON text already."""
    return orjson.Fragment(value if type(value) is bytes else dumps(value))


def one_line(text: bytes) -> bytes:
    """Escape the characters that JSON allows in a string but some readers take for a line end."""
    if not text.isascii():
        for character, escaped in _LINE_BREAKS:
            text = text.replace(character, escaped)
    return text


def loads(text: bytes, what: str = "The message", *, exact: bool = False) -> Any:
    """Parse JSON from the wire, or raise `malformed`.

    NaN gets through here so that validation can refuse it by its pointer. A lone surrogate is read as U+FFFD,
    unless `exact`: under a signature, two different texts must not become one value.
    """
    try:
        return from_json(text)
    except ValueError as error:
        if text.startswith(codecs.BOM_UTF8):
            return loads(text[3:].lstrip(codecs.BOM_UTF8), what, exact=exact)
        if not exact and (mended := without_lone_surrogates(text)):
            return loads(mended, what, exact=True)
        raise unreadable(text, what, str(error)) from None


def object_in(text: bytes, *, exact: bool = False) -> dict[str, Any] | None:
    """None if the text is anything but a JSON object."""
    try:
        document = loads(text, exact=exact)
    except Problem:
        return None
    return document if isinstance(document, dict) else None


def unreadable(text: bytes, what: str, reason: str) -> Problem:
    """The problem for text that did not parse, naming a wrong encoding where that is the cause."""
    if is_wide(text):
        return Problem.of("malformed", f"{what} is encoded as UTF-16 or UTF-32. Send it as UTF-8.")
    try:
        text.decode()
    except UnicodeDecodeError as error:
        return Problem.of("malformed", f"{what} is not valid UTF-8 (at byte {error.start}).")
    if "recursion limit" in reason:
        return Problem.of("malformed", f"{what} is nested too deeply (max_depth).")
    return Problem.of("malformed", f"{what} is not valid JSON: {reason}.")


def deeper_than(text: bytes, limit: int) -> bool:
    """Whether JSON text nests beyond `limit`, found without parsing it."""
    if len(text) <= 2 * limit:
        return False
    marks = _outside_strings(text, _NOT_STRUCTURE).translate(_DEPTH_STEPS)
    # Dropping the innermost pairs takes off one level at most, and twice leaves little of a list of records.
    if marks.replace(_EMPTY_PAIR, b"").replace(_EMPTY_PAIR, b"").count(1) + 2 <= limit:
        return False
    return max(accumulate(memoryview(marks).cast("b")), default=0) > limit


def count_values(text: bytes) -> int:
    """About how many keys and values JSON text holds, found without parsing it."""
    return len(_outside_strings(text, _NOT_SEPARATORS))


def _outside_strings(text: bytes, unwanted: bytes) -> bytes:
    """What is left of the text without its strings and the `unwanted` bytes, which include no quote."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = text.translate(None, unwanted).replace(b'""', b"")
    return b"".join(marks.split(b'"')[::2]) if b'"' in marks else marks


def is_wide(text: bytes) -> bool:
    """Whether it begins as UTF-16 or UTF-32 does. It only serves to name the cause in a refusal."""
    return text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or 0 in text[:2]


def json_pointer(path: Iterable[str | int]) -> str:
    return "".join("/" + str(step)[:200].replace("~", "~0").replace("/", "~1") for step in path)
