"""Applies rules to calls."""

from __future__ import annotations

import hashlib
import ipaddress
import logging
import math
import weakref
from collections.abc import Sequence

from agentserve.core.calls import Call
from agentserve.core.limits import Quota, over_quota
from agentserve.core.problems import unavailable
from agentserve.security.rate_limits.rules import Rule
from agentserve.storage.counters import Claim, Counters

log = logging.getLogger("agentserve")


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
        if call not in self._counted:
            self._counted.add(call)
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
