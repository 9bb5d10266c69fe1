"""The signals that a skill declares."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from agentserve.core.principals import check_scope
from agentserve.core.problems import DefinitionError, quoted, suggestion
from agentserve.core.values.decoder import ValueDecoder


@dataclass(frozen=True, slots=True)
class Signal:
    """Declares a signal in `signals=`: the type of its data, and the scope of those who alone may send it."""

    type: Any = Any
    """What its data is checked against when it is sent, and what `ctx.wait_for` returns."""
    _: KW_ONLY
    scope: str | None = None
    """Without one, it comes from the task's owner or an operator."""

    def __post_init__(self) -> None:
        check_scope(self.scope)


class CompiledSignal(NamedTuple):
    reader: ValueDecoder
    scope: str | None


def compile_signals(declared: Mapping[str, Any]) -> dict[str, CompiledSignal]:
    """Raises DefinitionError."""
    compiled = {}
    for name, given in declared.items():
        if not isinstance(name, str) or not 0 < len(name) <= 128 or not name.isprintable():
            raise DefinitionError(f'a signal\'s name is a short text such as "paid", not {quoted(name)}.')
        signal = given if isinstance(given, Signal) else Signal(given)
        try:
            compiled[name] = CompiledSignal(ValueDecoder(signal.type), signal.scope)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise DefinitionError(
                f"the signal {name!r} needs a type that JSON can hold, not {signal.type!r}: {reason}"
            ) from None
    return compiled


def undeclared(name: object, skill: object, declared: Mapping[str, CompiledSignal]) -> str:
    """What to say of a signal that the skill does not declare."""
    hint = suggestion(str(name), declared) or f" It declares {', '.join(declared) or 'none'} (signals=)."
    return f"The skill {skill} declares no signal {quoted(name)}.{hint}"
