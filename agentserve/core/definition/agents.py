"""An agent: a named, versioned set of skills."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field
from datetime import date
from typing import Any, Unpack, overload

from agentserve.core.calls import Middleware
from agentserve.core.definition.skills import F, Skill, SkillOptions, Status, check_use, collect, options_of
from agentserve.core.principals import Auth


@dataclass(eq=False, repr=False)
class Agent:
    """A named, versioned set of skills, given as `skills=` or added with `@agent.skill`.

    It holds no running state, so several servers can serve the same one.
    `lifespan` is a generator or context manager function, sync or async, that may take the agent.
    What it yields becomes `ctx.state`. `middleware`, `auth`, `scopes` and `rate_limit` apply to all its skills.
    `extensions` are merged into the descriptor, last.
    """

    name: str
    """Its segment in paths, URIs and topics."""
    _: KW_ONLY
    skills: InitVar[Iterable[object]] = ()
    version: str = "0.1.0"
    """A semantic version."""
    description: str | None = None
    lifespan: Callable[..., Any] | None = None
    middleware: Sequence[Middleware] = ()
    auth: Auth | None = None
    scopes: Sequence[str] = ()
    rate_limit: str | None = None
    pick_skill: Callable[[dict[str, Any]], Any] | None = None  # an A2A message's skill id and parameters
    default: bool = False
    private: bool = False
    tenant: str | None = None
    status: Status = "active"
    sunset: date | str | None = None
    url: str | None = None
    provider: str | Mapping[str, str] | None = None
    documentation_url: str | None = None
    environment: str | None = None
    interaction_model: Sequence[str] = ()
    supported_versions: Mapping[str, str] = field(default_factory=dict)
    authentication: Mapping[str, Any] = field(default_factory=dict)
    extensions: Mapping[str, Any] = field(default_factory=dict)
    # For catalogues and search.
    capabilities: Sequence[str] = ()  # what it does, as short labels such as "translation"
    languages: Sequence[str] = ()
    tags: Sequence[str] = ()
    license: str | None = None
    certification: Mapping[str, Any] = field(default_factory=dict)
    last_update: date | str | None = None
    # For its AgentCard.
    agent_id: str | None = None  # a ULID; by default a random one, kept in the store
    pricing: Mapping[str, Any] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    goal_subscriptions: Sequence[str | Mapping[str, Any]] = ()
    offered: list[Skill] = field(init=False)

    def __post_init__(self, skills: Iterable[object]) -> None:
        sources = skills if isinstance(skills, Iterable) else [skills]
        vars(self).update(_in_order(vars(self)))
        found = (one for source in sources for one in collect(source))
        self.offered = [Skill(one.function, _in_order(one.options)) for one in found]

    def __repr__(self) -> str:
        return f"Agent({self.name!r}, version={self.version!r})"

    @overload
    def skill(self, function: F, /, **options: Unpack[SkillOptions]) -> F: ...
    @overload
    def skill(self, /, **options: Unpack[SkillOptions]) -> Callable[[F], F]: ...
    def skill(self, function: F | None = None, /, **options: Unpack[SkillOptions]) -> F | Callable[[F], F]:
        """Add a skill to this agent. Takes the options of `@skill`."""
        check_use(function, options)

        def add(function: F) -> F:
            self.offered.append(Skill(function, _in_order((options_of(function) or {}) | options)))
            return function

        return add if function is None else add(function)


def _in_order(options: Mapping[str, Any]) -> Any:
    """A set's order differs between processes, and every worker must publish and sign the same bytes."""
    return {
        name: sorted(value, key=str) if isinstance(value, set | frozenset) else value
        for name, value in options.items()
    }
