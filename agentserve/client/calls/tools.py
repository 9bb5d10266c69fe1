"""An agent's skills as callables, in the shape that frameworks take tools in."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from agentserve.client.options import Options
from agentserve.client.resolution import Resolution
from agentserve.core.problems import Problem, quoted, suggestion
from agentserve.descriptors.reading.profiles import OURS, member

# Takes a skill's id and its parameters.
CallSkill = Callable[[str, Mapping[str, Any]], Awaitable[Any]]

_FOR_ONE_CALL = ("idempotency_key", "inputs")


class Described:
    def __init__(self, name: str, description: str, schema: dict[str, Any], read_only: bool) -> None:
        self.name = self.__name__ = name
        """What to call it before a model."""
        self.description = self.__doc__ = description
        """What the skill does, in its server's words."""
        self.schema = schema
        """The JSON Schema of its parameters."""
        self.read_only = read_only
        """Whether its server says that it changes nothing."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class Tool(Described):
    """Another agent's skill as an async callable, from `Client.tools`: `await tool(query="tls")`."""

    def __init__(self, entry: Mapping[str, Any], call: CallSkill) -> None:
        # A copy, since frameworks change schemas in place and the descriptor is shared.
        schema = copy.deepcopy(member(entry, "input", dict)) or {"type": "object"}
        read_only = member(entry, OURS, dict).get("readOnly") is True
        super().__init__(entry["id"], member(entry, "description", str), schema, read_only)
        self._skill = entry["id"]  # `name` may be changed, to tell two agents' tools apart
        self._call = call

    async def __call__(self, params: Mapping[str, Any] | None = None, /, **named: Any) -> Any:
        """The result, as from `Client.call`. Every keyword is a parameter of the skill."""
        return await self._call(self._skill, {**(params or {}), **named})


def refuse_single_use(options: Options) -> None:
    for name in _FOR_ONE_CALL:
        if options.get(name) is not None:
            raise TypeError(f"{name} belongs to one call, and the options of tools() hold for every call.")


def tools_of(found: Resolution, call: CallSkill) -> list[Tool]:
    """Every skill, or the one that the caller has named."""
    if found.descriptor is None:
        raise Problem.of("not-found", f"{found.uri.authority} has no descriptor that lists its skills.")
    entries = found.descriptor["skills"]
    if not found.skill_named:
        return [Tool(entry, call) for entry in entries]
    if not found.entry:
        hint = suggestion(found.skill or "", [entry["id"] for entry in entries])
        raise Problem.of(
            "skill-not-found", f"Agent {quoted(found.agent)} has no skill {quoted(found.skill)}.{hint}"
        )
    return [Tool(found.entry, call)]
