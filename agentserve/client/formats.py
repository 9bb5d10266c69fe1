"""Reads a fetched document as a descriptor. Another format needs only a function in `READERS`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from agentserve.client.errors import FetchFailed

Descriptor = Mapping[str, Any]
# Takes the document and where it came from. Returns it in the draft's shape (`name`, `version`, `skills`
# and perhaps `transport`), or None if it is not of this reader's format.
Reader = Callable[[Mapping[str, Any], str], Descriptor | None]


def _agent_descriptor(document: Mapping[str, Any], source: str) -> Descriptor | None:
    return document if "skills" in document else None


def _first_draft(document: Mapping[str, Any], source: str) -> Descriptor | None:
    """Draft -01 lists `capabilities` by name, and its endpoints under `endpoints`."""
    listed = document.get("capabilities")
    if not isinstance(listed, list):
        return None
    skills = [{"id": entry.get("name"), **entry} if isinstance(entry, dict) else entry for entry in listed]
    return {"transport": document.get("endpoints"), **document, "skills": skills}


READERS: list[Reader] = [_agent_descriptor, _first_draft]


def read_descriptor(document: Any, source: str) -> Descriptor:
    """Checks what resolving relies on, and no more. Raises FetchFailed."""
    if not isinstance(document, Mapping):
        raise _unfit(source, "it is not a JSON object")
    descriptor = next(filter(None, (reader(document, source) for reader in READERS)), None)
    if descriptor is None:
        raise _unfit(source, "it has no `skills`")
    for member in ("name", "version"):
        if not isinstance(descriptor.get(member), str) or not descriptor[member]:
            raise _unfit(source, f"its `{member}` is missing or is not text")
    skills = descriptor["skills"]
    if not isinstance(skills, list):
        raise _unfit(source, "its `skills` is not a list")
    for position, skill in enumerate(skills):
        if not isinstance(skill, Mapping) or not isinstance(skill.get("id"), str):
            raise _unfit(source, f"/skills/{position} has no `id`")
    if not isinstance(descriptor.get("transport") or {}, Mapping):
        raise _unfit(source, "its `transport` is not an object")
    return descriptor


def skill_entry(descriptor: Descriptor, skill: str | None) -> Mapping[str, Any] | None:
    """The entry of the skill named, or with None of the default skill."""
    skills: list[Mapping[str, Any]] = descriptor["skills"]
    if skill is not None:
        return next((entry for entry in skills if entry["id"] == skill), None)
    marked = (entry for entry in skills if member(entry, "x-agentserve", dict).get("default"))
    return skills[0] if len(skills) == 1 else next(marked, None)


def member(document: Mapping[str, Any], name: str, kind: type) -> Any:
    """An optional member, or an empty one where it is missing or of another type."""
    value = document.get(name)
    return value if isinstance(value, kind) else kind()


def _unfit(source: str, fault: str) -> FetchFailed:
    return FetchFailed(f"{source} is not an agent descriptor: {fault}.", url=source, reason="content")
