"""`Store` on Redis."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import orjson
from redis.commands.core import AsyncScript
from redis.exceptions import NoScriptError, RedisError, ResponseError

from agentserve.core.system.background import Background
from agentserve.storage.contract import (
    ANY,
    FORMAT,
    LOG_BYTES_READ,
    Append,
    Logged,
    Outline,
    Record,
    Store,
    StoreError,
    StoreFull,
    Survey,
    Write,
)
from agentserve.storage.redis import layout
from agentserve.storage.redis.connection import PATIENCE, Location
from agentserve.storage.redis.counters import RedisCounters
from agentserve.storage.redis.layout import index_key, record_key
from agentserve.storage.redis.memory import EVEN_IF_FULL, RESERVE, is_out_of_memory, require_room
from agentserve.storage.redis.presence import presence_at
from agentserve.storage.redis.primary import Primary
from agentserve.storage.redis.startup import prepare, survey

FAILURES = (RedisError, OSError)

_CONNECTIONS = 32
_PAGE = 1000
_MARGIN = 64 * 1024  # beyond what was refused, since the memory that Redis uses wavers
_RESUBSCRIBE_AFTER = 0.25


class RedisStore(Store):
    product = "Redis"
    replicated = True
    uses_docket = True

    def __init__(self, url: str) -> None:
        super().__init__()
        self.location = Location.parse(url)
        self.closing = contextlib.AsyncExitStack()  # unwound by `close`
        self._name = os.urandom(8).hex().encode()
        self.primary = Primary(self.location)
        self._redis = self.primary.connect(_CONNECTIONS - 1)
        self._subscriber = self.primary.connect(1, blocking=True)
        self._connections = asyncio.Semaphore(self._redis.connection_pool.max_connections)
        self._failure: list[str] = []  # replaced, with its cause, whenever Redis is not reached
        self._write, self._unlist, self._log, self._sizes = map(
            self._redis.register_script, (layout.WRITE, layout.UNLIST_EXPIRED, layout.LOG, layout.SIZES)
        )
        self._append = self._redis.register_script(layout.APPEND)
        self._outline = self._redis.register_script(layout.OUTLINE)
        self._probe = self._redis.register_script(layout.PROBE)
        self._write_anyway = self._redis.register_script(EVEN_IF_FULL + layout.WRITE)
        # Since `tidy` last found room: the bytes of the largest write refused, and of all that were made anyway.
        self._refused = self._overdrawn = 0
        self._offset = time.time() - time.monotonic()  # of Redis's clock from the monotonic one
        self.presence = presence_at(self.location, lambda key: self._ask(self._redis.exists(key)))

    def __str__(self) -> str:
        return str(self.location)

    async def survey(self) -> Survey:
        primary = Primary(self.location)
        async with contextlib.aclosing(primary.connect(1)) as redis:
            try:
                await primary.locate()
                return await survey(redis, self.location)
            finally:
                await primary.close()

    async def open(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._redis.aclose)
            stack.push_async_callback(self._subscriber.aclose)
            stack.push_async_callback(self.primary.close)
            await self.primary.locate()
            await prepare(self._redis, self.location)
            with contextlib.suppress(StoreError):
                await self.now()
            stack.push_async_callback(self.presence.stop)
            stack.push_async_callback((listening := Background()).stop)
            listening.start(self._listen())
            listening.start(self.primary.follow())
            self.closing = stack.pop_all()

    async def close(self) -> None:
        with contextlib.suppress(*FAILURES):
            await self.closing.aclose()

    async def write(self, *writes: Write) -> bool:
        try:
            return await self._write_all(writes)
        except (StoreError, asyncio.CancelledError):
            self._in_doubt.add(write.record[:2] for write in writes)
            raise

    async def _write_all(self, writes: Sequence[Write]) -> bool:
        keys = [layout.FORMAT_KEY, *(record_key(*write.record[:2]) for write in writes)]
        notice = self._notice(write.record[:2] for write in writes)
        arguments: list[Any] = [FORMAT, notice, *(part for write in writes for part in _arguments(write))]
        size = sum(write.added_bytes() for write in writes)
        try:
            if size > (_MARGIN if self._refused else RESERVE):
                await self._ask(require_room(self._redis, size))
            return bool(await self._commit(self._write, keys, arguments))
        except StoreFull:
            if any(write.creates for write in writes) or self._overdrawn + size > RESERVE:
                self._refused = max(self._refused, size)
                raise
        self._overdrawn += size
        return bool(await self._commit(self._write_anyway, keys, arguments))

    async def append(self, kind: str, appends: Sequence[Append]) -> list[bool]:
        records, (header, parts) = [(kind, one.id) for one in appends], _packed(appends)
        if len(parts) > (_MARGIN if self._refused else RESERVE):
            await self._ask(require_room(self._redis, len(parts)))
        arguments = [FORMAT, self._notice(records), record_key(kind, ""), header, parts]
        try:
            outcomes = await self._commit(self._append, [layout.FORMAT_KEY], arguments)
        except (StoreError, asyncio.CancelledError):
            self._in_doubt.add(records)
            raise
        return [digit == "1" for digit in outcomes.decode()]

    async def renew(self, record: Record) -> None:
        """Mostly one command, where a write takes a dozen."""
        last, now = self._renewed.get(record[:2]), self.clock()
        if (
            last
            and last.expires
            and record.expires
            and (now + record.expires) / 2 < last.expires <= record.expires
        ):
            with contextlib.suppress(StoreFull):
                if not await self._ask(self._redis.hset(record_key(*record[:2]), "record", record.body)):
                    return self.primary.confirm()  # it added no field, so the record is still there
        await super().renew(record)

    async def get(self, kind: str, id: str) -> Record | None:
        return _record(kind, id, await self._ask(self._redis.hmget(record_key(kind, id), layout.FIELDS)))

    async def get_many(self, kind: str, ids: Sequence[str]) -> list[Record]:
        reads = self._redis.pipeline(transaction=False)
        for id in ids:
            reads.hmget(record_key(kind, id), layout.FIELDS)
        found = zip(ids, await self._ask(reads.execute()), strict=True)
        return [record for id, fields in found if (record := _record(kind, id, fields))]

    async def find(self, kind: str, index: str, before: str | None, limit: int) -> list[Record]:
        found: list[Record] = []
        while wanted := limit - len(found):  # more than once only if one has gone
            below = "+" if before is None else f"({before}"
            ids = await self._ask(self._redis.zrevrangebylex(index_key(kind, index), below, "-", 0, wanted))
            found += await self.get_many(kind, [id.decode() for id in ids])
            if len(ids) < wanted:
                break
            before = ids[-1].decode()
        return found

    async def due(
        self, kind: str, index: str, until: float, limit: int, since: float = -math.inf
    ) -> list[str]:
        ids = await self._ask(self._redis.zrangebyscore(index_key(kind, index), since, until, 0, limit))
        return [id.decode() for id in ids]

    async def count(self, kind: str, index: str) -> int:
        return int(await self._ask(self._redis.zcard(index_key(kind, index))))

    async def sizes(self, kind: str, group: str) -> dict[str, int]:
        found = await self._ask(self._sizes([layout.group_key(kind, group)], [index_key(kind, "")]))
        return orjson.loads(found)  # type: ignore[no-any-return]

    async def log(self, kind: str, id: str, after: int, limit: int) -> list[Logged]:
        found = await self._ask(self._log([record_key(kind, id)], [after, limit, LOG_BYTES_READ]))
        return [
            Logged(seq, word.decode(), data, float(at))
            for seq, (word, at, data) in enumerate((item.split(b" ", 2) for item in found), after + 1)
        ]

    async def entry(self, kind: str, id: str, name: str) -> bytes | None:
        found: bytes | None = await self._ask(self._redis.hget(record_key(kind, id), f"entry:{name}"))
        return found

    async def entries(self, kind: str, id: str, prefix: str) -> dict[str, bytes]:
        async def scan() -> dict[str, bytes]:
            found = self._redis.hscan_iter(record_key(kind, id), f"entry:{prefix}*", _PAGE)
            return {name.decode().removeprefix("entry:"): value async for name, value in found}

        entries: dict[str, bytes] = await self._ask(scan())
        return entries

    async def scan(self, kind: str) -> AsyncIterator[Record]:
        prefix, cursor = record_key(kind, ""), None
        while cursor != 0:
            cursor, keys = await self._ask(self._redis.scan(cursor or 0, prefix + "*", _PAGE))
            for record in await self.get_many(kind, [key.decode().removeprefix(prefix) for key in keys]):
                yield record

    async def scan_keys(self) -> AsyncIterator[tuple[str, str]]:
        cursor = None
        while cursor != 0:
            cursor, keys = await self._ask(self._redis.scan(cursor or 0, layout.PREFIX + "*", _PAGE, "hash"))
            checks = self._redis.pipeline(transaction=False)
            for key in keys:
                checks.hexists(key, "indexes")  # which Docket's hashes lack
            for key, is_record in zip(keys, await self._ask(checks.execute()), strict=True):
                if is_record:
                    _, kind, id = key.decode().split(":", 2)
                    yield kind, id

    async def outline(self, kind: str, id: str) -> Outline:
        first, names = await self._ask(self._outline([record_key(kind, id)]))
        return Outline(max(first - 1, 0), sorted(name.decode() for name in names))

    async def now(self) -> float:
        asked = time.monotonic()
        seconds, microseconds = await self._ask(self._redis.time())
        now = float(seconds + microseconds / 1e6)
        # Moved only as far as this answer proves it wrong, so a slow one does not shake the clock.
        self._offset = min(max(self._offset, now - time.monotonic()), now - asked)
        return now

    def clock(self) -> float:
        return time.monotonic() + self._offset

    async def tidy(self) -> None:
        try:
            while await self._ask(self._unlist([layout.FORMAT_KEY], [FORMAT, _PAGE])) == _PAGE:
                pass
        except StoreError:
            self._renewed.clear()  # the format may have changed, which only a whole write checks
            raise
        if self._refused:
            await self._ask(require_room(self._redis, min(self._refused, RESERVE) + _MARGIN))
        await self._commit(self._probe, [], [])
        self._refused = self._overdrawn = 0

    def counters(self, folder: Callable[[], Path]) -> RedisCounters:
        return RedisCounters(self.primary)

    async def _commit(self, script: AsyncScript, keys: list[str], arguments: list[Any]) -> Any:
        """What the script returns, which is 0 only if it has written nothing."""
        run = (
            self._replicated(script, keys, arguments)
            if self.location.min_replicas
            else script(keys, arguments)
        )
        if written := await self._ask(run):
            self.primary.confirm()
        return written

    async def _replicated(self, script: AsyncScript, keys: list[str], arguments: list[Any]) -> Any:
        """WAIT covers only the writes of its own connection, hence the pipeline."""
        wanted = self.location.min_replicas
        patience = self._redis.connection_pool.connection_kwargs["socket_timeout"] / 2

        async def run(*command: str) -> list[Any]:
            steps = self._redis.pipeline(transaction=False)
            steps.execute_command(*command, len(keys), *keys, *arguments)
            steps.wait(wanted, math.ceil(patience * 1000))
            return await steps.execute(raise_on_error=False)  # its own errors would quote the arguments

        written, copies = await run("EVALSHA", script.sha)
        if isinstance(written, NoScriptError):
            written, copies = await run("EVAL", str(script.script))
        for reply in (written, copies):
            if isinstance(reply, Exception):
                raise reply
        if written and copies < wanted:  # as if silent, so that those behind it do not each wait in turn
            raise RedisError(f"{copies} of its replicas confirmed a write, and `min_replicas` is {wanted}")
        return written

    async def _ask(self, command: Any) -> Any:
        """Commands wait in order. redis-py's pool lets newcomers pass, until those that wait time out."""
        before = self._failure
        with contextlib.closing(command):
            async with self._connections:
                if self._failure is not before:  # or each would wait out a silent Redis in its turn
                    raise StoreError(*self._failure)
                try:
                    with self.primary.noticing_failover():
                        return await command
                except FAILURES as error:
                    if is_out_of_memory(error):
                        raise StoreFull(f"Redis at {self.location} has reached its `maxmemory`") from None
                    cause = f"Redis at {self.location}: {error}"
                    if not isinstance(error, ResponseError):
                        self._failure = [cause]
                    raise StoreError(cause) from None

    async def _listen(self) -> None:
        while True:
            with contextlib.suppress(*FAILURES):
                async with self._subscriber.pubsub() as channel:
                    await channel.subscribe(layout.CHANGES)
                    await self._relay(channel)
            self.missed_changes()
            await asyncio.sleep(_RESUBSCRIBE_AFTER)

    async def _relay(self, channel: Any) -> None:
        """Returns if the connection goes silent, which a cut network does without closing it."""
        pinged = False
        while True:
            message = await channel.get_message(timeout=PATIENCE)
            if message is None:
                if pinged:
                    return
                await channel.ping()
            elif message["type"] == "subscribe":
                self.missed_changes()
            elif message["type"] == "message":
                self._hear(message["data"])
            pinged = message is None

    def _notice(self, records: Iterable[tuple[str, str]]) -> bytes:
        return b"%b %b" % (self._name, orjson.dumps([*records]))

    def _hear(self, notice: bytes) -> None:
        writer, _, text = notice.partition(b" ")
        if (own := writer == self._name) and not self._in_doubt:
            return
        try:
            records = [(str(kind), str(id)) for kind, id in orjson.loads(text)]
        except (ValueError, TypeError):  # a channel is shared by all databases
            return
        for record in records:
            if not own or record in self._in_doubt:
                self._changed(*record)


def _record(kind: str, id: str, fields: list[Any]) -> Record | None:
    revision, body, indexes, expires = fields
    if revision is None:
        return None
    return Record(kind, id, int(revision), body, orjson.loads(indexes), float(expires) if expires else None)


def _stored(item: Logged) -> bytes:
    return b"%b %b %b" % (item.kind.encode(), orjson.dumps(item.at), item.data)


def _packed(appends: Sequence[Append]) -> tuple[bytes, bytes]:
    """As `layout.APPEND` takes them."""
    header, parts = [], []
    for one in appends:
        header.append(
            row := [one.id, str(one.expected), str(one.revision), one.indexes_json() or "", len(one.body)]
        )
        parts.append(one.body)
        for item in one.items:
            parts.append(stored := _stored(item))
            row += f"event:{item.seq}", len(stored)
    return orjson.dumps(header), b"".join(parts)


def _arguments(write: Write) -> list[Any]:
    """As `layout.WRITE` takes them. A number that Lua would round is sent as text."""
    record, indexes = write.record, write.record.indexes_json()
    fields = {"record": record.body, "revision": record.revision, "indexes": indexes}
    fields["expires"] = "" if record.expires is None else record.expires
    fields |= {f"event:{item.seq}": _stored(item) for item in write.append}
    fields |= {f"entry:{name}": value for name, value in write.entries.items() if value is not None}
    pairs = [] if write.delete else [part for pair in fields.items() for part in pair]
    header = {
        "count": len(pairs),
        "indexes": indexes,
        "dropped": [f"entry:{name}" for name, value in write.entries.items() if value is None],
        "trim": write.trim,
    }
    if write.expected != ANY:
        header["expected"] = str(write.expected or "")
    if write.cut_after is not None:  # what is appended has overwritten the first of them
        header["cut"] = write.cut_after + len(write.append) + 1
    if record.expires is not None:
        header["expires"] = str(math.ceil(min(max(record.expires, 1), 1e12) * 1000))
    return [orjson.dumps(header), *pairs]
