"""A task that waits, an approval and a typed answer, for protocols that have no word for them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from agentserve.core.problems import Problem, quoted
from agentserve.core.values import jsontext
from agentserve.core.values.decoder import reader_for
from agentserve.core.values.schemas import Schema, admitted_types
from agentserve.core.workflow import approvals

# A note follows punctuation, so that "no problem" is not a no.
_VERDICT = re.compile(
    r"(?:(?P<yes>yes|true|approved?)|no|false|den(?:y|ied)|reject(?:ed)?)(?: *[,.:;!\n]\s*(?P<note>.*))?",
    re.IGNORECASE | re.DOTALL,
)


def is_approval(schema: Schema) -> bool:
    """Whether a question with this schema comes from `ctx.approval`."""
    return schema == reader_for(approvals.ANSWER).schema


def verdict_in(text: str) -> dict[str, Any] | None:
    """As the answer to an approval, if it is plainly a yes or a no."""
    words = _VERDICT.fullmatch(text.strip())
    return {"approved": words["yes"] is not None, "note": words["note"] or None} if words else None


def answer_in_text(text: str, schema: Schema) -> Any:
    """What a person who types it means. Anything else is left as it is, to be refused."""
    types = admitted_types(schema, schema)
    if "string" in types:
        return text
    if "boolean" in types and (verdict := verdict_in(text)):
        return verdict if is_approval(schema) else verdict["approved"]
    return json_or_text(text)


def json_or_text(text: str) -> Any:
    with contextlib.suppress(Problem):
        return jsontext.loads(text.encode())
    return text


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
