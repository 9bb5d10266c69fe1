"""What the gateway's ways of calling an agent have in common."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from agentserve.client.errors import ResolutionError
from agentserve.client.messages import Unreachable, Update
from agentserve.client.outbound import MOST_HOPS
from agentserve.core.calls import Call
from agentserve.core.meta import CHAIN
from agentserve.core.problems import Problem, quoted
from agentserve.registry.catalogue.entries import CatalogueEntry
from agentserve.registry.catalogue.records import Record
from agentserve.registry.catalogue.routing import Route
from agentserve.security.rate_limits import caller_of

log = logging.getLogger("agentserve")

# Nothing else of a caller's reaches an agent: no credential, no cookie, no webhook.
_CARRIED = ("traceparent", "tracestate", "baggage", "prefer")


@dataclass(frozen=True, slots=True)
class Callee:
    entry: CatalogueEntry
    record: Record
    route: Route
    # Whose credentials apply. A stranger's document that names another origin gets none.
    owner: tuple[str, ...]
    operation: Mapping[str, Any] | None = None  # the one of its record that is invoked


class Upstream(Protocol):
    def invoke(
        self, callee: Callee, params: dict[str, Any], meta: dict[str, str]
    ) -> AsyncGenerator[Update, None]:
        """Events up to a `result`, an `accepted` with a task, or a `deferred` that gives no way to follow it."""

    def operate(self, callee: Callee, op: str, operands: dict[str, Any]) -> AsyncGenerator[Update, None]:
        """A task operation, on a task that `invoke` gave."""


def carried_meta(call: Call) -> dict[str, str]:
    """Raises `loop-detected` when gateways have passed the call round too often."""
    meta = {
        name: text
        for name in _CARRIED
        if (text := call.meta.get(name)) and text.isascii() and text.isprintable()
    }
    if key := call.meta.get("idempotency-key"):  # the agent takes all our callers for one
        meta["idempotency-key"] = hashlib.sha256(ascii((caller_of(call), key)).encode()).hexdigest()
    marks = [mark[:16] for mark in call.meta.get(CHAIN, "").split(",") if mark.isalnum() and mark.isascii()]
    if len(marks) >= MOST_HOPS:
        raise Problem(
            508, f"The call has gone {MOST_HOPS} hops, which is taken for a loop.", code="loop-detected"
        )
    return meta | {CHAIN: ",".join([*marks, "gateway"])}


def passed_on(problem: Problem, entry_id: str) -> Problem:
    """The agent's own refusal as it is, and any failure to serve as 502 or 504."""
    ours = isinstance(problem, Unreachable | ResolutionError)
    unwelcome = problem.status in (401, 407) or "challenge" in problem.extensions
    lost = problem.code in ("agent-not-found", "cancelled")
    if not (ours or unwelcome or lost) and (problem.status < 500 or problem.status == 503):
        copy = Problem.from_dict(problem.to_dict())
        copy.headers = {name: text for name, text in problem.headers.items() if name.lower() == "retry-after"}
        return copy
    log.warning("The gateway's call to %s failed: %r", quoted(entry_id), str(problem))
    agent = f"The agent {quoted(entry_id)}"
    upstream = {} if ours else {"upstream": {"status": problem.status, "code": problem.code[:80]}}
    if problem.status == 504:
        return Problem.of("timeout", f"{agent} did not answer in time.", **upstream)
    if ours:  # its own words would tell of the registry's network
        sent = isinstance(problem, Unreachable) and problem.sent
        detail = "broke off, and the call may have run" if sent else "cannot be reached"
    elif unwelcome:
        detail = "did not accept the gateway's credentials (--gateway-credentials)"
    else:
        detail = f"failed with {problem.status} {problem.code[:80]}"
    return Problem.of("bad-gateway", f"{agent} {detail}.", **upstream)
