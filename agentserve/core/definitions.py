"""The forms of names, ids, versions and dates in a definition."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from datetime import UTC, date, datetime, time
from typing import Any

from agentserve.core.problems import DefinitionError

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
