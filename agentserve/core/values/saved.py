"""Text and JSON as people save them. No error repeats the content, which may be a secret."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import webencodings
from pydantic_core import from_json

from agentserve.core.problems import Problem, SetupError, quoted
from agentserve.core.values import jsontext

# The bytes of white space and byte-order marks, in any encoding that JSON is saved in.
BLANK = b" \t\r\n\xef\xbb\xbf\xff\xfe\x00"

# Python's own codecs, which are not charsets of the web.
_NOT_CHARSETS = ("punycode", "idna", "unicode-escape", "raw-unicode-escape", "utf-7")
_CAUSES = {
    "/": "JSON has no comments",
    "#": "JSON has no comments",
    "'": "JSON takes double quotes",
    **dict.fromkeys("\u201c\u201d\u2018\u2019", "these are typographic quotes, and JSON takes plain ones"),
    "\u00a0": "this is a no-break space",
    "`": "this looks like a Markdown fence",
}
# By a mark anywhere in a text that does not parse.
_OTHER_FORMATS = {
    r"\A\s*\Z": "it is empty",
    r"\A\s*<": "it is a web page",
    r"(?m)^-----BEGIN": "it is PEM",
    r'(?m)^syntax = "proto[23]";': "it is protobuf source. Check it with protoc",
}


def read_text(content: bytes, what: str, charset: str | None = None) -> str:
    """Text in the charset that it is labelled with, or marked with, or else in UTF-8. Raises a Problem."""
    try:
        if charset is not None:
            if (codec := codecs.lookup(charset).name) in _NOT_CHARSETS:
                raise LookupError
            return content.decode("utf-8-sig" if codec == "utf-8" else codec)
        text: str = webencodings.decode(content, "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        raise undecodable(error, what, encoding=charset or "") from None
    except (LookupError, ValueError):
        raise Problem.of("unsupported-media-type", f"The charset {quoted(charset)} is unknown.") from None
    if "\0" in text[:2]:
        raise Problem.of(
            "malformed", f"{what} is UTF-32, or UTF-16 with no byte-order mark. Save it as UTF-8."
        )
    return text


def read_pem(content: bytes) -> str:
    """PEM is ASCII, so all else is dropped: a byte-order mark, UTF-16's zeros, the accents in a comment."""
    return content.decode("ascii", "ignore").replace("\0", "")


def read_json(content: bytes | str, what: str, *, finite: bool = False, **hooks: Callable[..., Any]) -> Any:
    """JSON in UTF-8, UTF-16 or UTF-32. Raises `malformed`, with the cause and its line.

    `finite` refuses NaN and Infinity. `hooks` are those of `json.loads`.
    """
    try:
        return json.loads(content, cls=_Strict, finite=finite, **hooks)
    except UnicodeDecodeError as error:
        raise undecodable(error, what) from None
    except json.JSONDecodeError as error:
        others = (cause for mark, cause in _OTHER_FORMATS.items() if re.search(mark, error.doc))
        cause = next(others, f"{_cause(error)} (line {error.lineno}, column {error.colno})")
    except _Unfit as error:
        cause = str(error)
    except ValueError:
        cause = "it holds an integer that is too long to read"
    raise Problem.of("malformed", f"{what} is not valid JSON: {cause}.")


def read_settings(path: Path, what: str) -> Any:
    """A settings file in JSON. Raises SetupError naming the cause. `what` starts its sentence."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) != len(pairs):
            raise SetupError(f"{what} has the same member twice in one object. Keep one.")
        return members

    try:
        return read_json(path.read_bytes(), what, object_pairs_hook=without_repeats)
    except OSError as error:
        raise SetupError(f"{what} cannot be read ({error.strerror}).") from None
    except Problem as problem:
        raise SetupError(problem.detail) from None


def undecodable(error: UnicodeDecodeError, what: str, lines_before: int = 0, encoding: str = "") -> Problem:
    line = lines_before + error.object.count(b"\n", 0, error.start) + 1
    detail = f"{what} is not valid {(encoding or error.encoding).upper()} (line {line}). Save it as UTF-8."
    return Problem.of("malformed", detail)


class _Unfit(Exception):
    pass


class _Strict(json.JSONDecoder):
    """Refuses what Python would read but the wire cannot carry, such as half of a surrogate pair."""

    def __init__(self, finite: bool, **hooks: Any) -> None:
        super().__init__(**hooks)
        self._finite = finite

    def decode(self, s: str, *_: Any) -> Any:
        text = s.lstrip("\ufeff")  # a file that has been saved twice may have two
        encoded = text.encode(errors="surrogatepass")
        if jsontext.deeper_than(encoded, jsontext.DEPTH_CEILING):
            raise _Unfit(f"it is nested more than {jsontext.DEPTH_CEILING} deep")
        document = super().decode(text)
        try:
            from_json(encoded, allow_inf_nan=not self._finite)
        except ValueError as error:
            hint = ". JSON has no NaN or Infinity" if self._finite and re.search("NaN|Infinity", text) else ""
            raise _Unfit(f"{error}{hint}") from None
        return document


def _cause(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if "trailing comma" in error.msg or (before.endswith(",") and rest.startswith(("}", "]"))):
        return "a comma comes before a closing bracket"
    if not rest or error.msg.startswith("Unterminated"):
        return "it ends too early"
    return _CAUSES.get(rest[0]) or error.msg[0].lower() + error.msg[1:].removesuffix(" at")
