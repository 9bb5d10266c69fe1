"""A connection to the Redis that replicas share."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit
from weakref import WeakSet

from redis.asyncio import BlockingConnectionPool, ConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from agentserve.core.problems import SetupError
from agentserve.core.system import forks, open_files

PATIENCE = 5
_POLL_SECONDS = 0.002
_NOT_A_URL = (
    "--store should look like redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS. "
    "Percent-encode any of / ? # @ [ ] in the password."
)


@dataclass(frozen=True)
class Location:
    """Where a Redis store is. Only `str(location)` may be shown, as the URL can hold a password."""

    shown: str
    check_durability: bool
    _base: str = field(repr=False)
    _options: dict[str, str] = field(repr=False)

    def __str__(self) -> str:
        return self.shown

    def url(self, **defaults: object) -> str:
        """For redis-py. Options that the operator wrote win over `defaults`."""
        return f"{self._base}?{urlencode(defaults | self._options)}"

    @classmethod
    def parse(cls, url: str) -> Location:
        # A password with a stray delimiter spills into the other parts, so no message repeats any part.
        try:
            parts = urlsplit(url.strip())
            usable = parts.hostname and parts.port != 0 and re.fullmatch(r"/?\d*", parts.path)
        except ValueError:
            raise SetupError(_NOT_A_URL) from None
        options = dict(parse_qsl(parts.query, keep_blank_values=True))
        if not usable or parts.fragment or any("@" in name for name in options):
            raise SetupError(_NOT_A_URL)
        options.pop("decode_responses", None)  # a URL shared with another program may have it; we read bytes
        durability = options.pop("durability", None)
        if durability not in (None, "unchecked"):
            raise SetupError("In --store, the only value of the option `durability` is `unchecked`.")
        location = cls(
            f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}",
            durability is None,
            f"{parts.scheme}://{parts.netloc}{parts.path}",
            options,
        )
        try:
            ConnectionPool.from_url(location.url()).make_connection()  # type: ignore[no-untyped-call]
        except Exception:
            raise SetupError("--store has an option after its `?` that redis-py does not accept.") from None
        return location


def connect(url: str, connections: int = 16) -> Redis:
    """Dials nothing yet. Options in the URL win over those here."""
    pool = _Pool.from_url(
        url,
        protocol=2,
        max_connections=connections,
        timeout=PATIENCE,
        socket_timeout=PATIENCE,
        socket_connect_timeout=PATIENCE,
        # A write that was made but not confirmed would, if sent again, seem to have lost a race.
        retry=Retry(NoBackoff(), 0),
    )
    pool.connection_class = _cancellable(pool.connection_class)
    _pools.add(pool)
    return Redis.from_pool(pool)


def descriptors_of(pools: Iterable[Any]) -> Iterator[int]:
    """Those of the pools' open connections."""
    for pool in pools:
        for connection in (*pool._available_connections, *pool._in_use_connections):
            if connection._writer is not None and not connection._writer.is_closing():
                yield connection._writer.get_extra_info("socket").fileno()


_pools: WeakSet[ConnectionPool] = WeakSet()
forks.withhold(lambda: descriptors_of(_pools))


class _Pool(BlockingConnectionPool):
    """Shares the connections that it has while there is no descriptor for another.

    redis-py would hand out the one that has just failed to connect, again and again, ahead of those that work.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._turn = asyncio.Lock()

    async def get_connection(self, *arguments: Any, **options: Any) -> Any:
        if (connection := await self._unless_out_of_descriptors()) is not None:
            return connection
        async with asyncio.timeout(PATIENCE), self._turn:  # so only one polls
            while True:
                idle = self._available_connections
                idle.sort(key=lambda connection: connection.is_connected)  # the last is handed out first
                if (connection := await self._unless_out_of_descriptors()) is not None:
                    return connection
                await asyncio.sleep(_POLL_SECONDS)

    async def _unless_out_of_descriptors(self) -> Any:
        try:
            return await super().get_connection()  # type: ignore[no-untyped-call]
        except (RedisError, OSError) as error:
            if not open_files.ran_out(error):
                raise
        open_files.report("connecting to Redis")
        return None


def _cancellable(connection_class: Any) -> Any:
    """redis-py sends inside `asyncio.wait_for`, which on Python 3.11 drops a cancellation that comes as it ends."""

    class Cancellable(connection_class):  # type: ignore[misc]
        async def send_packed_command(self, *arguments: Any, **options: Any) -> None:
            task = asyncio.current_task()
            assert task is not None
            before = task.cancelling()
            try:
                await super().send_packed_command(*arguments, **options)
            finally:
                if task.cancelling() > before:
                    await self.disconnect(nowait=True)  # or the next command would read this one's reply
                    raise asyncio.CancelledError

    return Cancellable
