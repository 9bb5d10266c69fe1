"""What a skill reports having spent on a model."""

from __future__ import annotations

import math
import numbers
from decimal import Decimal
from typing import Any, NamedTuple

from agentserve.core.values import jsontext

_LONGEST_MODEL = 200
_LARGEST = 2**53


class Usage(NamedTuple):
    model: str  # empty if it was not named
    amounts: dict[str, float]  # tokens by kind, and `cost`

    @classmethod
    def of(cls, model: object, **amounts: Any) -> Usage:
        """None counts as nothing, since providers leave out what they do not measure. Raises ValueError."""
        if not isinstance(model, str | None):
            raise ValueError(f"The model of usage is its name, not {model!r}.")
        checked = {name: _amount(name, 0 if amount is None else amount) for name, amount in amounts.items()}
        return cls(jsontext.well_formed((model or "")[:_LONGEST_MODEL]), checked)


def _amount(name: str, amount: Any) -> float:
    is_cost = name == "cost"
    if isinstance(amount, numbers.Real | Decimal) and not isinstance(amount, bool):
        number = float(amount)
        if math.isfinite(number) and 0 <= number < _LARGEST and (is_cost or number.is_integer()):
            return number if is_cost else int(number)
    raise ValueError(f"{name} is a {'' if is_cost else 'whole '}number that is not negative, not {amount!r}.")
