"""A connection to the Redis that replicas share."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlencode, urlsplit
from weakref import WeakSet

from redis.asyncio import BlockingConnectionPool, ConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from agentserve.core.problems import SetupError
from agentserve.core.system import forks, open_files
from agentserve.core.system.sockets import abort

PATIENCE = 5
_POLL_SECONDS = 0.002
_NOT_A_URL = (
    "--store should look like redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS. "
    "Percent-encode any of / ? # @ [ ] % in the password."
)
_NOT_A_SENTINEL_URL = (
    "--store should look like redis+sentinel://:PASSWORD@HOST:26379,HOST:26379/SERVICE/0, or rediss+sentinel:// "
    "for TLS. Percent-encode any of / ? # @ [ ] % in the password."
)
_SENTINEL_PORT = 26379
_SENTINEL_PATIENCE = 1  # before the next is asked

Address = tuple[str, int]


@dataclass(frozen=True)
class Location:
    """Where a Redis store is. Only `str(location)` may be shown, as the URL can hold a password."""

    shown: str
    check_durability: bool
    _base: str = field(repr=False)
    _options: dict[str, str] = field(repr=False)
    min_replicas: int = 0  # how many of Redis's own must have a write before it counts
    service: str = ""  # the Sentinels' name for the primary
    sentinels: tuple[str, ...] = field(default=(), repr=False)  # their URLs

    def __str__(self) -> str:
        return self.shown

    def url(self, **defaults: object) -> str:
        """For redis-py. Options that the operator wrote win over `defaults`.

        With Sentinels, its host and port are to be replaced by those that they name.
        """
        return f"{self._base}?{urlencode(defaults | self._options)}"

    @classmethod
    def parse(cls, url: str) -> Location:
        # A password with a stray delimiter spills into the other parts, so no message repeats any part.
        watched = url.partition("://")[0].lower().endswith("+sentinel")
        malformed = SetupError(_NOT_A_SENTINEL_URL if watched else _NOT_A_URL)
        try:
            parts, hosts, service = (
                _split_sentinels(url.strip()) if watched else (urlsplit(url.strip()), [], "")
            )
            usable = parts.hostname and parts.port != 0 and re.fullmatch(r"/?\d*", parts.path)
        except ValueError:
            raise malformed from None
        options = dict(parse_qsl(parts.query, keep_blank_values=True))
        if not usable or parts.fragment or any("@" in name for name in options):
            raise malformed
        options.pop("decode_responses", None)  # a URL shared with another program may have it; we read bytes
        durability = options.pop("durability", None)
        if durability not in (None, "unchecked"):
            raise SetupError("In --store, the only value of the option `durability` is `unchecked`.")
        if not (min_replicas := options.pop("min_replicas", "0")).isdecimal():
            raise SetupError("In --store, the option `min_replicas` is a whole number, such as 1.")
        shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        sentinels: tuple[str, ...] = ()
        if watched:
            shown = f"{parts.scheme}+sentinel://{','.join(hosts)}/{quote(service)}{parts.path}"
            own = {name: options.pop(f"sentinel_{name}", "") for name in ("username", "password")}
            own |= {name: value for name, value in options.items() if name.startswith("ssl_")}
            timeouts = dict.fromkeys(["socket_timeout", "socket_connect_timeout"], _SENTINEL_PATIENCE)
            query = urlencode({**own, **timeouts, "protocol": 2})
            sentinels = tuple(f"{parts.scheme}://{host}?{query}" for host in hosts)
        location = cls(
            shown,
            durability is None,
            f"{parts.scheme}://{parts.netloc}{parts.path}",
            options,
            int(min_replicas),
            service,
            sentinels,
        )
        try:
            ConnectionPool.from_url(location.url()).make_connection()  # type: ignore[no-untyped-call]
        except Exception:
            raise SetupError("--store has an option after its `?` that redis-py does not accept.") from None
        return location


def _split_sentinels(url: str) -> tuple[SplitResult, list[str], str]:
    """An ordinary URL at the first Sentinel, the address of each, and the service. Raises ValueError."""
    found = re.fullmatch(r"(\w+)\+\w+://([^/?#]*@)?([^/?#@]+)/([^/?#@]+)(.*)", url)
    if found is None:
        raise ValueError
    scheme, login, listed, service, rest = found.groups("")
    hosts = []
    for host in listed.split(","):
        if not (parts := urlsplit(f"//{host}")).hostname or parts.port == 0:
            raise ValueError
        hosts.append(host if parts.port else f"{host.removesuffix(':')}:{_SENTINEL_PORT}")
    return urlsplit(f"{scheme}://{login}{hosts[0]}{rest}"), hosts, unquote(service)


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


def redial(pool: Any, address: Address | None, interrupt: bool) -> None:
    """Make each connection dial again, at `address` if there is one.

    One that is in use first gets its reply, unless `interrupt`.
    """
    if address is not None:
        pool.connection_kwargs["host"], pool.connection_kwargs["port"] = address
    for connection in (*pool._available_connections, *pool._in_use_connections):
        if address is not None:
            connection.host, connection.port = address
        busy = connection in pool._in_use_connections
        if busy:
            connection.mark_for_reconnect()
        if connection._writer is not None and (interrupt or not busy):
            abort(connection._writer.transport)
            if not busy:  # or it could be handed out before the loop has told it
                connection._reader.feed_eof()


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
