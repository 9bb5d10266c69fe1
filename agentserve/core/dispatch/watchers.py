"""Shares `max_watchers` among callers."""

from __future__ import annotations

from agentserve.core.calls import Call
from agentserve.core.limits import Limits
from agentserve.core.principals import ANONYMOUS, owner_of


class Watchers:
    """One caller may have every place while nobody else wants one. Anonymous callers count as one."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._owners: dict[Call, str] = {}
        self._held: dict[str, dict[Call, None]] = {}  # each owner's, oldest first

    def add(self, call: Call) -> None:
        """At the limit, ends the newest watch of an owner that has more than this one will, or raises 503."""
        owner = owner_of(call.principal)
        if len(self._owners) >= self._limits.watchers:
            most = {} if owner == ANONYMOUS else max(self._held.values(), key=len)
            if len(most) <= len(self._held.get(owner, ())) + 1:
                raise self._limits.full("watcher")
            newest = next(reversed(most))
            self.discard(newest)
            newest.cancel(self._limits.full("watcher"))
        self._owners[call] = owner
        self._held.setdefault(owner, {})[call] = None

    def discard(self, call: Call) -> None:
        if (owner := self._owners.pop(call, None)) is not None:
            del self._held[owner][call]
            if not self._held[owner]:
                del self._held[owner]
