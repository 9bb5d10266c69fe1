"""What a URI's path names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from agentserve.client.errors import InvalidUri
from agentserve.client.uris import AgentUri
from agentserve.core.definition.option_rules import VERSION_SEGMENT
from agentserve.core.problems import quoted


@dataclass(frozen=True, slots=True)
class Target:
    tenant: str | None = None
    name: str | None = None
    version: str | None = None
    skill: str | None = None

    @classmethod
    def read(cls, names: Sequence[str]) -> Target | None:
        """From `[tenants/TENANT/]AGENT[/vN][/SKILL]`; None for a longer path."""
        tenant = names[1] if len(names) >= 3 and names[0] == "tenants" else None
        name, *rest = (names[2:] if tenant else names) or (None,)
        return cls(tenant, name).followed_by(rest)

    def followed_by(self, names: Sequence[str | None]) -> Target | None:
        """This agent with the `[vN/][SKILL]` that comes after it; None for a longer path."""
        rest = [name for name in names if name]
        version = rest.pop(0)[1:] if rest and VERSION_SEGMENT.fullmatch(rest[0]) else None
        return None if len(rest) > 1 else Target(self.tenant, self.name, version, rest[0] if rest else None)

    @property
    def key(self) -> str | None:
        return f"{self.tenant}/{self.name}" if self.tenant else self.name

    @property
    def path(self) -> str:
        """The agent's, encoded."""
        tenant = ["tenants", self.tenant] if self.tenant else []
        return encoded([*tenant, self.name, self.version and f"v{self.version}"])


def encoded(names: Sequence[str | None]) -> str:
    return "".join("/" + quote(name, safe="") for name in names if name)


def names_in(uri: AgentUri) -> list[str]:
    """The path's segments, with `.` and `..` applied as RFC 3986 says."""
    names: list[str] = []
    for segment in uri.segments:
        if segment == "..":
            del names[-1:]
        elif segment not in ("", "."):
            names.append(segment)
    return names


def required(target: Target | None, uri: AgentUri) -> Target:
    if target is None:
        raise InvalidUri(
            f"The path {quoted(uri.path)} names more than an agent and a skill. "
            "For a server under a path prefix, write agent+https://."
        )
    return target
