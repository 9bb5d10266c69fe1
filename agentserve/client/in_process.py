"""Finds the agents of a server in this process."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl

from agentserve.client.calls.routes import CallTarget, Route
from agentserve.client.connectors.inprocess import InProcessConnector
from agentserve.client.resolving import targets
from agentserve.client.uris import AgentUri
from agentserve.core.calls import Call
from agentserve.core.definition.catalog import CompiledAgent, CompiledSkill
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.dispatch.versions import select_agent
from agentserve.core.problems import Problem, quoted
from agentserve.descriptors.descriptor import skill_entry


def is_short(uri: str | AgentUri) -> bool:
    return isinstance(uri, str) and "://" not in uri.partition("?")[0]


def split(uri: str | AgentUri) -> tuple[list[str], Sequence[tuple[str, str]]]:
    """The names in a full URI or a short form such as `editor/polish`, and its query."""
    if isinstance(uri, str) and is_short(uri):
        path, _, query = uri.partition("?")
        return [name for name in path.split("/") if name], parse_qsl(query, keep_blank_values=True)
    parsed = AgentUri.parse(uri)
    names = targets.names_in(parsed)
    return ([parsed.host, *names] if parsed.binding in ("unix", "local") else names), parsed.query


class InProcessLocator:
    def __init__(self, dispatcher: Dispatcher, transport: str) -> None:
        self.dispatcher = dispatcher
        self.catalog = dispatcher.catalog
        self._connector = InProcessConnector(dispatcher, transport)
        self._entries: dict[CompiledSkill, Mapping[str, Any]] = {}

    def target(
        self,
        names: list[str],
        query: Sequence[tuple[str, str]],
        version: str | None,
        credentials: Mapping[str, str],
        prepare: Callable[[Call, CompiledSkill | None], None],
    ) -> CallTarget:
        """Names that lead nowhere are left for the dispatcher to refuse."""
        if (named := targets.Target.read(names)) is None:
            raise Problem.of("not-found", f"There is nothing at {quoted('/'.join(names))}.")
        agent, skill, pinned = named.key, named.skill, named.version
        found = self._skill(agent, skill, version or pinned)
        if found is not None and found not in self._entries:
            self._entries[found] = skill_entry(found)
        routes = [Route("inprocess", lambda: self._connector, credentials)]
        entry = self._entries[found] if found else {}
        target = CallTarget(
            agent, skill, routes, entry, query, pinned, prepare=lambda call: prepare(call, found)
        )
        target.emitters = lambda: self._emitters(agent, version or pinned)
        return target

    def expand(self, names: list[str], home: CompiledAgent | None) -> list[str]:
        """A short form may leave out its `home` agent, or that agent's tenant."""
        agents = self.catalog.agents
        if len(names) == 1:
            owners = [agent for agent in agents.values() if names[0] in agent.skills]
            if home is not None and names[0] in home.skills:
                return [*home.pinned_path.strip("/").split("/"), *names]
            if names[0] not in agents and home is None and len(owners) == 1:
                return [*owners[0].path.strip("/").split("/"), *names]
        tenant = home.definition.tenant if home else None
        if tenant and names and f"{tenant}/{names[0]}" in agents:
            return ["tenants", tenant, *names]
        if "/".join(names[:2]) in agents and len(names) > 1:
            return ["tenants", *names]
        if len(names) == 1 and names[0] not in agents and home is not None:
            return [*home.path.strip("/").split("/"), *names]
        return names

    def _emitters(self, agent: str | None, version: str | None) -> list[str]:
        try:
            skills = self._agent(agent, version).skills.values()
        except Problem:
            return []
        return [skill.id for skill in skills if skill.signature.emits]

    def _skill(self, agent: str | None, skill: str | None, version: str | None) -> CompiledSkill | None:
        try:
            return self._agent(agent, version).find(skill)
        except Problem:
            return None

    def _agent(self, agent: str | None, version: str | None) -> CompiledAgent:
        asking = Call(agent, None, b"{}", {"x-agent-version": version} if version else {}, "")
        return select_agent(self.catalog, asking)
