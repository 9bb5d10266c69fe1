"""A request's options: those that its skill is given, and those that cannot be honoured."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from agentserve.bridges.chat.openai.errors import unsupported
from agentserve.core.definition.catalog import CompiledSkill
from agentserve.core.values.schemas import admitted_types

_LOGPROBS = "an agent has no log probabilities."
_AUDIO = "an agent's reply is not spoken."
_FORCED = "the agent chooses and runs its own tools. Send auto or none."
# Each with a test of the values that ask for nothing special, and why the others are refused.
_LIMITED: Mapping[str, tuple[Callable[[Any], bool], str]] = {
    "n": (lambda value: value == 1, "an agent gives one reply. Send a request for each."),
    "logprobs": (lambda value: not value, _LOGPROBS),
    "top_logprobs": (lambda value: not value, _LOGPROBS),
    "include": (lambda value: "logprobs" not in str(value), _LOGPROBS),
    "audio": (lambda value: not value, _AUDIO),
    "modalities": (lambda value: "audio" not in str(value), _AUDIO),
    "tool_choice": (lambda value: value in ("auto", "none"), _FORCED),
    "function_call": (lambda value: value in ("auto", "none"), _FORCED),
    "web_search_options": (lambda value: False, "the agent chooses and runs its own tools."),
    "moderation": (lambda value: not value, "this server runs no moderation model."),
    "prompt": (lambda value: False, "this server has no stored prompts. Send instructions."),
}
# These speak to the bridge, so a skill's parameter of the same name is something else.
_OURS = frozenset(
    {"model", "messages", "input", "instructions", "stream", "stream_options", "store", "background"}
    | {"conversation", "previous_response_id", "text", "reasoning", *_LIMITED}
)
_MOST_TOKENS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


def refuse_unsupported(body: Mapping[str, Any]) -> None:
    for name, (is_plain, reason) in _LIMITED.items():
        if body.get(name) is not None and not is_plain(body[name]):
            raise unsupported(name, reason)


def parameters_for(skill: CompiledSkill, body: Mapping[str, Any]) -> dict[str, Any]:
    """The members that the skill declares, by Chat Completions' names. Raises for a format that it does not."""
    given = {name: value for name, value in body.items() if name not in _OURS}
    given |= dict.fromkeys(_MOST_TOKENS, next((body[name] for name in _MOST_TOKENS if name in body), None))
    text, reasoning = _members(body.get("text")), _members(body.get("reasoning"))
    nested = {
        "reasoning_effort": reasoning.get("effort"),
        "verbosity": text.get("verbosity"),
        "response_format": _as_response_format(text.get("format")),
    }
    given |= {name: value for name, value in nested.items() if value is not None}
    declared = skill.signature.parameters
    if given.get("response_format") not in (None, {"type": "text"}) and "response_format" not in declared:
        raise unsupported(
            "text.format" if nested["response_format"] else "response_format",
            f"the skill {skill} has no parameter named response_format.",
        )
    stops = admitted_types(declared.schema["properties"].get("stop", {}), declared.schema)
    if isinstance(given.get("stop"), str) and "string" not in stops:
        given["stop"] = [given["stop"]]
    return {
        name: value
        for name, value in given.items()
        if value is not None and name in declared and name != skill.signature.message_name
    }


def _members(given: Any) -> dict[str, Any]:
    return given if isinstance(given, dict) else {}


def _as_response_format(given: Any) -> Any:
    if isinstance(given, dict) and given.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": {name: given[name] for name in given if name != "type"}}
    return given
