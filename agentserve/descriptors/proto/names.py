"""Protobuf's names and numbers for an agent's own.

Whatever travels (a package, a method, a number) follows from one name alone, so it is the same on every
replica and cannot change when something else is added.
"""

from __future__ import annotations

import hashlib
import re
import unicodedata

from agentserve.core.definition.catalog import CompiledAgent

_FIRST_FIELD, _LAST_FIELD = 20_000, 2**29 - 1  # protobuf keeps 19,000 to 19,999 for itself
_LAST_ENUM_VALUE = 2**31 - 1
_PYTHON_CONSTANTS = ("none", "true", "false")  # capitalised, they would break a generated Python client


def package_of(agent: CompiledAgent, exact: bool = False) -> str:
    """Names the major version, unless a newer one of that major is served or `exact` is asked for."""
    tenant = agent.definition.tenant
    owner = f"tenants.{_segment(tenant)}" if tenant else "agents"
    version = agent.definition.version if exact else agent.pinned_path.rpartition("/v")[2]
    numbers = re.split("[-+]", version)[0]
    label = "" if numbers == version else f"_{_tag(version)}"
    return f"{owner}.{_segment(agent.name)}.v{numbers.replace('.', '_')}{label}"


def service_of(agent: CompiledAgent) -> str:
    return type_name(agent.name, "Agent")


def file_of(package: str) -> str:
    return package.replace(".", "/") + "/agent.proto"


def method_of(skill_id: str) -> str:
    """Each style of id has a style of method name to itself, so no two ids get the same one."""
    if re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", skill_id) and skill_id not in _PYTHON_CONSTANTS:
        return re.sub(r"(?:^|_)([a-z])", lambda match: match[1].upper(), skill_id)
    if re.fullmatch(r"[a-z][a-z0-9]*(-[a-z][a-z0-9]*)+", skill_id):
        return "_".join(word.capitalize() for word in skill_id.split("-"))
    if re.fullmatch(r"[a-z][a-z0-9]*[A-Z][A-Za-z0-9]*", skill_id):
        return skill_id
    return f"{type_name(skill_id, 'Skill')}__{_tag(skill_id)}"


def field_number(name: str) -> int:
    return _FIRST_FIELD + int(_tag(name, 16), 16) % (_LAST_FIELD - _FIRST_FIELD + 1)


def enum_number(value: str) -> int:
    return 1 + int(_tag(value, 16), 16) % _LAST_ENUM_VALUE


def type_name(text: str, fallback: str = "Model") -> str:
    name = "".join(word[0].upper() + word[1:] for word in _words(text))
    return name if name[:1].isalpha() else fallback + name


def field_name(text: str) -> str:
    name = "_".join(_words(text))
    return name[0].lower() + name[1:] if name[:1].isalpha() else f"field_{name or _tag(text)}"


def constant_name(text: str) -> str:
    return "_".join(_words(re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", text))).upper() or _tag(text).upper()


class Scope:
    """Hands out names that differ by more than case and underscores, which code generators drop."""

    def __init__(self, *reserved: str) -> None:
        self._taken = set(map(_folded, reserved))

    def claim(self, wanted: str, origin: str = "") -> str:
        name, attempt = wanted, 1
        while _folded(name) in self._taken:
            attempt += 1
            name = f"{wanted}_{_tag(origin, 2 * attempt)}" if origin and attempt < 9 else f"{wanted}{attempt}"
        self._taken.add(_folded(name))
        return name


def _segment(name: str) -> str:
    if re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name):
        return name.replace("-", "__")
    return f"{field_name(name).lower()}___{_tag(name)}"


def _words(text: str) -> list[str]:
    unaccented = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    return re.findall(r"[A-Za-z0-9]+", unaccented)


def _folded(name: str) -> str:
    return name.replace("_", "").lower()


def _tag(text: str, length: int = 12) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:length]
