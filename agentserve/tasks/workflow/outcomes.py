"""Puts an activity's result or exception in its record, and takes it out again."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any

from agentserve.core.definition import callables
from agentserve.core.ports import Activity
from agentserve.core.problems import Problem, quoted
from agentserve.core.threads import Outcome
from agentserve.tasks.workflow.recording import exceptions, snapshots
from agentserve.tasks.workflow.records import StepRecord

log = logging.getLogger("agentserve")


class Unrecordable(Problem, TypeError):
    """A step's result would not come back whole. The message is ours, so the caller may see it."""


def write(record: StepRecord, activity: Activity, outcome: Outcome) -> Outcome:
    """Returns what the skill gets, which is an error if the result cannot be recorded."""
    value, error = outcome
    if error is None:
        try:
            record.outcome = snapshots.freeze(value, lambda loss: _warn(record.label, loss))
        except TypeError as reason:
            detail = f"The result of step {quoted(record.label)} cannot be recorded. {reason}"
            log.error("%s", detail)
            value, error = None, Unrecordable.of("internal", detail)
    if error is not None:
        record.outcome = exceptions.freeze(error)
    record.status = "succeeded" if error is None else "failed"
    record.declared = _declared(activity.function)
    return value, error


def read(record: StepRecord, activity: Activity) -> Outcome:
    """Raises `conflict` if the code has changed so that the record no longer fits."""
    try:
        if record.status == "failed":
            return None, exceptions.thaw(record.outcome)
        if len(kinds := {record.declared, _declared(activity.function)}) > 1 and None not in kinds:
            raise TypeError("it now returns another type")
        return snapshots.thaw(record.outcome), None
    except (LookupError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        step = quoted(activity.step.name)
        detail = f"The skill changed while the task ran: step {step} no longer fits its record ({reason})."
        raise Problem.of("conflict", f"{detail} Submit the task again.") from None


def _declared(function: Callable[..., Any] | None) -> str | None:
    """The declared type's name shows a later deploy whether the step still returns the same thing."""
    if function is None:
        return None
    *_, written = callables.layers(function)
    declared = getattr(written, "__annotations__", {}).get("return")
    name = declared if isinstance(declared, str) else getattr(declared, "__name__", None)
    return name if name in ("str", "int", "float", "bool", "bytes") else declared and "structure"


@functools.lru_cache(maxsize=1000)
def warn_once(message: str) -> None:
    """A step may run many times a second."""
    log.warning("%s", message)


def _warn(label: str, loss: str) -> None:
    warn_once(f"A rerun will not get the result of step {quoted(label)} back whole. {loss}")
