"""Turns whatever ended a call into the error event that its caller may see."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable

from agentserve.core import meta
from agentserve.core.calls import Call, Event
from agentserve.core.problems import Problem, quoted
from agentserve.core.system import open_files
from agentserve.core.system.loops import nesting_advice

log = logging.getLogger("agentserve")

# For test clients and `agentserve dev`. The event must not hold the error,
# whose traceback would keep the call in memory.
observers: list[Callable[[Problem, BaseException], None]] = []


def error_event(call: Call, error: BaseException) -> Event:
    problem = _problem(call, error)
    # A copy, since a skill may raise one shared Problem for many calls.
    own = Problem.from_dict(problem.to_dict())
    own.headers = problem.headers
    if own.status in (429, 503) and "retry_after" not in own.extensions:
        asked = next((text for name, text in own.headers.items() if name.lower() == "retry-after"), None)
        own.extensions["retry_after"] = math.ceil(meta.retry_after(asked, 1))
    own.instance = problem.instance or f"urn:agentserve:request:{call.request_id}"
    for observer in observers:
        observer(own, error)
    try:
        return Event.error(own)
    except ValueError as unwritable:
        return error_event(call, unwritable)


def _problem(call: Call, error: BaseException) -> Problem:
    if isinstance(error, BaseExceptionGroup) and error.split(Problem)[1] is None:
        return _problem(call, error.exceptions[0])  # raised inside the skill's own task group
    if not isinstance(error, Problem):
        what = f"Skill {call.target}" if call.target and call.op == "call" else f"Operation {quoted(call.op)}"
        if open_files.ran_out(error):
            return open_files.shortage(f"{what} failed")
        log.error(
            "%s failed (request %s)%s",
            what,
            call.request_id,
            (advice := nesting_advice(error)) and f". {advice}",
            exc_info=error,
            extra={"request_id": call.request_id, "trace_id": meta.trace_id(call.meta)},
        )
        detail = (
            f"The server failed to handle the call. Its log has the cause under request {call.request_id}."
        )
        return Problem.of("internal", detail, request_id=call.request_id)
    if error.upstream is None:
        return error
    log.warning(
        "Skill %s called %s, which failed (request %s): %r",
        call.target,
        quoted(error.upstream),
        call.request_id,
        str(error),
    )
    return Problem.of(
        "bad-gateway",
        f"An agent that this skill relies on failed with {error.status} {error.code[:80]}.",
        upstream={"status": error.status, "code": error.code[:80]},
        request_id=call.request_id,
    )
