"""The rules for a request that is more than a JSON object of parameters: a query, a GET, another media type."""

from __future__ import annotations

import base64
from typing import Any

from agentserve.core import media
from agentserve.core.calls import Call
from agentserve.core.definition.catalog import CompiledSkill
from agentserve.core.problems import Problem, quoted
from agentserve.core.values import jsontext, saved

# Accept headers that JSON satisfies at a glance.
PLAIN_ACCEPTS = frozenset({None, "*/*", media.JSON})
# The type whose `profile` asks for a version. On a call it stands for plain JSON.
_VERSIONED = "application/agent+json"


def fit_request(call: Call, skill: CompiledSkill) -> None:
    """Leaves the call's payload as JSON parameters, and its `reply_type` chosen."""
    if call.fetch and not skill.read_only and (call.query or skill.destructive or skill.task):
        raise Problem.of(
            "method-not-allowed",
            f"Call {skill.id!r} with POST. GET is for skills that are marked read_only.",
            headers={"allow": "POST"},
        )
    if call.input_only and skill.signature.input is None:
        raise Problem.of("unsupported-media-type", f"{skill.id!r} reads no stream. Send one JSON object.")
    if call.accept is not None:
        _choose_reply_type(call, skill, call.accept)
    if call.content_type is not None:
        call.payload = jsontext.dumps(_body_as_parameter(call.payload, call.content_type, skill))
    if call.query:
        given = call.params
        pairs = [(name, text) for name, text in call.query if name not in given]
        call.payload = jsontext.dumps(skill.signature.parameters.from_text(pairs) | given)


def _choose_reply_type(call: Call, skill: CompiledSkill, accept: str) -> None:
    """Every skill can answer in JSON or as a stream of frames, whatever else it produces."""
    offered = [*skill.produces, media.JSON]
    chosen = media.negotiate(accept, [*offered, *media.STREAM_TYPES, _VERSIONED])
    if chosen is None:
        raise Problem.of(
            "not-acceptable",
            f"{skill.id!r} cannot answer in {quoted(accept)}. It produces {', '.join(offered)}.",
            produces=offered,
        )
    if chosen in skill.produces and chosen != media.JSON:
        call.reply_type = chosen


def _body_as_parameter(body: bytes, content_type: str, skill: CompiledSkill) -> dict[str, Any]:
    given = media.parse_type(content_type)
    name = skill.body_parameter
    if name is None or not any(media.parse_type(accepted).covers(given.type) for accepted in skill.accepts):
        accepts = list(dict.fromkeys([media.JSON, *skill.accepts]))
        raise Problem.of(
            "unsupported-media-type",
            f"The body's type is {quoted(given.type)}. Send {' or '.join(accepts)}.",
            headers={"accept": ", ".join(accepts)},
            accepts=accepts,
        )
    if "contentEncoding" in skill.signature.parameters.schema["properties"][name]:
        return {name: base64.b64encode(body).decode()}
    return {name: saved.read_text(body, "The body", given.parameters.get("charset"))}
