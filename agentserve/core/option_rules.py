"""Checks on the options of `@skill(...)` and `Agent(...)`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

from agentserve.core.definitions import AGENT_URI, SEMVER, ULID, sunset_time
from agentserve.core.problems import DefinitionError
from agentserve.core.skills import Status
from agentserve.core.values import to_plain

_SCOPE = re.compile(r"[!#-\[\]-~]+")  # RFC 6749, section 3.3
_LANGUAGE = re.compile(r"[A-Za-z]{2,8}(-[A-Za-z0-9]{1,8})*")
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:([\w.~:/?#\[\]@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})+", re.ASCII)
_URL_ADVICE = 'a whole URL such as "https://example.com/page", with spaces and other scripts percent-encoded'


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
    "scopes": (_listed(_SCOPE.fullmatch), 'a list of scopes without spaces or quotes, such as ["read"]'),
    "timeout": (lambda value: value > 0, "a positive number of seconds, or None for no limit"),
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
