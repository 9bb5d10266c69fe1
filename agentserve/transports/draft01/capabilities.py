"""Draft -01's members of a descriptor: how each capability behaves, and how state is named."""

from __future__ import annotations

from typing import Any

from agentserve.core.definition.catalog import CompiledAgent, CompiledSkill
from agentserve.core.meta import CONVERSATION
from agentserve.core.problems import DefinitionError, quoted
from agentserve.descriptors.addresses import Addresses
from agentserve.descriptors.descriptor import without_empty

_FLAGS = ("isDeterministic", "requiresContext", "memoryEnabled", "confidenceEstimation")
_LEVELS = {
    "expectedOutputVariability": ("none", "low", "medium", "high"),
    "responseLatency": ("low", "medium", "high"),
}
_CONVENTIONS: dict[str, dict[str, Any]] = {
    "state": {
        "session": {"meta": "x-session-id", "parameter": "session_id", "lifetime": "chosen by the caller"},
        "task": {"member": "taskId", "header": "x-task-id", "poll": "/tasks/{taskId}"},
    },
    "errors": {"format": "RFC 9457", "frames": "the members of an error event", "jsonrpc": "error.data"},
}


def behaviour(skill: CompiledSkill) -> dict[str, Any]:
    """What the skill's `extensions` say of how it behaves. Raises DefinitionError for a wrong value."""
    given = skill.options.get("extensions", {})
    stated = {name: given[name] for name in (*_FLAGS, *_LEVELS) if name in given}
    for name, value in stated.items():
        if value not in _LEVELS[name] if name in _LEVELS else type(value) is not bool:
            choices = ", ".join(map(repr, _LEVELS.get(name, (True, False))))
            raise DefinitionError(
                f"Skill {skill.id!r} of agent {skill.agent.name!r}: "
                f"the extension {name} is one of {choices}, not {quoted(value)}."
            )
    implied = {"responseLatency": "high" if skill.task else None, "memoryEnabled": skill.stateful or None}
    return without_empty(implied) | stated


def add_capabilities(
    retention: float, document: dict[str, Any], agent: CompiledAgent, addresses: Addresses
) -> None:
    """The schemas stay in `skills` alone, since repeating them would double the document.

    `retention` is that of a conversation.
    """
    for entry, skill in zip(document["capabilities"], agent.skills.values(), strict=True):
        formats = {"inputFormat": list(skill.accepts), "outputFormat": list(skill.produces)}
        entry |= behaviour(skill) | without_empty(
            {
                "tags": list(skill.options.get("tags", ())),
                "streaming": skill.signature.streams or None,
                "deprecated": skill.options.get("status") == "deprecated" or None,
                "contentTypes": without_empty(formats),
            }
        )
    conventions = _CONVENTIONS
    if any(skill.stateful for skill in agent.skills.values()):
        conversation = {
            "meta": CONVERSATION,
            "default": "the session's id, or else a new one that the reply gives",
            "retention": retention,
            "lifetime": "until it is deleted, or `retention` seconds after its last turn",
            "path": "/-/conversations/{id}",
        }
        conventions = conventions | {"state": conventions["state"] | {"conversation": conversation}}
    document["x-agentserve"] = conventions | document.get("x-agentserve", {})
