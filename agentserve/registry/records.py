"""The metadata record (draft-cui-ai-agent-discovery-invocation, section 4): checked, or made from a card."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator

from agentserve.core import jsontext
from agentserve.core.checking import checked, invalid
from agentserve.core.problems import Problem, quoted
from agentserve.core.values import json_pointer
from agentserve.descriptors.descriptor import without_empty
from agentserve.descriptors.reading.profiles import Profile, member

Record: TypeAlias = dict[str, Any]

LARGEST_RECORD = 2**20
_DEEPEST_RECORD = 100
OURS = "x-agentserve"
# What the registry itself says about an entry. A publisher's own member of this name is dropped.
STANDING = "registry"


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("It is blank")
    return text


def _fit_for_a_path(text: str) -> str:
    if text in ("search", "public") or text.rpartition("/")[2] in ("", "invoke"):
        raise ValueError("An id cannot be search, public or invoke, or end in / or /invoke")
    if not text.isprintable() or text != text.strip() or {".", ".."} & set(text.split("/")):
        raise ValueError("An id has no control character, no space around it, and no . or .. segment")
    return text


def _url_or_path(text: str) -> str:
    try:
        parts = urlsplit(text)
        _ = parts.port
    except ValueError:
        raise ValueError("It is not a URL") from None
    if "@" in parts.netloc:
        raise ValueError("It is published, so it cannot hold a user name or a password")
    if not text.isprintable() or " " in text or (parts.scheme in ("https", "http") and not parts.hostname):
        raise ValueError("It is not a URL")
    return text


def _endpoint(text: str) -> str:
    if "://" not in _url_or_path(text) and not text.startswith("/"):
        raise ValueError("It should look like https://agents.example.com/invoke")
    return text


Label = Annotated[str, Field(max_length=200), AfterValidator(_not_blank)]
Labels = Annotated[list[Label], Field(max_length=200)]
Text = Annotated[str, Field(max_length=20_000)]
Place = Annotated[str, Field(min_length=1, max_length=2000), AfterValidator(_url_or_path)]


class Access(BaseModel):
    """Who may see and call an entry."""

    model_config = ConfigDict(strict=True, extra="allow")

    private: bool = False
    scopes: Labels = []
    tenant: Label | None = None


class _Operation(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    name: Label
    description: Text = ""
    endpoint: Place | None = None
    inputs: dict[str, Any] | None = None
    input_schema: dict[str, Any] | None = None
    tags: Labels = []
    scopes: Labels = []
    default: bool = False


class _Record(Access):
    id: Annotated[str, Field(min_length=1, max_length=500), AfterValidator(_fit_for_a_path)]
    name: Label
    description: Annotated[Text, AfterValidator(_not_blank)]
    endpoint: Annotated[Place, AfterValidator(_endpoint)]
    capabilities: Labels = []
    operations: list[_Operation] = Field([], max_length=1000)
    inputs: dict[str, Any] | None = None
    input_schema: dict[str, Any] | None = None
    authentication: Label | Labels | dict[str, Any] = "none"
    supported_languages: Labels = []
    tags: Labels = []
    protocols: Labels = []
    version: Label | None = None
    provider: Label | dict[str, Any] | None = None
    license: Label | None = None
    last_update: Label | None = None

    @field_validator("operations")
    @classmethod
    def _named_once(cls, operations: list[_Operation]) -> list[_Operation]:
        if len({operation.name for operation in operations}) < len(operations):
            raise ValueError("Two operations have the same name")
        return operations


def read_record(given: Any, at: str = "") -> Record:
    """The record as its publisher wrote it, without its null members. Raises a Problem."""
    if isinstance(given, dict):
        given = {name: value for name, value in given.items() if value is not None and name != STANDING}
    checked(_Record, given, "The record", at)
    if (pointer := _not_finite(given)) is not None:
        raise invalid("The record", {at + pointer: "JSON has no NaN or infinity."})
    text = jsontext.dumps(given)
    if len(text) > LARGEST_RECORD or jsontext.deeper_than(text, _DEEPEST_RECORD):
        limit = f"{LARGEST_RECORD} bytes and {_DEEPEST_RECORD} levels"
        raise Problem.of("too-large", f"The record {quoted(given['id'])} is beyond the limit of {limit}.")
    return {"capabilities": [], "authentication": "none", **given}


def is_record(document: Any) -> bool:
    """Whether a fetched document is a metadata record, and not a card of another format."""
    return bool(member(document, "endpoint", str)) and {"skills", "agent_id"}.isdisjoint(document)


def record_of(profile: Profile, document: Mapping[str, Any], entry_id: str) -> Record:
    """Unchecked. `document` is the one that the profile was read from."""
    ours, access = member(document, OURS, dict), member(document, "authentication", dict)
    offers = profile.endpoints
    schemes = list(dict.fromkeys(name for offer in offers[:1] for name in offer.auth))
    operations = [_operation(skill) for skill in profile.skills]
    record = {
        "id": entry_id,
        "name": profile.name,
        "description": profile.description or profile.name,
        "capabilities": list(profile.capabilities) or [skill["id"] for skill in profile.skills][:200],
        "operations": operations,
        "endpoint": offers[0].url if offers else profile.source,
        "authentication": _methods(document) or (schemes[0] if len(schemes) == 1 else schemes) or "none",
        "supported_languages": list(profile.languages),
        "tags": list(profile.tags),
        "protocols": list(dict.fromkeys(offer.protocol for offer in offers)),
        "version": profile.version or None,
        "provider": profile.provider or None,
        "scopes": member(access, "x-scopes", list),
        "uri": document.get("url") if profile.format.startswith("descriptor") else None,
        "status": member(document, "status", str) or None,
    }
    record |= {name: ours.get(name) for name in ("license", "certification", "last_update")}
    if len(operations) == 1:
        record |= {name: operations[0].get(name) for name in ("input_schema", "output_schema")}
    return without_empty(record)


def _methods(descriptor: Mapping[str, Any]) -> str | list[str] | None:
    """In the draft's words, where the descriptor tells which kinds of bearer token it takes."""
    names = {"jwt": "OAuth2", "api-key": "API Key", "mtls": "mTLS"}
    kinds = member(member(descriptor, "authentication", dict), "x-openapi-security", dict)
    found = [names[kind] for kind in kinds if kind in names]
    return found[0] if len(found) == 1 else found or None


def _operation(skill: Mapping[str, Any]) -> dict[str, Any]:
    ours = member(skill, OURS, dict)
    return without_empty(
        {
            "name": skill["id"],
            "description": skill["description"] or skill["name"],
            "tags": skill["tags"],
            "input_schema": member(skill, "input", dict),
            "output_schema": member(skill, "output", dict),
            "scopes": member(ours, "scopes", list),
            "streaming": skill.get("streaming") is True or None,
            "task": ours.get("task") is True or None,
            "default": ours.get("default") is True or None,
        }
    )


def _not_finite(value: Any) -> str | None:
    if isinstance(value, float):
        return None if value - value == 0 else ""
    steps = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for step, inner in steps:
        if (pointer := _not_finite(inner)) is not None:
            return json_pointer([step]) + pointer
    return None
