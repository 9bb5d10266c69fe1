"""A bounded queue between many calls and one writer, which sends what has gathered in a single write."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from agentserve.core.system.background import wake

T = TypeVar("T")

_HIGH_WATER = 64 * 1024


class Outbox(Generic[T]):
    """Once closed it drops what it is given, so that producers need no error handling."""

    def __init__(self) -> None:
        self.closed = False
        self._items: list[T] = []
        self._size = 0
        self._waiting = 0
        self._filled: asyncio.Future[None] | None = None  # what the writer waits for
        self._room: asyncio.Future[None] | None = None  # what the producer whose turn it is waits for
        self._turn = asyncio.Lock()

    async def put(self, item: T, size: int) -> None:
        """Waits while the writer is behind. Items keep the order of the calls to `put`."""
        if self._size >= _HIGH_WATER or self._waiting:
            self._waiting += 1
            try:
                async with self._turn:
                    while self._size >= _HIGH_WATER and not self.closed:
                        self._room = asyncio.get_running_loop().create_future()
                        await self._room
            finally:
                self._waiting -= 1
        self._add(item, size)

    def put_nowait(self, item: T, size: int) -> bool:
        """False, with nothing queued, if `put` would wait."""
        if self._size >= _HIGH_WATER or self._waiting:
            return False
        self._add(item, size)
        return True

    def _add(self, item: T, size: int) -> None:
        if not self.closed:
            if not self._items:
                wake(self._filled)
            self._items.append(item)
            self._size += size

    def offer(self, item: T) -> None:
        """Queue something that only matters on a silent line, such as a heartbeat."""
        if not self._items:
            self._add(item, 0)

    def close(self) -> None:
        """What is queued is still written."""
        self.closed = True
        wake(self._filled)
        wake(self._room)

    async def take(self) -> list[T]:
        """Everything queued, once there is something. Empty when closed and drained."""
        while not self._items and not self.closed:
            # Asking for the running loop is a system call, in Python 3.11.
            loop = self._filled.get_loop() if self._filled else asyncio.get_running_loop()
            self._filled = loop.create_future()
            await self._filled
        items, self._items, self._size = self._items, [], 0
        if self._waiting:
            wake(self._room)
        return items

    async def pump(self, write: Callable[[list[T]], Awaitable[None]]) -> None:
        """Write until closed. `write` must bound its own wait; if it raises, the outbox closes."""
        try:
            while items := await self.take():
                await write(items)
        finally:
            self.close()
