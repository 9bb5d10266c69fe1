"""Checks on the options of `@skill(...)` and `Agent(...)`."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import UTC, date, datetime, time
from typing import Any, get_args

from agentserve.core.clock import unchecked_seconds
from agentserve.core.definition.skills import Status
from agentserve.core.principals import SCOPE
from agentserve.core.problems import DefinitionError
from agentserve.core.values.encoder import to_plain

_LANGUAGE = re.compile(r"[A-Za-z]{2,8}(-[A-Za-z0-9]{1,8})*")
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:([\w.~:/?#\[\]@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})+", re.ASCII)
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:.")
_URL_ADVICE = 'a whole URL such as "https://example.com/page", with spaces and other scripts percent-encoded'
RESERVED_AGENTS = frozenset(
    {"a2a", "agents", "console", "healthz", "mcp", "metrics", "readyz", "tasks", "tenants", "ws"}
)
VERSION_SEGMENT = re.compile(r"v[0-9]+(\.[0-9]+\.[0-9]+([-+][0-9A-Za-z.+-]+)?)?")
_RESERVED_SKILL = re.compile(rf"agent\.json|agent\.proto|openapi\.json|{VERSION_SEGMENT.pattern}")
# Safe as one segment of a path and one level of a topic.
_NAME = re.compile(r"\w[\w.-]{0,127}")
_NUMBER = r"(0|[1-9][0-9]*)"
_LABELS = r"[0-9A-Za-z-]+(\.[0-9A-Za-z-]+)*"
SEMVER = re.compile(rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(-{_LABELS})?(\+{_LABELS})?")
ULID = re.compile(r"[0-9A-HJKMNP-TV-Z]{26}")
CAPABILITY_ID = re.compile(r"[a-z0-9][a-z0-9._-]*")
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
AGENT_URI = re.compile(r"agent(\+[A-Za-z0-9.-]+)?://\S+")


def check_name(kind: str, name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise DefinitionError(
            f"{name!r} cannot be used as {kind}. Use letters, digits, '_', '-' and '.', "
            "starting with a letter or a digit."
        )


def check_agent_name(name: str) -> None:
    check_name("a name", name)
    if name in RESERVED_AGENTS:
        raise DefinitionError(
            f"the server's own routes use that name. Choose another, such as '{name}-agent'."
        )


def check_skill_id(skill_id: str) -> None:
    check_name("an id (set one with id=)", skill_id)
    if _RESERVED_SKILL.fullmatch(skill_id):
        raise DefinitionError("the server's own routes use that id. Choose another with id=.")


def agent_name_from(module: str) -> str:
    """A usable agent name for a module, whose own name the user should not have to change."""
    name = re.sub(r"[^\w.-]", "-", module.rpartition(".")[2]).lstrip(".-")[:100] or "agent"
    return f"{name}-agent" if name in RESERVED_AGENTS else name


def readable(identifier: str) -> str:
    """`get_weather` and `getWeather` both become `Get weather`."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[_.-]+", " ", identifier).strip()
    return words.capitalize() or identifier


def capability_ids(skill_ids: Collection[str]) -> dict[str, str]:
    """Each skill's id as an AgentCard may write it: `getWeather` becomes `get_weather`.

    One that would clash ends in a digest of the skill's own id, so the order of the skills does not matter.
    """
    plain = {skill_id: _lower_ascii(skill_id) for skill_id in skill_ids}
    uses = Counter(plain.values())
    return {
        skill_id: name
        if name == skill_id or (name and uses[name] == 1 and not _RESERVED_SKILL.fullmatch(name))
        else f"{name or 'skill'}-{hashlib.sha256(skill_id.encode()).hexdigest()[:8]}"
        for skill_id, name in plain.items()
    }


def _lower_ascii(skill_id: str) -> str:
    if CAPABILITY_ID.fullmatch(skill_id):
        return skill_id
    letters = re.sub(r"[^A-Za-z0-9._-]", "", unicodedata.normalize("NFKD", skill_id))
    return _WORD_START.sub("_", letters).lower().strip("._-")


def version_order(version: str) -> tuple[tuple[int, ...], bool, tuple[Any, ...]]:
    """A semantic version's three numbers, whether it is a pre-release, and a key that sorts by precedence."""
    core, _, labels = version.partition("+")[0].partition("-")
    numbers = tuple(map(int, core.split(".")))
    ranked = [(0, int(label), "") if label.isdigit() else (1, 0, label) for label in labels.split(".")]
    return numbers, bool(labels), (numbers, not labels, ranked)


def sunset_time(sunset: date | str | None) -> datetime | None:
    """A date means the start of that day, and a time without an offset is UTC."""
    if sunset is None:
        return None
    moment = datetime.fromisoformat(sunset) if isinstance(sunset, str) else sunset
    if not isinstance(moment, datetime):
        moment = datetime.combine(moment, time())
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _listed(fits: Callable[[Any], object]) -> Callable[[Any], bool]:
    return lambda value: (
        isinstance(value, Sequence | set | frozenset) and not isinstance(value, str) and all(map(fits, value))
    )


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_object(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(to_plain(value), dict)


def _holds_texts(value: Any) -> bool:
    return _is_object(value) and all(map(_is_text, value.values()))


def _is_dependency(value: Any) -> bool:
    entry = {"uri": value} if isinstance(value, str) else value
    return _holds_texts(entry) and bool(AGENT_URI.fullmatch(entry["uri"]))


def _is_provider(value: Any) -> bool:
    if isinstance(value, str):
        return True
    return _is_text(value["organization"]) and ("url" not in value or bool(_URI.fullmatch(value["url"])))


def _is_authentication(value: Any) -> bool:
    urls = (
        value[name]
        for name in ("authorizationServer", "protectedResourceMetadata", "jwksUri")
        if name in value
    )
    return (
        _is_object(value) and _listed(_is_text)(value.get("schemes", ())) and all(map(_URI.fullmatch, urls))
    )


def _are_content_types(value: Any) -> bool:
    return set(value) <= {"accepts", "produces"} and all(
        map(_listed(lambda kind: "/" in kind), value.values())
    )


_RULES: dict[str, tuple[Callable[[Any], object], str]] = {
    "name": (_is_text, "a string"),
    "description": (_is_text, "a string"),
    "version": (SEMVER.fullmatch, 'a semantic version such as "1.0.0"'),
    "status": (get_args(Status).__contains__, '"active", "deprecated" or "experimental"'),
    "sunset": (sunset_time, 'a date such as "2030-01-31"'),
    "tags": (_listed(_is_text), 'a list of strings, such as ["search"]'),
    "scopes": (_listed(SCOPE.fullmatch), 'a list of scopes without spaces or quotes, such as ["read"]'),
    "signals": (
        lambda value: isinstance(value, Mapping),
        'a mapping from names to types, such as {"paid": Payment}',
    ),
    "input_schema": (_is_object, 'a JSON Schema, such as {"type": "object"}'),
    "output_schema": (_is_object, 'a JSON Schema, such as {"type": "string"}'),
    "schedulable": (lambda value: isinstance(value, bool), "True or False"),
    "on": (_is_text, 'an MQTT topic filter, such as "sensors/{room}/temperature"'),
    "resource": (_SCHEME.match, 'a URI with a scheme, or a template of one, such as "docs://{name}"'),
    "prompt": (lambda value: isinstance(value, bool), "True or False"),
    "complete": (
        lambda value: isinstance(value, Mapping) and all(map(callable, value.values())),
        'a mapping from parameters to functions, such as {"city": cities_starting_with}',
    ),
    "busy": (("queue", "reject", "interrupt").__contains__, '"queue", "reject" or "interrupt"'),
    "history": (lambda value: type(value) is int and value >= 0, "a number of messages, from 0"),
    "timeout": (
        lambda value: unchecked_seconds(value) > 0,
        "a positive number of seconds, or None for no limit",
    ),
    "concurrency": (lambda value: isinstance(value, int) and value > 0, "a positive integer"),
    "depends": (_listed(_is_dependency), 'a list of agent:// URIs, or of objects with a "uri"'),
    "examples": (_listed(_is_object), "a list of parameter objects"),
    "content_types": (_are_content_types, 'like {"accepts": ["text/plain"], "produces": ["image/png"]}'),
    "extensions": (_is_object, "a mapping that can be written as JSON"),
    "authentication": (_is_authentication, 'a mapping such as {"schemes": ["Bearer"]}, with whole URLs'),
    "url": (_URI.fullmatch, _URL_ADVICE),
    "documentation_url": (_URI.fullmatch, _URL_ADVICE),
    "environment": (_is_text, 'a string, such as "production"'),
    "supported_versions": (_holds_texts, "a mapping from versions to paths"),
    "interaction_model": (_listed(_is_text), 'a list of strings, such as ["openapi"]'),
    "provider": (_is_provider, 'a name, or like {"organization": "Acme", "url": "https://example.com"}'),
    "capabilities": (_listed(_is_text), 'a list of strings, such as ["translation"]'),
    "languages": (_listed(_LANGUAGE.fullmatch), 'a list of language tags, such as ["en", "pt-BR"]'),
    "license": (_is_text, 'a string, such as "Apache-2.0"'),
    "certification": (_is_object, "a mapping that can be written as JSON"),
    "last_update": (sunset_time, 'a date such as "2030-01-31"'),
    "agent_id": (ULID.fullmatch, "a ULID: 26 digits and capital letters, without I, L, O and U"),
    "pricing": (_is_object, 'a mapping such as {"base_cost_joules": 0.5}'),
    "metadata": (_is_object, "a mapping that can be written as JSON"),
    "goal_subscriptions": (
        _listed(lambda goal: _is_text(goal) or _is_object(goal)),
        'a list of goal ids, or of objects with a "goal_id"',
    ),
    "middleware": (_listed(callable), "a list of functions that wrap a handler"),
    "pick_skill": (callable, "a function from an A2A message to a skill id and its parameters"),
    "lifespan": (callable, "a function that yields, not the result of calling it"),
}


def check_options(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in _RULES or (value is None and name != "version"):
            continue
        fits, expected = _RULES[name]
        try:
            accepted = fits(value)
        except (TypeError, ValueError, KeyError, AttributeError):
            accepted = False
        if not accepted:
            raise DefinitionError(f"{name}={value!r} is not valid. It should be {expected}.")
