"""A task that waits, and an approval, for protocols that have a word for neither."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from agentserve.core.problems import quoted
from agentserve.core.values.decoder import reader_for
from agentserve.core.values.schemas import Schema
from agentserve.core.workflow import approvals


def is_approval(schema: Schema) -> bool:
    """Whether a question with this schema comes from `ctx.approval`."""
    return schema == reader_for(approvals.ANSWER).schema


def approval_message(question: Mapping[str, Any]) -> str:
    """For the owner of a task whose question has a scope. Its text is left out, or a model would answer it."""
    return f"Waiting for approval by another caller with the scope {question['scope']}."


def waiting_message(waiting: Mapping[str, Any]) -> str:
    """`waiting` is the member of a task as callers see it."""
    name, until = waiting["name"], waiting["until"]
    match waiting["for"]:
        case "sleep":
            return f"Sleeping until {until}."
        case "retry":
            return f"Waiting until {until} to try the step {quoted(name)} again."
        case "signal":
            return (
                f"Waiting for the signal {quoted(name)}{f', until {until} at the latest' if until else ''}."
            )
        case other:
            return f"Waiting for the {other} {name}." if name else f"Waiting for its {other}."
