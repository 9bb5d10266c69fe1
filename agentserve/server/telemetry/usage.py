"""Counters of the tokens and the cost that skills report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from agentserve.core.calls import Call
from agentserve.core.workflow.usage import Usage
from agentserve.server.telemetry.shared_counters import Labels, SharedCounters

if TYPE_CHECKING:
    from prometheus_client import Metric

_KINDS = ("input", "output", "cached", "reasoning")
_AMOUNTS = (*(f"{kind}_tokens" for kind in _KINDS), "cost")
_MOST_MODELS = 100


class UsageMetrics:
    """A row holds each of `_AMOUNTS`. `folder` is the one that workers share."""

    def __init__(self, folder: Path | None) -> None:
        if folder is not None:
            (folder := folder / "usage").mkdir(0o700, exist_ok=True)
        self._counters = SharedCounters(len(_AMOUNTS), folder)
        self._models: set[str] = set()

    def observe(self, call: Call, usage: Usage) -> None:
        if len(self._models) < _MOST_MODELS:  # a skill may let its caller name the model
            self._models.add(usage.model)
        names = (call.target.agent.key, call.target.id) if call.target else ("", "")
        row = self._counters.row((*names, usage.model if usage.model in self._models else "other"))
        for cell, name in enumerate(_AMOUNTS):
            row[cell] += usage.amounts[name]

    def families(self, hidden_agents: Collection[str]) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily

        totals: dict[Labels, list[float]] = defaultdict(lambda: [0.0] * len(_AMOUNTS))
        for labels, row in self._counters.of_all_workers():
            labels = ("(private)", "", "") if labels[0] in hidden_agents else labels
            totals[labels] = [sum(pair) for pair in zip(totals[labels], row, strict=True)]
        names = ["agent", "skill", "model"]
        tokens = CounterMetricFamily(
            "agentserve_tokens", "Tokens that skills report.", labels=[*names, "kind"]
        )
        cost = CounterMetricFamily("agentserve_cost", "The cost that skills report.", labels=names)
        for labels, (*counts, spent) in sorted(totals.items()):
            for kind, count in zip(_KINDS, counts, strict=True):
                tokens.add_metric([*labels, kind], count)
            cost.add_metric(labels, spent)
        yield from (tokens, cost)
