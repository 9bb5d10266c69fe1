"""Calls from a skill to other agents: the port that makes them, and the handle that `ctx.submit` returns."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any, Protocol, TypeVar, Unpack, overload

from agentserve.core.blobs import Blob, Content
from agentserve.core.calls import Call
from agentserve.core.outbound.options import ContextOptions
from agentserve.core.ports import Child
from agentserve.core.problems import Problem
from agentserve.core.sync_steps import Wait

T = TypeVar("T")


class Outbound(Protocol):
    """Calls to other agents on behalf of a running call."""

    async def call(self, parent: Call, uri: str, params: Mapping[str, Any], **options: Any) -> Any: ...

    def stream(
        self, parent: Call, uri: str, params: Mapping[str, Any], **options: Any
    ) -> AsyncGenerator[Any, None]: ...

    async def submit(self, parent: Call, uri: str, params: Mapping[str, Any], **options: Any) -> Child: ...

    async def result(self, parent: Call, child: Child, **options: Any) -> Any: ...

    async def cancel(self, parent: Call, child: Child, *, recorded: bool = True) -> None: ...

    def content(self, parent: Call, blob: Blob) -> Content:
        """Another server's file, by its URL. Raises `not-found` if that is not a signed file's."""


class ChildTask:
    """A task that a skill has submitted. In a task, what its methods return is recorded like a step."""

    def __init__(self, outbound: Outbound, parent: Call, child: Child) -> None:
        self.id = child.id
        """The task's id."""
        self.uri = child.uri
        """The URI that it was submitted to."""
        self._outbound = outbound
        self._parent = parent
        self._child = child

    def __repr__(self) -> str:
        return f"ChildTask({self.id!r})"

    @overload
    async def result(self, *, returns: type[T], **options: Unpack[ContextOptions]) -> T: ...
    @overload
    async def result(self, *, returns: Any = Any, **options: Unpack[ContextOptions]) -> Any: ...
    async def result(self, *, returns: Any = Any, **options: Unpack[ContextOptions]) -> Any:
        """Wait for the end, or raise the child's problem. Giving up, as by `timeout`, leaves it running."""
        with from_upstream(self.uri):
            return await self._outbound.result(self._parent, self._child, returns=returns, **options)

    async def cancel(self) -> None:
        """Cancel the child, unless it has ended. Raises a Problem if its server refuses or cannot be reached."""
        with from_upstream(self.uri):
            await self._outbound.cancel(self._parent, self._child)


class SyncChildTask:
    """`ChildTask` for a skill that is not async. Its methods block."""

    def __init__(self, child: ChildTask, wait: Wait) -> None:
        self.id = child.id
        """As `ChildTask.id`."""
        self.uri = child.uri
        """As `ChildTask.uri`."""
        self._child = child
        self._wait = wait

    def __repr__(self) -> str:
        return f"SyncChildTask({self.id!r})"

    @overload
    def result(self, *, returns: type[T], **options: Unpack[ContextOptions]) -> T: ...
    @overload
    def result(self, *, returns: Any = Any, **options: Unpack[ContextOptions]) -> Any: ...
    def result(self, *, returns: Any = Any, **options: Unpack[ContextOptions]) -> Any:
        """As `ChildTask.result`."""
        return self._wait(lambda: self._child.result(returns=returns, **options))

    def cancel(self) -> None:
        """As `ChildTask.cancel`."""
        self._wait(self._child.cancel)


@contextlib.contextmanager
def from_upstream(uri: str) -> Iterator[None]:
    """Marks another agent's problem, which must not pass for this agent's own."""
    try:
        yield
    except Problem as problem:
        problem.upstream = label_of(uri)
        raise


def label_of(uri: object) -> str:
    """A callee's URI without the query, which holds parameters."""
    return str(uri).partition("?")[0]
