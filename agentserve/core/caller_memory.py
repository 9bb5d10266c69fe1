"""`ctx.memory`, and the port behind it."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar, overload

from agentserve.core.calls import Call
from agentserve.core.ports import Activity
from agentserve.core.problems import Problem, quoted
from agentserve.core.sync_steps import Wait
from agentserve.core.values.decoder import reader_for
from agentserve.core.values.encoder import to_json
from agentserve.core.workflow.steps import Step

T = TypeVar("T")
D = TypeVar("D")


class MemoryStore(Protocol):
    """The values of each call's caller and agent. Keys and values are JSON text. Each method raises Problems."""

    async def get(self, call: Call, key: str) -> str | None: ...

    async def put(self, call: Call, key: str, value: str | None) -> None:
        """None deletes it."""

    async def items(self, call: Call) -> dict[str, str]: ...


class Memory:
    """Values that are kept for this caller and this agent, across conversations.

    In a task each use is recorded like a step. Each raises `forbidden` for an anonymous caller.
    """

    def __init__(self, store: MemoryStore, call: Call) -> None:
        self._store = store
        self._call = call

    @overload
    async def get(self, key: str, *, returns: type[T]) -> T | None: ...
    @overload
    async def get(self, key: str, default: D, *, returns: type[T]) -> T | D: ...
    @overload
    async def get(self, key: str, default: Any = None, *, returns: Any = Any) -> Any: ...
    async def get(self, key: str, default: Any = None, *, returns: Any = Any) -> Any:
        """The value as plain JSON data or as the type `returns`, or else `default`.

        Raises `conflict` if it does not fit that type.
        """
        name = _as_json(key)
        text = await self._use("get", name, lambda: self._store.get(self._call, name))
        return default if text is None else _read(key, text, returns)

    async def set(self, key: str, value: Any) -> None:
        """Keep a value, which is durable once this returns.

        Raises ValueError if JSON cannot hold it, and `too-large` or `conflict` at a limit.
        """
        name, text = _as_json(key), to_json(value).decode()
        await self._use("set", name, lambda: self._store.put(self._call, name, text))

    async def delete(self, key: str) -> None:
        """Forget a key, if it is there."""
        name = _as_json(key)
        await self._use("delete", name, lambda: self._store.put(self._call, name, None))

    async def items(self) -> list[tuple[str, Any]]:
        """Every key with its value as plain JSON data, in the order of the keys."""
        found = await self._use("items", "", lambda: self._store.items(self._call))
        texts = sorted((json.loads(name), text) for name, text in found.items())
        return [(key, _read(key, text, Any)) for key, text in texts]

    async def _use(self, verb: str, key: str, use: Callable[[], Awaitable[T]]) -> T:
        """A rerun finds the record by the key alone, since a value such as the time may vary."""
        if (journal := self._call.journal) is None:
            return await use()
        outcome: T = await journal.run(Activity("memory", Step(f"memory.{verb}"), [key], lambda _: use()))
        return outcome


class SyncMemory:
    """`Memory` for code that is not async. Its methods block."""

    def __init__(self, memory: Memory, wait: Wait) -> None:
        self._memory = memory
        self._wait = wait

    @overload
    def get(self, key: str, *, returns: type[T]) -> T | None: ...
    @overload
    def get(self, key: str, default: D, *, returns: type[T]) -> T | D: ...
    @overload
    def get(self, key: str, default: Any = None, *, returns: Any = Any) -> Any: ...
    def get(self, key: str, default: Any = None, *, returns: Any = Any) -> Any:
        """As `Memory.get`."""
        return self._wait(lambda: self._memory.get(key, default, returns=returns))

    def set(self, key: str, value: Any) -> None:
        """As `Memory.set`."""
        self._wait(lambda: self._memory.set(key, value))

    def delete(self, key: str) -> None:
        """As `Memory.delete`."""
        self._wait(lambda: self._memory.delete(key))

    def items(self) -> list[tuple[str, Any]]:
        """As `Memory.items`."""
        items: list[tuple[str, Any]] = self._wait(self._memory.items)
        return items


def _as_json(key: object) -> str:
    """In ASCII, which keeps even a lone surrogate."""
    if not isinstance(key, str):
        raise TypeError(f"A key of ctx.memory is a string, not {type(key).__name__}.")
    return json.dumps(key)


def _read(key: str, text: str, kind: Any) -> Any:
    try:
        return reader_for(kind).read(text.encode(), f"The value that is remembered as {quoted(key)}")
    except Problem as problem:
        detail = f"{problem.detail} Set it anew, or read it without `returns`."
        raise Problem.of("conflict", detail) from None
