"""Rate limits as users write them, such as `10/second; 5000/minute shared`, and their enforcement."""

from __future__ import annotations

import hashlib
import ipaddress
import logging
import math
import re
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from agentserve.core.calls import Call
from agentserve.core.limits import Quota, over_quota
from agentserve.core.problems import quoted, unavailable
from agentserve.storage.counters import Claim, Counters

if TYPE_CHECKING:
    from limits import RateLimitItem

_SHARED = re.compile(r"\s+shared\s*$", re.IGNORECASE)
_LARGEST = 10**15 - 1  # what a structured field can carry

log = logging.getLogger("agentserve")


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


class Limiter:
    def __init__(self, counters: Counters) -> None:
        self.failing = False
        self._counters = counters

    async def enforce(
        self, rules: Sequence[Rule], caller: object, tenant: str | None, spend: bool = True
    ) -> list[Quota]:
        """Count one use, or raise `rate-limited`. If nothing can be counted, raise `unavailable`."""
        claims = [
            Claim(rule.item, _key(rule.scope, tenant, None if rule.shared else caller)) for rule in rules
        ]
        try:
            room, usage = await self._counters.take(claims, spend)
        except Exception as error:
            if not self.failing:
                log.error("Rate limits cannot be counted, so limited calls are refused.", exc_info=error)
            self.failing = True
            raise unavailable("The server cannot count this call against its rate limits.") from None
        self.failing = False
        quotas = [
            Quota(
                rule.policy,
                rule.item.amount,
                window := rule.item.get_expiry(),
                max(rule.item.amount - used, 0),
                min(max(math.ceil(left), 1), window),
            )
            for rule, (used, left) in zip(rules, usage, strict=True)
        ]
        if room:
            return quotas
        spent = max((quota for quota in quotas if not quota.remaining), key=lambda quota: quota.reset)
        detail = f"The limit of {spent.quota} in {spent.window} s ({spent.policy}) is used up."
        raise over_quota("rate-limited", detail, quotas)


class FailedLogins:
    """The gates' `LoginGuard` for one tenant: an origin that keeps failing gets no more guesses."""

    def __init__(self, limiter: Limiter, rules: Sequence[Rule], tenant: str | None) -> None:
        self._limiter = limiter
        self._rules = rules
        self._tenant = tenant
        self._counted: weakref.WeakSet[Call] = weakref.WeakSet()  # a call may fail at several gates

    async def check(self, call: Call) -> None:
        await self._limiter.enforce(self._rules, origin_of(call), self._tenant, spend=False)

    async def failed(self, call: Call) -> None:
        if (first := call.screened or call) not in self._counted:
            self._counted.add(first)
            await self._limiter.enforce(self._rules, origin_of(call), self._tenant)


def caller_of(call: Call) -> object:
    return origin_of(call) if call.principal is None else call.principal.identity


def origin_of(call: Call) -> str:
    """Where a call came from. One IPv6 host has a whole /64 to choose from."""
    while call.parent is not None:
        call = call.parent
    peer = call.peer
    if peer.address is None:
        return call.transport if peer.uid is None else f"uid {peer.uid}"
    if ":" not in peer.address:
        return peer.address
    try:
        address = ipaddress.IPv6Address(peer.address)
    except ValueError:
        return peer.address
    return str(address.ipv4_mapped or f"{int(address) >> 64:x}/64")


def _key(scope: str, tenant: str | None, caller: object) -> str:
    """Of one size whatever a subject holds, and no name can be made to look like another's."""
    return hashlib.sha256(ascii((scope, tenant, caller)).encode()).hexdigest()[:32]
