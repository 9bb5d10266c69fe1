"""Limits as users write them, such as `10/second; 1000/day; 5000/minute shared`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

from agentserve.core.problems import quoted

if TYPE_CHECKING:
    from limits import RateLimitItem

_SHARED = re.compile(r"\s+shared\s*$", re.IGNORECASE)
_LARGEST = 10**15 - 1  # what a structured field can carry


class Rule(NamedTuple):
    scope: str  # whose counters these are
    policy: str  # its name in RateLimit fields
    item: RateLimitItem
    shared: bool  # by all callers, instead of each having its own


def parse_rules(text: object, kind: str, scope: str = "") -> list[Rule]:
    """Raises ValueError, whose message goes after the name of whatever holds the text."""
    from limits import parse

    rules: dict[str, Rule] = {}
    for part in re.split("[;,]", text.strip().rstrip(";")) if isinstance(text, str) else [""]:
        rate, shared = _SHARED.subn("", part)
        try:
            item = parse(rate)
        except ValueError:
            item = None
        if item is None or re.search(r"\||(/|per)\s*0+\s*[a-z]", rate, re.IGNORECASE):
            raise ValueError(
                f"{quoted(text)} is not a rate limit. Write it like '100/minute' or '10/second; 1000/day'"
            )
        if not 0 < item.amount <= _LARGEST or item.get_expiry() > 10**9:
            raise ValueError(f"the rate limit {quoted(part.strip())} is zero, or too large to mean anything")
        policy = f"{kind}{'-shared' if shared else ''}-{item.get_expiry()}s"
        if policy in rules:
            raise ValueError(f"{quoted(text)} has two rate limits for the same period. Keep one")
        rules[policy] = Rule(scope or kind, policy, item, bool(shared))
    return list(rules.values())
