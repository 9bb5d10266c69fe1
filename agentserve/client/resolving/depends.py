"""Follows skills' `depends`. Only a caller who asks for it causes this; resolving a URI never does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import nodesemver

from agentserve.client.errors import DependencyError
from agentserve.client.resolution import Resolution
from agentserve.client.resolving.documents import member
from agentserve.client.resolving.endpoints import LOCAL_BINDINGS
from agentserve.client.resolving.resolver import Resolver
from agentserve.client.uris import AgentUri
from agentserve.core.problems import Problem, quoted
from agentserve.descriptors.reading.version_ranges import is_range

MAX_DEPTH = 16
_MAX_EDGES = 1000

Identity = tuple[str | None, str | None, str | None, str | None]


@dataclass(slots=True)
class Dependency:
    uri: str
    relation: str | None = None
    constraint: str | None = None
    version: str | None = None
    fault: str | None = None
    repeated: bool = False  # its own needs are shown where it first appears
    needs: list[Dependency] = field(default_factory=list)

    def faults(self) -> Iterator[str]:
        if self.fault:
            yield f"{quoted(self.uri)}: {self.fault}"
        for need in self.needs:
            yield from need.faults()


async def walk(
    resolver: Resolver, uri: str | AgentUri, headers: Mapping[str, str] | None = None
) -> Dependency:
    """The tree of what a skill needs, or all of an agent's skills.

    A cycle, a chain longer than 16, a version out of range or a dependency that does not resolve is marked
    in the tree as a fault.
    """
    resolution = await resolver.resolve(uri, headers)
    root = Dependency(str(resolution.uri), version=_version(resolution))
    await _Walk(resolver, resolution.origin, headers).expand(root, resolution, resolution.skill_named, ())
    return root


@dataclass(slots=True)
class _Walk:
    resolver: Resolver
    origin: str
    headers: Mapping[str, str] | None
    heights: dict[Identity, int] = field(default_factory=dict)
    edges: int = 0

    async def expand(
        self, node: Dependency, resolution: Resolution, one_skill: bool, chain: tuple[Identity, ...]
    ) -> int:
        """Fill in the node's needs, and return the length of the longest chain below it."""
        skill = resolution.skill if one_skill else None
        identity = (resolution.descriptor_url or resolution.origin, resolution.agent, node.version, skill)
        if identity in chain:
            names = (f"{agent}/{skill}" if skill else str(agent) for _, agent, _, skill in (*chain, identity))
            node.fault = f"it closes a cycle ({' -> '.join(names)})."
            return 0
        declared = _declared(resolution, one_skill)
        if len(chain) + self.heights.get(identity, bool(declared)) > MAX_DEPTH:
            node.fault = f"its dependencies lie more than {MAX_DEPTH} deep."
            return 0
        if identity in self.heights:
            node.repeated = bool(declared)
            return self.heights[identity]
        height = 0
        for need in declared:
            self.edges += 1
            if self.edges > _MAX_EDGES:
                node.fault = f"the graph has more than {_MAX_EDGES} dependencies."
                break
            node.needs.append(need)
            try:
                found = await self._resolve(need, resolution)
            except Problem as problem:
                need.fault = problem.detail
            else:
                below = await self.expand(need, found, found.skill is not None, (*chain, identity))
                height = max(height, below + 1)
        self.heights[identity] = height
        return height

    async def _resolve(self, need: Dependency, parent: Resolution) -> Resolution:
        uri = AgentUri.parse(need.uri)
        if uri.binding in LOCAL_BINDINGS and parent.descriptor_url is not None:
            raise DependencyError("a fetched descriptor may not depend on a local agent.")
        if need.constraint and not is_range(need.constraint):
            raise DependencyError(f"{quoted(need.constraint)} is not a version range.")
        headers = self.headers if self.resolver.origin(uri) == self.origin else None
        found = await self.resolver.resolve(uri, headers)
        need.version = _version(found)
        if need.constraint and not _newest([need.version], need.constraint):
            others = [] if found.version else list(member(found.descriptor or {}, "supportedVersions", dict))
            if older := _newest(others, need.constraint):
                found = await self.resolver.resolve(uri, headers, version=older)
                need.version = _version(found)
            if not _newest([need.version], need.constraint):
                raise DependencyError(
                    f"its version {quoted(need.version)} is not in {quoted(need.constraint)}."
                )
        if found.descriptor is not None and found.skill is not None and found.entry is None:
            raise DependencyError(f"the agent has no skill {quoted(found.skill)}.")
        return found


def _declared(resolution: Resolution, one_skill: bool) -> list[Dependency]:
    skills = [resolution.entry or {}] if one_skill else member(resolution.descriptor or {}, "skills", list)
    entries = (entry for skill in skills for entry in member(skill, "depends", list))
    return [Dependency(*stated) for stated in dict.fromkeys(map(_stated, entries))]


def _stated(entry: Any) -> tuple[str, str | None, str | None]:
    entry = entry if isinstance(entry, Mapping) else {"uri": entry}
    constraint = entry.get("versionConstraint")
    return (
        str(entry.get("uri")),
        member(entry, "relation", str) or None,
        None if constraint is None else str(constraint),
    )


def _version(resolution: Resolution) -> str | None:
    return resolution.descriptor["version"] if resolution.descriptor else None


def _newest(versions: list[Any], constraint: str) -> str | None:
    # npm's own bound. The library raises on a number of thousands of digits.
    short = (version for version in versions if version and len(version) <= 256)
    readable = [version for version in short if nodesemver.parse(version, loose=False)]
    found: str | None = nodesemver.max_satisfying(readable, constraint)
    return found
