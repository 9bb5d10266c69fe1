"""The rows' embeddings, in one matrix that grows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from agentserve.registry.ranking.embedder import Embedder

STORED = np.dtype("<f2")  # half the size, and no change in ranking

# What one word that only this row has takes off the distance between it and the query.
_WORD_WEIGHT = 0.15
# Unrelated texts still come this close.
_LEAST_SIMILARITY = 0.1


class Vectors:
    def __init__(self, embedder: Embedder) -> None:
        self._embed = embedder.embed
        self._matrix = np.zeros((64, embedder.dimensions), np.float32)
        self._used = 0

    def embed_all(self, texts: Iterable[str]) -> bytes:
        """A text is read with its name and without, since a name is as often a brand as a description."""
        stored = []
        for text in texts:
            views = filter(None, [text, text.partition(". ")[2]])
            total = np.sum([self._embed(f"{view}.") for view in views] or [self._embed("")], axis=0)
            stored.append((total / (np.linalg.norm(total) or 1)).astype(STORED).tobytes())
        return b"".join(stored)

    def set(self, row: int, stored: bytes | None) -> None:
        """None clears the row."""
        if row >= len(self._matrix):
            grown = np.zeros((2 * row, self._matrix.shape[1]), np.float32)
            grown[: self._used] = self._matrix[: self._used]
            self._matrix = grown
        self._matrix[row] = 0 if stored is None else np.frombuffer(stored, STORED)
        self._used = max(self._used, row + 1)

    def rank(
        self, query: NDArray[np.float32], lexical: Mapping[int, float]
    ) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
        """Each row's cosine, brought nearer to 1 by the words in common; and the rows above 0, best first."""
        # Not `@`, whose thread pool costs more than it saves on one vector.
        cosines = np.einsum("ij,j->i", self._matrix[: self._used], query).clip(0, 1)
        scores: NDArray[np.float32] = np.where(cosines < _LEAST_SIMILARITY, 0, cosines).astype(np.float32)
        rows = np.fromiter(lexical, np.intp, len(lexical))
        words = np.fromiter(lexical.values(), np.float32, len(lexical))
        scores[rows] = 1 - (1 - cosines[rows]) * np.exp(-_WORD_WEIGHT * words)
        return scores, np.argsort(-scores)[: np.count_nonzero(scores)]
