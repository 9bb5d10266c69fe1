"""Text as the ranking reads it."""

from __future__ import annotations

import re
import unicodedata
from functools import lru_cache

import snowballstemmer

LONGEST_TEXT = 2000

_JOINTS = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[_./-]+")
# Chinese and Japanese are written without spaces, so each of their characters is a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORDS = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]{{1,40}}")
_COMMON = frozenset(
    """a about am an and any are as at be been but by can could did do does for from had has have how i if in into is
    it its m me my of on or our please s should so some t than that the their them then there these they this to us was
    we were what when where which who will with would you your""".split()  # noqa: SIM905
)


def passage_text(name: str, description: str, *more: str) -> str:
    """`name` is an identifier, such as getWeather."""
    parts = [" ".join(_JOINTS.sub(" ", name).split()), description, *more]
    return ". ".join(dict.fromkeys(part.strip().rstrip(".") for part in parts if part.strip()))[:LONGEST_TEXT]


def terms(text: str) -> list[str]:
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text[:LONGEST_TEXT])).casefold()
    return [_stem(word) for word in _WORDS.findall(plain) if word not in _COMMON]


@lru_cache(maxsize=50_000)
def _stem(word: str) -> str:
    return str(snowballstemmer.stemmer("english").stemWord(word))  # a stemmer cannot be shared by threads
