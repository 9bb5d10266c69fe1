"""The agents of one server, checked and compiled, and how a call's names find them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from agentserve.core import media
from agentserve.core.calls import Call
from agentserve.core.clock import unchecked_seconds
from agentserve.core.conversation import HISTORY
from agentserve.core.definition import callables, option_rules
from agentserve.core.definition.agents import Agent
from agentserve.core.definition.dependencies import Overrides
from agentserve.core.definition.option_rules import check_options
from agentserve.core.definition.signatures import Signature
from agentserve.core.definition.skills import Skill
from agentserve.core.gate import Gate
from agentserve.core.principals import Auth
from agentserve.core.problems import DefinitionError, Problem, quoted, suggestion
from agentserve.core.values.schemas import admitted_types
from agentserve.core.workflow.signals import compile_signals

if TYPE_CHECKING:
    from agentserve.core.definition.schedules import CompiledSchedule
    from agentserve.core.topics import TopicPattern

T = TypeVar("T")

Agents: TypeAlias = Agent | Sequence[Agent] | Callable[[], Agent | Sequence[Agent]]


class CompiledSkill:
    def __init__(self, agent: CompiledAgent, skill_id: str, skill: Skill, overrides: Overrides) -> None:
        options = skill.options
        option_rules.check_skill_id(skill_id)
        check_options(options)
        self.agent = agent
        self.id = skill_id
        self.options = options
        self.signature = Signature(
            skill.function,
            overrides,
            options.get("chunks"),
            options.get("input_schema"),
            options.get("output_schema"),
        )
        self.name = options.get("name") or option_rules.readable(skill_id)
        self.description = options.get("description") or self.signature.description or self.name
        self.read_only = options.get("read_only", False)
        self.idempotent = self.read_only or options.get("idempotent", False)
        self.destructive = options.get("destructive", False)
        self.task = options.get("task", False)
        self.resume = options.get("resume", False)
        self.signals = compile_signals(options.get("signals") or {})
        self.schedulable = bool(options.get("schedulable"))
        self.stateful = bool(self.signature.message_name or self.signature.needs.state_models())
        self.busy = options.get("busy") or "queue"
        self.history = HISTORY if options.get("history") is None else options["history"]
        self.schedules = self._compile_schedules()
        self.on = self._compile_topic()
        self.sunset = option_rules.sunset_time(options.get("sunset"))
        # None leaves it to the server's limit.
        self.timeout = (unchecked_seconds(options["timeout"]) or math.inf) if "timeout" in options else None
        public = options.get("public", False)
        scopes = [*(() if public else agent.definition.scopes), *options.get("scopes", ())]
        self.gate = Gate(
            options.get("auth") or agent.gate.authenticators, scopes, public, agent.definition.tenant
        )
        content_types = options.get("content_types", {})
        self.accepts = tuple(content_types.get("accepts", ()))
        self.produces = tuple(content_types.get("produces", ()))
        self.body_parameter = self._find_body_parameter()
        self.resource = options.get("resource")
        self.prompt = bool(options.get("prompt"))
        self._refuse_contradictions()
        self.completers = {
            name: self._compile_completer(name, function, overrides)
            for name, function in (options.get("complete") or {}).items()
        }

    def __str__(self) -> str:
        return f"{self.agent.key}/{self.id}"

    @property
    def retired(self) -> bool:
        return self.agent.retired or _has_passed(self.sunset)

    def _compile_schedules(self) -> list[CompiledSchedule]:
        declared = self.options.get("schedule")
        if (declared or self.schedulable) and self.signature.input_name:
            raise DefinitionError(
                f"parameter {self.signature.input_name!r} is an input stream, which a schedule cannot store. "
                "Take a list."
            )
        if declared is None:
            return []
        from agentserve.core.definition.schedules import compile_schedules

        return compile_schedules(declared, self.signature.parameters)

    def _compile_topic(self) -> TopicPattern | None:
        if (declared := self.options.get("on")) is None:
            return None
        from agentserve.core.topics import TopicPattern

        try:
            pattern = TopicPattern(declared)
        except ValueError as error:
            raise DefinitionError(f"on={declared!r} {error}.") from None
        if self.signature.input_name:
            raise DefinitionError(
                f"parameter {self.signature.input_name!r} is an input stream, but on= runs the skill "
                "for each message. Take one value."
            )
        for name in pattern.names:
            if name not in self.signature.parameters:
                raise DefinitionError(
                    f"on={declared!r} names {name!r}, which is not a parameter. Add it, or write + for that level."
                )
        return pattern

    def _compile_completer(
        self, name: str, function: Callable[..., Any], overrides: Overrides
    ) -> CompiledSkill:
        """It runs as a skill would, so it may be sync or async, and take a context and dependencies."""
        own = self.signature.parameters.schema["properties"]
        if name not in own:
            raise DefinitionError(
                f"complete= names {name!r}, which is no parameter." + suggestion(str(name), own)
            )
        with _blaming(f"the function that completes {name!r}"):
            completer = CompiledSkill(self.agent, self.id, Skill(function, {}), overrides)
            if completer.stateful or completer.signature.input_name:
                raise DefinitionError("it cannot take a conversation, a message or a stream. Remove that.")
            schema = completer.signature.parameters.schema
            for place, (taken, part) in enumerate(schema["properties"].items()):
                is_other = taken in own and taken != name
                if place == 0 and (is_other or "string" not in admitted_types(part, schema)):
                    raise DefinitionError(
                        f"its first parameter gets what the user has typed. Put `typed: str` before {taken!r}."
                    )
                if place > 0 and not is_other and taken in schema.get("required", ()):
                    raise DefinitionError(
                        f"nothing fills {taken!r}. Name it after another parameter of the skill, or give it a default."
                    )
        completer.gate = self.gate
        return completer

    def _find_body_parameter(self) -> str | None:
        """The parameter that takes a body of a type other than JSON: the first `bytes` one, or else `str`."""
        if all(media.is_json(kind) or kind in media.NDJSON_TYPES for kind in self.accepts):
            return None
        properties = self.signature.parameters.schema["properties"]
        texts = [
            name for name, part in properties.items() if part.get("type") == "string" and "enum" not in part
        ]
        if not texts:
            raise DefinitionError("it accepts a type other than JSON, so it needs a str or bytes parameter.")
        return min(texts, key=lambda name: "contentEncoding" not in properties[name])  # type: ignore[no-any-return]

    def _refuse_contradictions(self) -> None:
        raw = [kind for kind in self.produces if not media.is_json(kind) and kind not in media.STREAM_TYPES]
        if raw and (self.signature.streams or self.signature.output.schema.get("type") != "string"):
            remedy = ", and emit nothing. Remove chunks=" if self.signature.emits else ""
            raise DefinitionError(f"it produces {raw[0]}, so it must return one str or bytes value{remedy}.")
        if not self.stateful and (unused := {"busy", "history"} & self.options.keys()):
            raise DefinitionError(
                f"{min(unused)}= needs a conversation. Add a parameter of the type Conversation."
            )
        if self.resource and not self.read_only:
            raise DefinitionError("clients read a resource without asking their user, so add read_only=True.")
        if (self.resource or self.prompt) and (self.signature.message_name or self.signature.input_name):
            raise DefinitionError(
                "a resource or a prompt takes its parameters as text, so it cannot be a chat or read a stream."
            )
        if self.options.get("complete") and not (self.resource or self.prompt):
            raise DefinitionError("complete= is for a prompt or a resource. Add prompt=True or resource=.")
        if self.read_only and self.destructive:
            raise DefinitionError("it is both read_only and destructive. Remove one.")
        if self.gate.public and self.gate.scopes:
            raise DefinitionError("it is public, yet has scopes. Remove one.")
        if self.task and self.signature.input_name:
            raise DefinitionError(
                f"parameter {self.signature.input_name!r} is an input stream, which a task cannot store. "
                "Take a list, or remove task=True."
            )


class CompiledAgent:
    def __init__(self, agent: Agent, auth: Auth | None, overrides: Overrides) -> None:
        with _blaming(f"Agent {agent.name!r}"):
            option_rules.check_agent_name(agent.name)
            check_options(vars(agent))
            if agent.tenant is not None:
                option_rules.check_name("a tenant", agent.tenant)
            if not agent.offered:
                raise DefinitionError(
                    "it has no skills. Pass skills=[...], or decorate a function with its .skill."
                )
            self.gate = Gate(agent.auth or auth, agent.scopes, tenant=agent.tenant)
        self.definition = agent
        self.name = agent.name
        self.key = f"{agent.tenant}/{agent.name}" if agent.tenant else agent.name  # in frames and topics
        self.path = f"/tenants/{self.key}" if agent.tenant else f"/{self.key}"  # in URLs and URIs
        self.numbers, self.prerelease, self.precedence = option_rules.version_order(agent.version)
        self.versions = [self]  # all that are served under this key, oldest first
        self.description = agent.description or option_rules.readable(agent.name)
        self.private = agent.private
        self.sunset = option_rules.sunset_time(agent.sunset)
        self.skills: dict[str, CompiledSkill] = {}
        for skill in agent.offered:
            skill_id = skill.options.get("id") or callables.name_of(skill.function)
            with _blaming(f"Skill {skill_id!r} of agent {agent.name!r}"):
                if skill_id in self.skills:
                    raise DefinitionError("that id is used twice. Give one of them another with id=.")
                self.skills[skill_id] = CompiledSkill(self, skill_id, skill, overrides)
        with _blaming(f"Agent {agent.name!r}"):
            self.default_skill = _default(self.skills, lambda skill: skill.options.get("default", False))
            self.state_model = _state_model(self.skills.values())
        self.capability_ids = option_rules.capability_ids(self.skills)  # as an AgentCard writes them
        self._aliases = {alias: self.skills[own] for own, alias in self.capability_ids.items()}

    @property
    def is_latest(self) -> bool:
        return self is _newest(self.versions)

    @property
    def retired(self) -> bool:
        return _has_passed(self.sunset)

    @property
    def has_resources(self) -> bool:
        """In any version that is served."""
        return any(skill.resource for agent in self.versions for skill in agent.skills.values())

    @property
    def pinned_path(self) -> str:
        """A path that leads to this version, whichever is the latest."""
        of_major = _newest([agent for agent in self.versions if agent.numbers[0] == self.numbers[0]])
        return f"{self.path}/v{self.numbers[0] if self is of_major else self.definition.version}"

    def named(self, skill_id: str | None) -> CompiledSkill | None:
        return (self.skills.get(skill_id) or self._aliases.get(skill_id)) if skill_id else self.default_skill

    def find(self, skill_id: str | None) -> CompiledSkill:
        found = self.named(skill_id)
        if found is not None:
            return found
        if not skill_id:
            known = ", ".join(list(self.skills)[:20])
            raise Problem.of(
                "skill-not-found", f"Agent {self.key!r} has no default skill. Name one of: {known}."
            )
        detail = f"Agent {self.key!r} has no skill {quoted(skill_id)}."
        raise Problem.of("skill-not-found", detail + suggestion(skill_id, self.skills))


class Catalog:
    """Raises DefinitionError for any mistake, so that none is left to surface in a call."""

    # Set by the test client, whose calls bring a principal that no authenticator has to prove.
    principals_given = False

    def __init__(self, agents: Agents, auth: Auth | None = None, overrides: Overrides | None = None) -> None:
        self.every_version = [
            CompiledAgent(definition, auth, overrides or {}) for definition in as_agents(agents)
        ]
        families: dict[str, list[CompiledAgent]] = {}
        for agent in self.every_version:
            agent.versions = family = families.setdefault(agent.key, [])
            if any(other.precedence == agent.precedence for other in family):
                raise DefinitionError(
                    f"Two agents are named {agent.key!r}, both at version {agent.definition.version}. "
                    "Rename one, or give it another version."
                )
            family.append(agent)
            family.sort(key=lambda member: member.precedence)
        self.agents = {key: _newest(family) for key, family in families.items()}
        # One for each set of authenticators that a skill has.
        self.gates = [*{skill.gate.authenticators: skill.gate for skill in self.skills()}.values()]
        with _blaming("The server"):
            self.default_agent = _default(
                self.agents, lambda latest: any(agent.definition.default for agent in latest.versions)
            )

    def __iter__(self) -> Iterator[CompiledAgent]:
        """The latest version of each agent."""
        return iter(self.agents.values())

    def skills(self) -> Iterator[CompiledSkill]:
        """Those of every version."""
        return (skill for agent in self.every_version for skill in agent.skills.values())

    def require_authenticators(self) -> None:
        """Refuse scopes that no caller could ever prove."""
        for skill in self.skills():
            if skill.gate.scopes and not skill.gate.authenticators and not self.principals_given:
                raise DefinitionError(
                    f"Skill {skill.id!r} of agent {skill.agent.name!r}: it has scopes, but no authenticator. "
                    "Set auth= on the skill, the agent or the server, or pass --api-keys or --jwt-issuer."
                )

    def find(self, key: str | None, version: str | None = None) -> CompiledAgent:
        """The latest version, or the one that can carry on work begun under `version`."""
        found = self.agents.get(key) if key else self.default_agent
        if found is not None:
            return found if version is None or version == found.definition.version else _heir(found, version)
        listed = [agent.key for agent in self if not agent.private and not agent.definition.tenant]
        if not key:
            known = ", ".join(listed[:20])
            raise Problem.of("agent-not-found", f"This server has no default agent. Name one of: {known}.")
        raise Problem.of("agent-not-found", f"There is no agent {quoted(key)}." + suggestion(key, listed))


def skill_of(call: Call) -> CompiledSkill | None:
    """The call's `target`, as all that it is."""
    return cast("CompiledSkill | None", call.target)


def as_agents(agents: Agents) -> list[Agent]:
    given = agents() if callable(agents) else agents
    listed = list(given) if isinstance(given, Sequence) else [given]
    if not listed or not all(isinstance(agent, Agent) for agent in listed):
        raise DefinitionError(
            f"Expected an Agent, a list of them, or a function that returns either, but got {quoted(given)}."
        )
    return listed


def _state_model(skills: Iterable[CompiledSkill]) -> Any:
    """None if no skill names one."""
    found = {model: skill.id for skill in skills for model in skill.signature.needs.state_models() if model}
    if len(found) > 1:
        (one, first), (other, second), *_ = found.items()
        raise DefinitionError(
            f"its conversations have one state, but {first!r} takes it as {one!r} and {second!r} as {other!r}. "
            "Give them one model, or make two agents."
        )
    return next(iter(found), None)


def _has_passed(sunset: datetime | None) -> bool:
    return sunset is not None and sunset <= datetime.now(UTC)


def _newest(versions: list[CompiledAgent]) -> CompiledAgent:
    """A pre-release is the default only where there is nothing else."""
    return max(versions, key=lambda agent: (not agent.prerelease, agent.precedence))


def _heir(latest: CompiledAgent, version: str) -> CompiledAgent:
    major = version.partition(".")[0]
    compatible = [agent for agent in latest.versions if str(agent.numbers[0]) == major]
    if not compatible:
        raise Problem.of("gone", f"Version {major} of agent {latest.key!r} is no longer served.")
    return next((agent for agent in compatible if agent.definition.version == version), _newest(compatible))


def _default(choices: dict[str, T], is_default: Callable[[T], bool]) -> T | None:
    chosen = [name for name, choice in choices.items() if is_default(choice)]
    if len(chosen) > 1:
        raise DefinitionError(f"{chosen[0]!r} and {chosen[1]!r} both have default=True. Keep one.")
    names = chosen or list(choices)
    return choices[names[0]] if len(names) == 1 else None


@contextlib.contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except DefinitionError as error:
        raise DefinitionError(f"{subject}: {error}") from None
