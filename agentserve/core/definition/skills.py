"""The `@skill` mark and its options."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, Unpack, cast, overload

from agentserve.core.clock import Duration
from agentserve.core.principals import Auth
from agentserve.core.problems import DefinitionError, suggestion

if TYPE_CHECKING:
    from agentserve.core.definition.schedules import Schedule

F = TypeVar("F", bound=Callable[..., Any])

Status = Literal["active", "deprecated", "experimental"]

_MARK = "__agentserve_skill__"


class SkillOptions(TypedDict, total=False):
    id: str
    name: str
    description: str
    version: str
    tags: Sequence[str]
    status: Status
    sunset: date | str
    read_only: bool
    idempotent: bool
    destructive: bool
    task: bool
    resume: bool
    chunks: Any
    input_schema: Mapping[str, Any] | None
    output_schema: Mapping[str, Any] | None
    signals: Mapping[str, Any]
    schedule: Schedule | Sequence[Schedule] | None
    schedulable: bool
    on: str | None
    busy: Literal["queue", "reject", "interrupt"]
    history: int
    default: bool
    timeout: Duration | None
    scopes: Sequence[str]
    public: bool
    auth: Auth
    rate_limit: str
    concurrency: int
    depends: Sequence[str | Mapping[str, str]]
    examples: Sequence[Mapping[str, Any]]
    content_types: Mapping[str, Sequence[str]]
    extensions: Mapping[str, Any]
    resource: str
    prompt: bool
    complete: Mapping[str, Callable[..., Any]]


@dataclass(frozen=True, slots=True)
class Skill:
    """A callable and the options that it was offered with, not yet checked."""

    function: Callable[..., Any]
    options: SkillOptions


@overload
def skill(function: F, /, **options: Unpack[SkillOptions]) -> F: ...
@overload
def skill(**options: Unpack[SkillOptions]) -> Callable[[F], F]: ...
def skill(function: F | None = None, /, **options: Unpack[SkillOptions]) -> F | Callable[[F], F]:
    """Mark a callable as a skill, as `@skill` or `@skill(task=True)`. It can still be called as before.

    Its annotations give the schemas, and its docstring the description.
    Raises DefinitionError for an unknown option.
    """
    check_use(function, options)
    if function is None:
        return lambda function: _mark(function, options)
    return _mark(function, options)


def check_use(function: object, options: SkillOptions) -> None:
    """Catch a misspelt decorator at its own line, where the traceback helps most."""
    if function is not None and not callable(function) and not isinstance(function, classmethod):
        raise DefinitionError(f"@skill takes its options by name, as in @skill(id={function!r}).")
    for name in options:
        if name not in SkillOptions.__annotations__:
            raise DefinitionError(
                f"@skill has no option {name!r}." + suggestion(name, SkillOptions.__annotations__)
            )


def options_of(function: object) -> SkillOptions | None:
    options = getattr(function, _MARK, None)
    return options if isinstance(options, dict) else None  # type: ignore[return-value]


def marked_members(source: object) -> Iterator[Skill]:
    """The marked members of a module or an object, in the order they were defined."""
    owners = [*reversed(type(source).__mro__), source]
    names = dict.fromkeys(name for owner in owners for name in getattr(owner, "__dict__", ()))
    seen: list[Any] = []
    for name in names:
        member = inspect.getattr_static(source, name, None)  # properties must not run
        options = options_of(getattr(member, "__func__", member) if _is_descriptor(member) else member)
        if options is not None and not any(member is other for other in seen):
            seen.append(member)
            yield Skill(getattr(source, name), options)


def collect(source: object) -> list[Skill]:
    """The skills in one entry of `skills=`."""
    if (options := options_of(source)) is not None and callable(source):
        return [Skill(source, options)]
    members = list(marked_members(source))
    if members and inspect.isclass(source) and any(_needs_instance(source, found) for found in members):
        raise DefinitionError(f"skills= was given the class {source.__name__}. Pass an instance of it.")
    if members:
        return members
    if callable(source):
        return [Skill(source, {})]
    raise DefinitionError(
        f"skills= was given {source!r}, which is not callable and has no @skill members. "
        "Another framework's agent goes in as chat(agent)."
    )


def _needs_instance(owner: type, found: Skill) -> bool:
    return inspect.isfunction(inspect.getattr_static(owner, getattr(found.function, "__name__", ""), None))


def _is_descriptor(member: object) -> bool:
    return isinstance(member, staticmethod | classmethod)


def _mark(function: F, options: SkillOptions) -> F:
    holder = function.__func__ if isinstance(function, staticmethod | classmethod) else function
    if options_of(holder) in (None, options):
        with contextlib.suppress(AttributeError, TypeError):
            setattr(holder, _MARK, options)
            return function
    # Bound methods and built-ins take no attributes, and an earlier mark must stay as it is.
    stand_in = functools.update_wrapper(functools.partial(function), function)
    setattr(stand_in, _MARK, options)
    return cast(F, stand_in)
