"""`agentserve describe`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

import typer

from agentserve.cli import reach
from agentserve.cli.reach import print_json, printable
from agentserve.cli.sources import is_file, is_url, origin_uri, read_file
from agentserve.client.errors import RegistryNotFound
from agentserve.client.formats import Translated, member, read_descriptor
from agentserve.client.resolution import Resolution
from agentserve.core import jsontext
from agentserve.core.problems import Problem, quoted, suggestion
from agentserve.descriptors.reading.profiles import Profile, read_profile
from agentserve.descriptors.reading.recognition import TITLES

_TRAITS = {
    "readOnly": "read-only",
    "destructive": "destructive",
    "task": "task",
    "inputStream": "takes a stream",
}


def command(
    source: Annotated[
        str, typer.Argument(metavar="URI|URL|FILE", help="agent://host/agent/skill, or a document.")
    ],
    ca: reach.Ca = None,
    token: reach.Token = None,
    allow_networks: reach.AllowNetworks = None,
    allow_redirects: reach.AllowRedirects = None,
    require_signed: reach.RequireSigned = False,
    trusted_keys: reach.TrustedKeys = None,
    as_json: reach.AsJson = False,
) -> None:
    """Show an agent's skills and endpoints, or the one skill that the URI names. Reads any known format."""
    source = source.strip()
    if is_url(source) and not _names_a_document(source):
        source = f"agent+{source}"
    if is_file(source):
        if require_signed or trusted_keys:
            raise typer.BadParameter("Signatures are checked for a URL, and not for a file.")
        reach.run(_describe_file(source, as_json), as_json)
        return
    way = reach.Reach(origin_uri(source) if is_url(source) else source, ca, token, allow_networks)
    resolver = way.resolver(allow_redirects, require_signed=require_signed, trusted_keys=trusted_keys)

    async def work() -> None:
        async with resolver:
            if is_url(source):
                reading = await resolver.documents.read(source, way.headers)
                _show_document(reading.document.json, reading.profile, reading.signed, as_json)
            else:
                _show_resolution(await resolver.inspect(way.uri, way.headers), as_json)

    reach.run(work(), as_json)


def _names_a_document(url: str) -> bool:
    """Any other URL is taken for an agent's, where a GET could run its default skill."""
    path = re.split("[?#]", url)[0].split("/", 3)[3:]
    return bool(path) and (path[0].endswith(".json") or ".well-known/" in path[0])


async def _describe_file(name: str, as_json: bool) -> None:
    document = jsontext.loads(jsontext.decode_file(read_file(name), name).encode(), name)
    _show_document(document, read_profile(document, name), False, as_json)


def _show_document(document: Any, profile: Profile, signed: bool, as_json: bool) -> None:
    if profile.format == "registry":
        _show({"agents": profile.agents}, _listed_agents(profile), as_json)
    else:
        descriptor = read_descriptor(document, profile.source)
        _show(descriptor, _agent_lines(descriptor, signed, {}), as_json)


def _show_resolution(resolution: Resolution, as_json: bool) -> None:
    descriptor, entry = resolution.descriptor, resolution.entry
    if descriptor is None:
        raise RegistryNotFound(
            f"{resolution.uri.authority} has no registry, so there is no descriptor to show."
        )
    if entry is None and resolution.skill is not None:
        hint = suggestion(resolution.skill, (skill["id"] for skill in descriptor["skills"]))
        raise Problem.of("skill-not-found", f"The agent has no skill {quoted(resolution.skill)}.{hint}")
    if entry is not None and resolution.skill_named:
        _show(entry, _skill_lines(entry), as_json)
    else:
        _show(descriptor, _agent_lines(descriptor, resolution.signed, dict(resolution.endpoints)), as_json)


def _show(value: Mapping[str, Any], lines: Iterable[str], as_json: bool) -> None:
    if as_json:
        print_json(value)
    else:
        print(*map(printable, lines), sep="\n")


def _agent_lines(descriptor: Mapping[str, Any], signed: bool, found: Mapping[str, str]) -> Iterator[str]:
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
        yield from _listed_agents(profile)
        return
    yield from _offer_lines(profile) if profile else _transport_lines(descriptor, found)
    for skill in descriptor["skills"]:
        yield ""
        yield from _skill_lines(skill)


def _listed_agents(profile: Profile) -> Iterator[str]:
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
