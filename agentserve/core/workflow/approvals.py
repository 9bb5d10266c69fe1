"""What `ctx.approval` asks for, and what it returns."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict, StrictBool, with_config
from typing_extensions import NotRequired, TypedDict  # noqa: UP035 - Pydantic needs this TypedDict

from agentserve.core.principals import Principal
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.core.workflow.steps import StepTimeout


@dataclass(frozen=True)
class Decision:
    """The answer to `ctx.approval`. It is true if approved."""

    approved: bool
    """Whether the answer was yes."""
    by: Principal | None = None
    """Who answered; None for an anonymous caller."""
    note: str | None = None
    """The reason that they gave, if any."""

    def __bool__(self) -> bool:
        return self.approved


@with_config(ConfigDict(extra="forbid"))
class _Answer(TypedDict):
    approved: StrictBool
    note: NotRequired[str | None]


# It is a `Decision` less its `by`, which the server adds, so its schema goes by that name.
_Answer.__name__ = _Answer.__qualname__ = Decision.__name__
ANSWER: Any = StrictBool | _Answer


def decision_of(answer: Any, by: Principal | None) -> Decision:
    """`answer` fits ANSWER, or is JSON text that does."""
    answer = jsontext.loads(answer.encode()) if isinstance(answer, str) else answer
    if isinstance(answer, bool):
        return Decision(answer, by)
    return Decision(answer["approved"], by, answer.get("note"))


@contextlib.contextmanager
def expiring_as_timeout() -> Iterator[None]:
    """Makes a question's `timeout` a TimeoutError too, as those of a step and a signal are."""
    try:
        yield
    except Problem as problem:
        if problem.code != "timeout":
            raise
        raise StepTimeout.of("timeout", problem.detail) from problem
