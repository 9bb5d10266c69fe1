"""BM25 over rows that come and go.

bm25s would rebuild its whole index for each change, and SQLite's FTS5 gives every word of a small
catalogue a weight of nearly zero.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict

from agentserve.registry.ranking.words import terms

_K1, _B = 1.2, 0.75
_MOST_QUERY_TERMS = 64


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
