"""The search index: BM25 alone, or with embeddings."""

from __future__ import annotations

import asyncio
import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from agentserve.registry.ranking.embedder import Embedder
from agentserve.registry.ranking.lexical import LONGEST_TEXT, Lexicon

# Without a model, one word that only this row has scores a half.
_WORD_WEIGHT = math.log(2)
_STAMP_BYTES = 16


class Passage(NamedTuple):
    skill: str | None  # None for the agent as a whole
    text: str


class Match(NamedTuple):
    entry_id: str
    score: float  # that of its best passage
    skills: list[tuple[str, float]]


class Index:
    """Every change and every scoring runs in order on one thread of its own, so it needs no lock."""

    def __init__(self, embedder: Embedder | None = None) -> None:
        self.method = "hybrid" if embedder else "lexical"
        self._embedder = embedder
        self._thread = ThreadPoolExecutor(1, "agentserve-index")
        self._embedding = asyncio.Semaphore(2)  # new entries leave threads free for queries
        self._lexicon = Lexicon()
        self._rows: dict[str, list[int]] = {}
        self._owners: list[tuple[str, str | None]] = []
        self._free_rows: list[int] = []
        if embedder is not None:
            from agentserve.registry.ranking.vectors import Vectors  # numpy comes with the extra

            self._vectors = Vectors(embedder)

    async def prepare(self, passages: Sequence[Passage]) -> bytes:
        """The vectors to store with an entry."""
        if self._embedder is None:
            return b""
        async with self._embedding:
            texts = [passage.text for passage in passages]
            return self._stamp(passages) + await asyncio.to_thread(self._vectors.embed_all, texts)

    async def put(self, entries: Sequence[tuple[str, Sequence[Passage], bytes]]) -> dict[str, bytes]:
        """Add or replace entries. Returns new vectors to store, by id, where those given will not do."""
        renewed = {
            entry_id: await self.prepare(passages)
            for entry_id, passages, vectors in entries
            if self._embedder is not None and not vectors.startswith(self._stamp(passages))
        }

        def put_all() -> None:
            for entry_id, passages, vectors in entries:
                self._put(entry_id, passages, renewed.get(entry_id, vectors)[_STAMP_BYTES:])

        await self._in_order(put_all)
        return renewed

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def remove(self, entry_id: str) -> None:
        self._thread.submit(self._remove, entry_id)

    async def search(self, query: str, accept: Callable[[str], bool], limit: int) -> list[Match]:
        """The best entries that `accept` lets through. It is asked on the index's thread, best first."""
        query = query[:LONGEST_TEXT]
        vector = await asyncio.to_thread(self._embedder.embed, query) if self._embedder else None
        matches: list[Match] = await self._in_order(self._best, query, vector, accept, limit)
        return matches

    def _in_order(self, function: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._thread.submit(function, *arguments))

    def _stamp(self, passages: Sequence[Passage]) -> bytes:
        texts = ascii([passage.text for passage in passages]).encode()
        return hashlib.sha256(self._vectors.fingerprint + texts).digest()[:_STAMP_BYTES]

    def _put(self, entry_id: str, passages: Sequence[Passage], vectors: bytes) -> None:
        self._remove(entry_id)
        rows = self._rows[entry_id] = []
        size = len(vectors) // max(len(passages), 1)
        for position, passage in enumerate(passages):
            row = self._free_rows.pop() if self._free_rows else len(self._owners)
            self._owners[row : row + 1] = [(entry_id, passage.skill)]
            rows.append(row)
            self._lexicon.add(row, passage.text)
            if self._embedder is not None:
                self._vectors.set(row, vectors[position * size : (position + 1) * size])

    def _remove(self, entry_id: str) -> None:
        for row in self._rows.pop(entry_id, ()):
            self._lexicon.remove(row)
            self._free_rows.append(row)
            if self._embedder is not None:
                self._vectors.set(row, None)

    def _best(self, query: str, vector: Any, accept: Callable[[str], bool], limit: int) -> list[Match]:
        lexical = self._lexicon.scores(query)
        if vector is None:
            order = sorted(lexical, key=lexical.__getitem__, reverse=True)
            return self._matches(
                order, lambda row: 1 - math.exp(-_WORD_WEIGHT * lexical.get(row, 0)), accept, limit
            )
        scores, best_first = self._vectors.rank(vector, lexical)
        return self._matches(best_first, lambda row: float(scores[row]), accept, limit)

    def _matches(
        self, order: Iterable[int], score: Callable[[int], float], accept: Callable[[str], bool], limit: int
    ) -> list[Match]:
        matches: list[Match] = []
        judged: set[str] = set()
        for best in order:
            if len(matches) == limit:
                break
            entry_id = self._owners[best][0]
            if entry_id not in judged and accept(entry_id):
                scored = ((self._owners[row][1], score(row)) for row in self._rows[entry_id])
                skills = [(skill, value) for skill, value in scored if skill is not None and value > 0]
                matches.append(Match(entry_id, score(best), sorted(skills, key=lambda pair: -pair[1])))
            judged.add(entry_id)
        return matches
