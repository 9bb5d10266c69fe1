"""Hosts in a strict mode send null for each argument, and each field, that the model leaves unset."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from agentserve.core.values.schemas import Schema, admitted_types


def remove_unset(value: Any, schema: Schema) -> None:
    """Take out of parsed JSON each null that stands for a member which is optional and cannot be null."""
    _Nulls(schema).remove(value)


class _Nulls:
    """One for each value, since a caller decides how many places there are."""

    def __init__(self, schema: Schema) -> None:
        self._root = schema
        self._places: dict[frozenset[int], _Place] = {}

    def remove(self, value: Any) -> None:
        waiting = [(value, self.place([self._root]))]
        while waiting:
            value, place = waiting.pop()
            if type(value) is dict:
                place = place.narrowed(value)
                for name in place.unset:
                    if value.get(name, ...) is None:
                        del value[name]
                inner = (
                    (item, place.member(key)) for key, item in value.items() if type(item) in (dict, list)
                )
            elif type(value) is list:
                inner = (
                    (item, place.item(at)) for at, item in enumerate(value) if type(item) in (dict, list)
                )
            else:
                continue
            waiting += (pair for pair in inner if pair[1].choices)

    def place(self, schemas: Iterable[Any]) -> _Place:
        """For a value that any of the schemas may describe."""
        found: dict[int, Schema] = {}
        waiting = list(schemas)
        while waiting:
            part = waiting.pop()
            if part is True or part == {}:
                found.clear()  # anything goes here, null too
                break
            if isinstance(part, dict) and id(part) not in found:
                found[id(part)] = part
                waiting += [*part.get("anyOf", ()), *part.get("oneOf", ())]
                waiting += [self.referent(part)] if "$ref" in part else []
        choices = {key: part for key, part in found.items() if not part.keys() & {"$ref", "anyOf", "oneOf"}}
        if (key := frozenset(choices)) not in self._places:
            self._places[key] = _Place(self, [*choices.values()])
        return self._places[key]

    def referent(self, part: Any) -> Any:
        if not isinstance(part, dict) or "$ref" not in part:
            return part
        return self._root.get("$defs", {}).get(part["$ref"].rpartition("/")[2], True)

    def admits(self, schema: Any, kind: str) -> bool:
        return kind in admitted_types(schema, self._root)


class _Place:
    """The choices of a union, or one schema. What it works out is kept, since a list may be long."""

    def __init__(self, nulls: _Nulls, choices: list[Schema]) -> None:
        self.choices = choices
        self._nulls = nulls
        self._objects = [choice for choice in choices if nulls.admits(choice, "object")]
        self._arrays = [choice for choice in choices if nulls.admits(choice, "array")]
        self._names = {name for choice in self._objects for name in choice.get("properties", ())}
        self._positions = max((len(choice.get("prefixItems", ())) for choice in self._arrays), default=0)
        self._inner: dict[str | int | tuple[int, ...] | None, _Place] = {}

    @cached_property
    def unset(self) -> list[str]:
        """The members whose null means "not given". If any choice takes the null, it is meant."""
        optional = {
            name
            for choice in self._objects
            for name in choice.get("properties", {}).keys() - choice.get("required", ())
        }
        return [name for name in optional if not any(self._nulls.admits(s, "null") for s in self._of(name))]

    def narrowed(self, value: dict[str, Any]) -> _Place:
        """To the choices that the object's tags and members do not rule out."""
        if len(self._objects) < 2:
            return self
        fitting = tuple(at for at, choice in enumerate(self._objects) if self._may_be(value, choice))
        if fitting not in self._inner:
            self._inner[fitting] = self._nulls.place(self._objects[at] for at in fitting)
        return self._inner[fitting]

    def member(self, name: str) -> _Place:
        key = name if name in self._names else None
        if key not in self._inner:
            self._inner[key] = self._nulls.place(self._of(key))
        return self._inner[key]

    def item(self, index: int) -> _Place:
        index = min(index, self._positions)
        if index not in self._inner:
            self._inner[index] = self._nulls.place(
                first[index]
                if index < len(first := array.get("prefixItems", ()))
                else array.get("items", True)
                for array in self._arrays
            )
        return self._inner[index]

    def _of(self, name: str | None) -> list[Any]:
        """The member's schema in each choice that would read it. A model passes over unknown members."""
        found = []
        for choice in self._objects:
            if name in choice.get("properties", ()):
                found.append(choice["properties"][name])
            elif "patternProperties" in choice:
                found += choice["patternProperties"].values()
            else:
                found.append(choice.get("additionalProperties", "properties" not in choice))
        return found

    def _may_be(self, value: dict[str, Any], choice: Schema) -> bool:
        for name, declared in choice.get("properties", {}).items():
            given, part = value.get(name), self._nulls.referent(declared)
            tags = part.get("enum", [part.get("const", given)]) if isinstance(part, dict) else [given]
            if given is not None and given not in tags:
                return False
        return all(name in value for name in choice.get("required", ()))
