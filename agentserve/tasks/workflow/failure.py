"""Finds the steps that a task failed at, and those that it ran in cleaning up, for a retry."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import orjson

ENTRY = "failure"
# An exception keeps its frames alive, and the one that ends a skill is among the latest.
_MOST_KEPT = 32


class Failure(NamedTuple):
    """Names of records."""

    steps: list[str]
    cleanup: list[str]

    def encode(self) -> bytes:
        return orjson.dumps(self._asdict())

    @classmethod
    def decode(cls, text: bytes | None) -> Failure:
        return cls(**orjson.loads(text)) if text else cls([], [])


class ExceptionLog:
    """Which records each exception has passed through, and which were begun while it was being handled."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[BaseException, Failure]] = {}

    def of(self, error: BaseException) -> Failure:
        self._known[id(error)] = known = self._known.pop(id(error), None) or (error, Failure([], []))
        if len(self._known) > _MOST_KEPT:
            del self._known[next(iter(self._known))]
        return known[1]

    def explain(self, error: BaseException) -> Failure:
        """For the exception that ended the skill."""
        found = list(self._behind(error, (), set()))
        return Failure(*([name for each in found for name in each[part]] for part in range(2)))

    def clear(self) -> None:
        self._known.clear()

    def _behind(
        self, error: BaseException | None, inside: tuple[str, ...], seen: set[int]
    ) -> Iterator[Failure]:
        """Past a step's exception, only its own inner steps count. Any other was being handled by that step."""
        while error is not None and id(error) not in seen:
            seen.add(id(error))
            _, own = self._known.get(id(error), (error, Failure([], [])))
            if inside:
                own = Failure(*([name for name in part if name.startswith(inside)] for part in own))
            yield own
            inside = tuple(f"{name}/" for name in own.steps) or inside
            for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
                yield from self._behind(member, inside, seen)
            error = error.__cause__ or error.__context__
