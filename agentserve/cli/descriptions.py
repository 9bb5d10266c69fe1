"""A descriptor as lines for people to read."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from agentserve.client.resolving.documents import Translated, member
from agentserve.descriptors.reading.profiles import Profile
from agentserve.descriptors.reading.recognition import TITLES

_TRAITS = {
    "readOnly": "read-only",
    "destructive": "destructive",
    "task": "task",
    "inputStream": "takes a stream",
}


def agent_lines(descriptor: Mapping[str, Any], signed: bool, found: Mapping[str, str]) -> Iterator[str]:
    profile = descriptor.profile if isinstance(descriptor, Translated) else None
    marks = [
        profile and TITLES[profile.format],
        descriptor.get("status") != "active" and descriptor.get("status"),
        signed and "signed",
    ]
    version = profile.version if profile else descriptor["version"]
    yield f"{descriptor['name']} {version}".rstrip() + _bracketed(marks)
    yield from member(descriptor, "description", str).splitlines()
    yield ""
    if profile is not None and profile.agents is not None:
        yield from listed_agents(profile)
        return
    yield from _offer_lines(profile) if profile else _transport_lines(descriptor, found)
    for skill in descriptor["skills"]:
        yield ""
        yield from skill_lines(skill)


def listed_agents(profile: Profile) -> Iterator[str]:
    return (f"  {name:<9} {url}" for name, url in (profile.agents or {}).items())


def _offer_lines(profile: Profile) -> Iterator[str]:
    for offer in profile.endpoints:
        yield f"  {offer.protocol:<9} {offer.url}{_bracketed([name for name in offer.auth if name != 'none'])}"
    for offer in profile.refused:
        yield f"  {offer.protocol:<9} {offer.url}  [not used: it lacks the TLS that the document came with]"


def _transport_lines(descriptor: Mapping[str, Any], found: Mapping[str, str]) -> Iterator[str]:
    transport = member(descriptor, "transport", dict)
    stated = {
        key: url for key, url in transport.items() if key != "endpoint" or url != transport.get("https")
    }
    for binding, url in (stated or found).items():
        yield f"  {binding:<9} {url}"
    if schemes := member(member(descriptor, "authentication", dict), "schemes", list):
        yield f"  {'auth':<9} {', '.join(map(str, schemes))}"
    if versions := member(descriptor, "supportedVersions", dict):
        yield f"  {'also':<9} {', '.join(versions)}"


def skill_lines(skill: Mapping[str, Any]) -> Iterator[str]:
    schema, ours = member(skill, "input", dict), member(skill, "x-agentserve", dict)
    parameters = {
        name: kind if isinstance(kind, dict) else {}
        for name, kind in member(schema, "properties", dict).items()
    }
    shown = (
        _parameter(name, kind, name in member(schema, "required", list)) for name, kind in parameters.items()
    )
    stream = "stream of " if skill.get("streaming") else ""
    if chunks := member(ours, "chunks", dict):
        stream += f"{_type(chunks.get('schema'))}, then "
    result = f" -> {stream}{_type(skill['output'])}" if "output" in skill else ""
    marks = [
        *(word for name, word in _TRAITS.items() if ours.get(name)),
        skill.get("idempotent") and not ours.get("readOnly") and "idempotent",
        skill.get("status") != "active" and skill.get("status"),
        *(f"scope {scope}" for scope in member(ours, "scopes", list)),
    ]
    yield f"{skill['id']}({', '.join(shown) if 'input' in skill else '...'}){result}{_bracketed(marks)}"
    for line in member(skill, "description", str).splitlines():
        yield f"    {line}".rstrip()
    for name, kind in parameters.items():
        if description := member(kind, "description", str):
            yield f"    {name}: {' '.join(description.split())}"


def _parameter(name: str, schema: Mapping[str, Any], required: bool) -> str:
    if "default" in schema:
        return f"{name}: {_type(schema)} = {json.dumps(schema['default'], ensure_ascii=False)}"
    return f"{name}{'' if required else '?'}: {_type(schema)}"


def _type(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "any"
    if reference := member(schema, "$ref", str):
        return str(reference.rpartition("/")[2])
    if values := [schema["const"]] if "const" in schema else member(schema, "enum", list):
        return " | ".join(json.dumps(value, ensure_ascii=False) for value in values)
    if choices := member(schema, "anyOf", list) or member(schema, "oneOf", list):
        return " | ".join(map(_type, choices))
    kind = schema.get("type", "any")
    if kind == "array":
        return f"[{_type(schema.get('items'))}]"
    if kind == "object":
        return member(schema, "title", str) or "object"
    return " | ".join(map(str, kind)) if isinstance(kind, list) else str(kind)


def _bracketed(marks: list[Any]) -> str:
    return f"  [{', '.join(map(str, filter(None, marks)))}]" if any(marks) else ""
