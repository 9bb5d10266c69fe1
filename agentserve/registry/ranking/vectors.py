"""The rows' embeddings, in one matrix that grows."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

STORED = np.dtype("<f2")  # half the size, and no change in ranking

# What one word that only this row has takes off the distance between it and the query.
_WORD_WEIGHT = 0.15
# Unrelated texts still come this close.
_LEAST_SIMILARITY = 0.1


class Vectors:
    def __init__(self, dimensions: int) -> None:
        self._matrix = np.zeros((64, dimensions), np.float32)
        self._used = 0

    def set(self, row: int, stored: bytes | None) -> None:
        """None clears the row."""
        if row >= len(self._matrix):
            grown = np.zeros((2 * row, self._matrix.shape[1]), np.float32)
            grown[: self._used] = self._matrix[: self._used]
            self._matrix = grown
        self._matrix[row] = 0 if stored is None else np.frombuffer(stored, STORED)
        self._used = max(self._used, row + 1)

    def scores(self, query: NDArray[np.float32], lexical: Mapping[int, float]) -> NDArray[np.float32]:
        """From 0 to 1: the cosine, brought nearer to 1 by the words in common."""
        # Not `@`, whose thread pool costs more than it saves on one vector.
        cosines = np.einsum("ij,j->i", self._matrix[: self._used], query).clip(0, 1)
        scores: NDArray[np.float32] = np.where(cosines < _LEAST_SIMILARITY, 0, cosines).astype(np.float32)
        rows = np.fromiter(lexical, np.intp, len(lexical))
        words = np.fromiter(lexical.values(), np.float32, len(lexical))
        scores[rows] = 1 - (1 - cosines[rows]) * np.exp(-_WORD_WEIGHT * words)
        return scores


def best_first(scores: NDArray[np.float32]) -> NDArray[np.intp]:
    return np.argsort(-scores)[: np.count_nonzero(scores)]
