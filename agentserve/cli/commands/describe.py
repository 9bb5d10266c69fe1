"""`agentserve describe`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from agentserve.cli import reach
from agentserve.cli.reach import print_json, printable
from agentserve.client.errors import RegistryNotFound
from agentserve.client.formats import member
from agentserve.client.resolution import Resolution
from agentserve.core.problems import Problem, quoted, suggestion

_TRAITS = {
    "readOnly": "read-only",
    "destructive": "destructive",
    "task": "task",
    "inputStream": "takes a stream",
}


def command(
    uri: reach.Uri,
    ca: reach.Ca = None,
    token: reach.Token = None,
    allow_networks: reach.AllowNetworks = None,
    allow_redirects: reach.AllowRedirects = None,
    require_signed: reach.RequireSigned = False,
    trusted_keys: reach.TrustedKeys = None,
    as_json: reach.AsJson = False,
) -> None:
    """Show an agent's skills and endpoints, or the one skill that the URI names."""
    way = reach.Reach(uri, ca, token, allow_networks)
    resolver = way.resolver(allow_redirects, require_signed=require_signed, trusted_keys=trusted_keys)

    async def work() -> None:
        async with resolver:
            resolution = await resolver.resolve(way.uri, way.headers)
        descriptor, entry = resolution.descriptor, resolution.entry
        if descriptor is None:
            raise RegistryNotFound(f"{way.uri.authority} has no registry, so there is no descriptor to show.")
        if entry is None and resolution.skill is not None:
            hint = suggestion(resolution.skill, (skill["id"] for skill in descriptor["skills"]))
            raise Problem.of("skill-not-found", f"The agent has no skill {quoted(resolution.skill)}.{hint}")
        one = entry if resolution.skill_named else None
        if as_json:
            print_json(one or descriptor)
        else:
            print(
                *map(printable, _skill_lines(one) if one else _agent_lines(resolution, descriptor)), sep="\n"
            )

    reach.run(work(), as_json)


def _agent_lines(resolution: Resolution, descriptor: Mapping[str, Any]) -> Iterator[str]:
    marks = [
        descriptor.get("status") != "active" and descriptor.get("status"),
        resolution.signed and "signed",
    ]
    yield f"{descriptor['name']} {descriptor['version']}{_bracketed(marks)}"
    yield from member(descriptor, "description", str).splitlines()
    yield ""
    transport = member(descriptor, "transport", dict)
    stated = {
        key: url for key, url in transport.items() if key != "endpoint" or url != transport.get("https")
    }
    for binding, url in (stated or dict(resolution.endpoints)).items():
        yield f"  {binding:<9} {url}"
    if schemes := member(member(descriptor, "authentication", dict), "schemes", list):
        yield f"  {'auth':<9} {', '.join(map(str, schemes))}"
    if versions := member(descriptor, "supportedVersions", dict):
        yield f"  {'also':<9} {', '.join(versions)}"
    for skill in descriptor["skills"]:
        yield ""
        yield from _skill_lines(skill)


def _skill_lines(skill: Mapping[str, Any]) -> Iterator[str]:
    schema, ours = member(skill, "input", dict), member(skill, "x-agentserve", dict)
    parameters = {
        name: kind if isinstance(kind, dict) else {}
        for name, kind in member(schema, "properties", dict).items()
    }
    shown = (
        _parameter(name, kind, name in member(schema, "required", list)) for name, kind in parameters.items()
    )
    result = (
        f" -> {'stream of ' if skill.get('streaming') else ''}{_type(skill['output'])}"
        if "output" in skill
        else ""
    )
    marks = [
        *(word for name, word in _TRAITS.items() if ours.get(name)),
        skill.get("idempotent") and not ours.get("readOnly") and "idempotent",
        skill.get("status") != "active" and skill.get("status"),
        *(f"scope {scope}" for scope in member(ours, "scopes", list)),
    ]
    yield f"{skill['id']}({', '.join(shown)}){result}{_bracketed(marks)}"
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
