"""Ranks catalogue entries against a query. It knows text only, so no claim that an entry makes can count."""

from agentserve.registry.ranking.embedder import DEFAULT_MODEL, Embedder
from agentserve.registry.ranking.index import Index, Match, Passage
from agentserve.registry.ranking.lexical import passage_text

__all__ = ["DEFAULT_MODEL", "Embedder", "Index", "Match", "Passage", "passage_text"]
