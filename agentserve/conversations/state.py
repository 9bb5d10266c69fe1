"""An agent's type of state: reading it, saving it whole, and putting a recorded value back."""

from __future__ import annotations

import contextlib
from typing import Any

from pydantic_core import from_json

from agentserve.core.definition.catalog import CompiledAgent
from agentserve.core.dispatch.runner import BadOutput
from agentserve.core.problems import DefinitionError, Problem
from agentserve.core.values import jsontext
from agentserve.core.values.decoder import ValueDecoder
from agentserve.core.values.encoder import ValueEncoder

EMPTY = b"{}"


class StateModel:
    """Raises DefinitionError for a type that could not begin a conversation, or would lose part of one."""

    def __init__(self, agent: CompiledAgent) -> None:
        self.declared = agent.state_model  # None if every Conversation is bare
        model = dict[str, Any] if self.declared is None else self.declared
        self._name = getattr(model, "__name__", str(model))
        blame = f"Agent {agent.name!r}: its state, {self._name},"
        try:
            self._reader, self._writer = ValueDecoder(model), ValueEncoder(model)
            self._reader.read(EMPTY, "An empty state")
        except Problem as problem:
            raise DefinitionError(
                f"{blame} must be an object whose every field has a default. {problem.detail}"
            ) from None
        except Exception as error:
            raise DefinitionError(f"{blame} cannot be stored as JSON ({error}).") from None
        if b'"writeOnly":true' in jsontext.dumps(self._reader.schema):
            raise DefinitionError(f"{blame} has a secret field, which would be stored masked. Use str.")

    def read(self, text: bytes) -> Any:
        """Raises `conflict`."""
        try:
            return self._reader.read(text, "It")
        except Problem as problem:
            raise Problem.of(
                "conflict",
                f"The conversation's stored state no longer fits {self._name}, and is left as it is. "
                f"{problem.detail} Have the model accept it, or delete the conversation.",
                errors=problem.errors,
            ) from None

    def read_recorded(self, text: bytes) -> Any:
        """As a step left it. Raises `conflict`."""
        try:
            return self._reader.read(text, "It")
        except Problem as problem:
            detail = f"The state that a step of this task recorded no longer fits {self._name}."
            advice = "Have the model accept it, or submit the task again."
            raise Problem.of(
                "conflict", f"{detail} {problem.detail} {advice}", errors=problem.errors
            ) from None

    def write(self, state: Any) -> bytes:
        """Raises ValueError."""
        return self._writer.write(state)

    def initial(self) -> bytes:
        return self.write(self.read(EMPTY))

    def refitted(self, initial: bytes) -> bytes:
        """Another version's initial state, with this one's defaults for the members that no longer fit."""
        if self._fits(initial):
            return initial
        members = from_json(initial).items()
        kept = jsontext.dumps({name: one for name, one in members if self._fits(jsontext.dumps({name: one}))})
        return self.write(self.read(kept)) if self._fits(kept) else self.initial()

    def to_save(self, state: Any, stored: bytes, known: bytes) -> bytes:
        """`stored` if it has not changed. `known` is what the model made of `stored`.

        Members that the model lacks are kept, since another version may still need them.
        """
        try:
            if (text := self.write(state)) == known:
                return text if stored == EMPTY else stored
            read = self._reader.read(text, "It")
            if read != state and self.write(read) != text:
                raise ValueError("it reads back as another value")
        except (ValueError, Problem) as error:
            raise BadOutput(f"The conversation's state does not fit {self._name}: {error}") from None
        if known != stored:
            merged = jsontext.dumps(_with_unknown(from_json(text), from_json(known), from_json(stored)))
            with contextlib.suppress(
                Problem
            ):  # a validator that renames an old member must not meet it again
                if self._reader.read(merged, "It") == read:
                    return merged
        return text

    def _fits(self, text: bytes) -> bool:
        try:
            self._reader.read(text, "It")
        except Problem:
            return False
        return True


def overwrite(old: Any, new: Any) -> Any:
    """Equal to `new`, and where possible still `old`, since the skill may hold a part of its state by name."""
    if type(old) is not type(new):
        return new
    if old == new:
        return old
    if isinstance(old, list):
        old[:] = [*map(overwrite, old, new), *new[len(old) :]]
    elif isinstance(old, dict | set):
        kept = {name: overwrite(old.get(name), new[name]) for name in new} if isinstance(old, dict) else new
        old.clear()
        old.update(kept)
    elif hasattr(old, "__dict__") and type(old).__hash__ is None:  # so not frozen, and no enum's member
        overwrite(vars(old), vars(new))
        return old if old == new else new
    else:
        return new
    return old


def _with_unknown(new: Any, known: Any, stored: Any) -> Any:
    if new == known:
        return stored
    if all(isinstance(value, dict) for value in (new, known, stored)):
        unknown = {name: value for name, value in stored.items() if name not in known}
        return unknown | {
            name: _with_unknown(value, known[name], stored[name])
            if name in known and name in stored
            else value
            for name, value in new.items()
        }
    if all(isinstance(value, list) for value in (new, known, stored)) and len(known) == len(stored):
        originals: dict[bytes, list[Any]] = {}
        for item, original in zip(known[::-1], stored[::-1], strict=True):
            originals.setdefault(jsontext.dumps(item), []).append(original)
        return [(originals.get(jsontext.dumps(item)) or [item]).pop() for item in new]
    return new
