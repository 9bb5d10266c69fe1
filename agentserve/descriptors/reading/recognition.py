"""Tells the formats apart by their content, since static hosts seldom give the right media type."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from agentserve.core.problems import Problem
from agentserve.core.values import jsontext

Format: TypeAlias = Literal["registry", "descriptor", "descriptor-01", "agentcard", "ax", "a2a"]
# The others are published beside those, and can be validated, but give no agent's profile.
Kind: TypeAlias = Literal[Format, "openapi", "jwks", "jws", "resource-metadata"]

TITLES: dict[Kind, str] = {
    "registry": "agents.json registry",
    "descriptor": "agent:// descriptor (draft -03)",
    "descriptor-01": "agent:// descriptor (draft -01)",
    "agentcard": "AgentCard",
    "ax": "AX document",
    "a2a": "A2A agent card",
    "openapi": "OpenAPI 3.1 document",
    "jwks": "JSON Web Key Set",
    "jws": "detached signature (JWS)",
    "resource-metadata": "OAuth protected resource metadata document",
}
COMPANION_MARKS: dict[Kind, str] = {
    "openapi": "openapi",
    "jwks": "keys",
    "jws": "protected",
    "resource-metadata": "resource",
}
_ONLY_IN_DESCRIPTORS = {"transport", "conformanceLevel"}
_ONLY_IN_A2A = {"supportedInterfaces", "protocolVersion", "preferredTransport", "defaultInputModes"}


def unwrapped(document: Any) -> Any:
    """The object in an AgentCard's embedded-string form. Anything else is returned as it is."""
    if isinstance(document, str) and document.lstrip("\ufeff \t\r\n").startswith("{"):
        return jsontext.loads(document.encode(errors="replace"), "The embedded document")
    return document


def recognise(document: Any) -> Format | None:
    """A document with faults is still recognised, as long as some mark of its format is left."""
    try:
        document = unwrapped(document)
    except Problem:
        return None
    if not isinstance(document, Mapping):
        return None
    listed = document.get("capabilities")
    if "agent_id" in document and isinstance(document.get("endpoint"), Mapping):
        return "agentcard"
    if "record_type" in document or (isinstance(document.get("agent"), Mapping) and "name" not in document):
        return "ax"
    if "skills" in document and not _ONLY_IN_DESCRIPTORS.isdisjoint(document):
        return "descriptor"
    if "skills" not in document and ("agent_id" in document or isinstance(document.get("endpoint"), Mapping)):
        return "agentcard"
    if isinstance(listed, list):
        if _each_has(document.get("skills"), "id", "name", "description") and "endpoints" not in document:
            return "descriptor"
        return "agentcard" if _each_has(listed, "id") and not _each_has(listed, "name") else "descriptor-01"
    if not _ONLY_IN_A2A.isdisjoint(document) or (isinstance(listed, Mapping) and "skills" in document):
        return "a2a"
    if "agents" in document and "skills" not in document:
        return "registry"
    return None if {"skills", *_ONLY_IN_DESCRIPTORS}.isdisjoint(document) else "descriptor"


def kind_of(document: Any) -> Kind | None:
    """As `recognise`, and also the documents that only accompany an agent's description."""
    members = document if isinstance(document, Mapping) else ()
    return recognise(document) or next(
        (kind for kind, mark in COMPANION_MARKS.items() if mark in members), None
    )


def _each_has(entries: Any, *names: str) -> bool:
    return (
        isinstance(entries, list)
        and bool(entries)
        and all(isinstance(entry, Mapping) and entry.keys() >= set(names) for entry in entries)
    )
