"""The small interfaces that the outer packages fill."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, Protocol

from agentserve.core.calls import Call
from agentserve.core.values import Reader


@dataclass(frozen=True, slots=True)
class Question:
    text: str
    reader: Reader  # holds the answer's schema, and refuses an answer that does not fit
    timeout: float | None = None


class Respondent(Protocol):
    """Whoever answers a call's questions: a two-way connection, or a task's record."""

    async def ask(self, question: Question) -> Any:
        """Publish the question and return the answer as its reader read it."""


@dataclass(frozen=True, slots=True)
class Step:
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    run: Callable[[], Awaitable[Any]]  # calls the function, on a thread if it needs one


class Journal(Protocol):
    """A task's record of its steps."""

    @property
    def step_key(self) -> str | None:
        """The stable key of the step that the current code is running in."""

    async def step(self, step: Step) -> Any:
        """The step's recorded result, running it first if there is none."""


class Outbound(Protocol):
    """Calls to other agents on behalf of a running call."""

    async def call(self, parent: Call, uri: str, params: Mapping[str, Any], **options: Any) -> Any: ...

    def stream(
        self, parent: Call, uri: str, params: Mapping[str, Any], **options: Any
    ) -> AsyncGenerator[Any, None]: ...


class Service:
    """Something that starts and stops with the server, such as a listener. Override the steps it needs.

    In order: `open`, the agents' lifespans, `start`, serving, `stop_accepting`, the dispatcher's drain,
    `close`, the lifespans' teardown, and last whatever `open` put on its stack.
    """

    async def open(self, stack: AsyncExitStack) -> None:
        """Claim ports and files. Raise SetupError here where possible: no user code has run yet."""

    async def start(self) -> None:
        """Begin taking work, and return once ready."""

    async def stop_accepting(self) -> None:
        """Take no new work, and return promptly."""

    async def close(self) -> None:
        """Deliver last events and let go, in bounded time. Also called if `start` failed."""

    def trouble(self) -> str | None:
        """Why the server is not fully ready, in words that anyone may read."""
        return None
