"""Adds up a task's usage, without counting again what a rerun reports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from agentserve.core.workflow.usage import Usage
from agentserve.tasks.attempt import Attempt
from agentserve.tasks.record import Change
from agentserve.tasks.workflow.arguments import digest

PREFIX = "usage:"
OUTSIDE_STEPS = PREFIX + "top:"
_MOST_MODELS = 32


class UsageCounter:
    """An entry holds how many times one step has reported the same figures. `stored` are those entries."""

    def __init__(self, attempt: Attempt, stored: Mapping[str, bytes]) -> None:
        self._attempt = attempt
        self._stored = stored
        self._reported: Counter[str] = Counter()

    def add(self, usage: Usage, step: str | None) -> bool:
        """False if an earlier attempt has counted it. `step` is the name of the record that it is reported in."""
        name = (OUTSIDE_STEPS if step is None else PREFIX) + digest([step, usage.model, usage.amounts])
        self._reported[name] = count = self._reported[name] + 1
        if count <= int(self._stored.get(name, 0)):
            return False

        def edit(change: Change) -> None:
            change.entries[name] = b"%d" % count
            change.task.usage = _with(change.task.usage or {}, usage)

        self._attempt.post(edit)
        return True


def _with(totals: Mapping[str, Any], usage: Usage) -> dict[str, Any]:
    models = dict(totals.get("models", {}))
    if usage.model and (usage.model in models or len(models) < _MOST_MODELS):
        models[usage.model] = _sum(models.get(usage.model, {}), usage.amounts)
    return {**_sum(totals, usage.amounts), "models": models}


def _sum(totals: Mapping[str, Any], amounts: Mapping[str, float]) -> dict[str, float]:
    """In decimal, so that costs of 0.1 and 0.2 make 0.3."""
    return {
        name: type(amount)(Decimal(repr(totals.get(name, 0))) + Decimal(repr(amount)))
        for name, amount in amounts.items()
    }
