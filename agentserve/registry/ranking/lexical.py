"""BM25 over rows that come and go.

bm25s would rebuild its whole index for each change, and SQLite's FTS5 gives every word of a small
catalogue a weight of nearly zero.
"""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter, defaultdict
from functools import lru_cache

import snowballstemmer

_K1, _B = 1.2, 0.75
_MOST_QUERY_TERMS = 64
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


class Lexicon:
    def __init__(self) -> None:
        self._postings: dict[str, dict[int, int]] = {}  # for each term, how often each row has it
        self._terms: dict[int, tuple[str, ...]] = {}
        self._total_length = 0

    def add(self, row: int, text: str) -> None:
        found = self._terms[row] = tuple(terms(text))
        self._total_length += len(found)
        for term, count in Counter(found).items():
            self._postings.setdefault(term, {})[row] = count

    def remove(self, row: int) -> None:
        found = self._terms.pop(row)
        self._total_length -= len(found)
        for term in set(found):
            del self._postings[term][row]
            if not self._postings[term]:
                del self._postings[term]

    def scores(self, query: str) -> dict[int, float]:
        """In units of one word that only this row has, which mean the same in a catalogue of any size."""
        scores: dict[int, float] = defaultdict(float)
        if not self._total_length:
            return scores
        rows = self._terms
        fixed, per_term = _K1 * (1 - _B), _K1 * _B * len(rows) / self._total_length
        for term in list(dict.fromkeys(terms(query)))[:_MOST_QUERY_TERMS]:
            postings = self._postings.get(term, {})
            weight = (_K1 + 1) * self._rarity(len(postings)) / self._rarity(1)
            for row, count in postings.items():
                scores[row] += weight * count / (count + fixed + per_term * len(rows[row]))
        return scores

    def _rarity(self, rows_with_term: int) -> float:
        return math.log(1 + (len(self._terms) - rows_with_term + 0.5) / (rows_with_term + 0.5))
