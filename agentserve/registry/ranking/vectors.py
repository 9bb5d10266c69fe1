"""The rows' embeddings, in one matrix that grows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from agentserve.registry.ranking.embedder import Embedder

STORED = np.dtype("<f2")  # half the size, and no change in ranking

# What one word that only this row has takes off the distance between it and the query.
_WORD_WEIGHT = 0.08
# Unrelated texts still come this close.
_LEAST_SIMILARITY = 0.1
# A query is a request, and comes closer to a description that is worded as one.
_FRAME = "Can you help me? {}."
# Of a whole text, its description and its name. A name is as often a brand as a description.
_VIEW_WEIGHTS = (1, 1, 0.3)
# So many of the best rows are also compared with each token of the query.
_RESCORED = 50


class Vectors:
    def __init__(self, embedder: Embedder) -> None:
        # Stored vectors that were made in any other way are made again.
        self.fingerprint = embedder.fingerprint + repr((_FRAME, _VIEW_WEIGHTS)).encode()
        self._embed = embedder.embed
        self._matrix = np.zeros((64, embedder.dimensions), np.float32)
        self._used = 0

    def embed_all(self, texts: Iterable[str]) -> bytes:
        stored = []
        for text in texts:
            name, _, description = text.partition(". ")
            views = zip([text, description, name], _VIEW_WEIGHTS, strict=True) if description else [(text, 1)]
            total = np.sum([weight * self._embed(_FRAME.format(view))[0] for view, weight in views], axis=0)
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
        """Each row's similarity, brought nearer to 1 by the words in common; and the rows above 0, best first.

        `query` is as `Embedder.embed` gives it.
        """
        # Not `@`, whose thread pool costs more than it saves on so few vectors.
        cosines = np.einsum("ij,j->i", self._matrix[: self._used], query[0]).clip(0, 1)
        words = np.zeros_like(cosines)
        words[np.fromiter(lexical, np.intp, len(lexical))] = np.fromiter(lexical.values(), np.float32)
        remaining = np.exp(-_WORD_WEIGHT * words)
        scores = (1 - (1 - cosines) * remaining) * ((cosines >= _LEAST_SIMILARITY) | (words > 0))
        order = np.argsort(-scores)[: np.count_nonzero(scores)]
        # A long query's vector blurs the one word that matters. No score falls, so these stay ahead of the rest.
        best = order[:_RESCORED]
        nearest = np.einsum("ij,kj->ik", self._matrix[best], query).max(axis=1).clip(0, 1)
        scores[best] += (nearest - cosines[best]) / 2 * remaining[best]
        order[:_RESCORED] = best[np.argsort(-scores[best], kind="stable")]
        return scores, order
