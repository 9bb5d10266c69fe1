"""The task store on Redis."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any

from redis.exceptions import RedisError

from agentserve.core.background import Background
from agentserve.storage.redis.connection import PATIENCE, connect
from agentserve.tasks.record import ANONYMOUS, FORMAT, INDEXES, Index, Logged, Task
from agentserve.tasks.redis import layout
from agentserve.tasks.redis.location import Location
from agentserve.tasks.redis.startup import prepare
from agentserve.tasks.store import Change, StoreError, Swap, read_task

FAILURES = (RedisError, OSError)

_CONNECTIONS = 32
_EVENT_BYTES = 1 << 20  # a read of the log stops once it holds this much
_FIELDS_PER_SCAN = 1000
_RESUBSCRIBE_AFTER = 0.25
_INDEX_KEYS = [layout.index_key(index) for index in INDEXES]


class RedisStore:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.closing = contextlib.AsyncExitStack()  # unwound by `close`
        self._name = os.urandom(8).hex()
        self._redis = connect(location.url(), _CONNECTIONS)
        self._write, self._erase, self._swap, self._events = map(
            self._redis.register_script, (layout.WRITE, layout.ERASE, layout.SWAP, layout.EVENTS)
        )

    async def open(self, changed: Callable[[str | None], None]) -> None:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._redis.aclose)
            await prepare(self._redis, self.location)
            stack.push_async_callback((listening := Background()).stop)
            listening.start(self._listen(changed))
            self.closing = stack.pop_all()

    async def close(self) -> None:
        with contextlib.suppress(*FAILURES):
            await self.closing.aclose()

    async def write(self, change: Change) -> bool:
        task, swap = change.task, change.swap
        keys = [layout.FORMAT_KEY, layout.task_key(task.id), *_INDEX_KEYS]
        owner = "" if task.owner == ANONYMOUS else layout.owner_key(task.owner)
        args: list[Any] = [FORMAT, task.id, task.revision, task.encode(), owner, self._name]
        args += ["" if at is None else at for at in task.schedule()]
        args += _swap_arguments(swap) if swap else ["", "", ""]
        if swap:
            keys.append(layout.value_key(swap.key))
        for event in change.events:
            args += f"event:{event.seq}", f"{event.kind} {event.at!r} ".encode() + event.data
        for name, value in change.entries.items():
            args += f"entry:{name}", value
        return bool(await self._ask(self._write(keys, args)))

    async def erase(self, task_id: str) -> None:
        keys = [layout.FORMAT_KEY, layout.task_key(task_id), *_INDEX_KEYS]
        await self._ask(self._erase(keys, [FORMAT, task_id, self._name]))

    async def load(self, task_id: str) -> Task | None:
        record = await self._ask(self._redis.hget(layout.task_key(task_id), "record"))
        return None if record is None else read_task(record)

    async def events(self, task_id: str, after: int, limit: int) -> list[Logged]:
        found = await self._ask(self._events([layout.task_key(task_id)], [after, limit, _EVENT_BYTES]))
        return [
            Logged(seq, kind.decode(), data, float(at))
            for seq, (kind, at, data) in enumerate((event.split(b" ", 2) for event in found), after + 1)
        ]

    async def entry(self, task_id: str, name: str) -> bytes | None:
        found: bytes | None = await self._ask(self._redis.hget(layout.task_key(task_id), f"entry:{name}"))
        return found

    async def entries(self, task_id: str, prefix: str) -> dict[str, bytes]:
        async def scan() -> dict[str, bytes]:
            found = self._redis.hscan_iter(layout.task_key(task_id), f"entry:{prefix}*", _FIELDS_PER_SCAN)
            return {name.decode().removeprefix("entry:"): value async for name, value in found}

        entries: dict[str, bytes] = await self._ask(scan())
        return entries

    async def owned(self, owner: str, before: str | None, limit: int) -> list[Task]:
        tasks: list[Task] = []
        while len(tasks) < limit:  # more than once only if one was erased in between
            below = "+" if before is None else f"({before}"
            wanted = limit - len(tasks)
            ids = await self._ask(self._redis.zrevrangebylex(layout.owner_key(owner), below, "-", 0, wanted))
            reads = self._redis.pipeline(transaction=False)
            for task_id in ids:
                before = task_id.decode()
                reads.hget(layout.task_key(task_id.decode()), "record")
            tasks += [read_task(record) for record in await self._ask(reads.execute()) if record]
            if len(ids) < wanted:
                break
        return tasks

    async def due(self, index: Index, until: float, limit: int) -> list[str]:
        ids = await self._ask(self._redis.zrangebyscore(layout.index_key(index), "-inf", until, 0, limit))
        return [task_id.decode() for task_id in ids]

    async def count(self, index: Index) -> int:
        return int(await self._ask(self._redis.zcard(layout.index_key(index))))

    async def get(self, key: str) -> bytes | None:
        found: bytes | None = await self._ask(self._redis.get(layout.value_key(key)))
        return found

    async def swap(self, swap: Swap) -> bool:
        keys = [layout.FORMAT_KEY, layout.value_key(swap.key)]
        return bool(await self._ask(self._swap(keys, [FORMAT, *_swap_arguments(swap)])))

    async def tidy(self) -> None:
        """Redis expires values by itself, so this only shows that it takes a write."""
        await self.swap(Swap(f"probe:{os.urandom(8).hex()}", None, b"", time.time() + 1))

    async def _ask(self, command: Awaitable[Any]) -> Any:
        try:
            return await command
        except FAILURES as error:
            raise StoreError(f"Redis at {self.location}: {error}") from None

    async def _listen(self, changed: Callable[[str | None], None]) -> None:
        while True:
            with contextlib.suppress(*FAILURES):
                async with self._redis.pubsub() as channel:
                    await channel.subscribe(layout.CHANGES)
                    await self._relay(channel, changed)
            changed(None)
            await asyncio.sleep(_RESUBSCRIBE_AFTER)

    async def _relay(self, channel: Any, changed: Callable[[str | None], None]) -> None:
        """Returns if the connection goes silent, which a cut network does without closing it."""
        pinged = False
        while True:
            message = await channel.get_message(timeout=PATIENCE)
            if message is None:
                if pinged:
                    return
                await channel.ping()
            elif message["type"] == "subscribe":
                changed(None)
            elif message["type"] == "message":
                writer, _, task_id = message["data"].decode(errors="replace").partition(" ")
                if writer != self._name:
                    changed(task_id)
            pinged = message is None


def _swap_arguments(swap: Swap) -> list[Any]:
    values = (b"" if value is None else b"=" + value for value in (swap.expected, swap.value))
    return [*values, "" if swap.expires is None else max(1, math.ceil(swap.expires * 1000))]
