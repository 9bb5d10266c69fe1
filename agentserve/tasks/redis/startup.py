"""What is checked before a replica relies on a Redis: that it keeps data, and in which format."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import AuthenticationError, BusyLoadingError, RedisError, ResponseError

from agentserve.core.problems import SetupError
from agentserve.storage.formats import newer_format
from agentserve.tasks.record import FORMAT
from agentserve.tasks.redis.layout import FORMAT_KEY, PREFIX
from agentserve.tasks.redis.location import Location

log = logging.getLogger("agentserve")


async def _keep_as_it_is(redis: Redis) -> None:
    """Format 2 adds to tasks' records and steps' entries, and reads those of format 1 as they are."""


# MIGRATIONS[n] turns format n into n + 1. One that a crash cuts off is run again, so it must bear that.
MIGRATIONS: dict[int, Callable[[Redis], Awaitable[None]]] = {1: _keep_as_it_is}

_LOADING_SECONDS = 120
_MIGRATION_SECONDS = 600
_OLDEST_REDIS = (6, 2)
_UNCHECKED = "To run without this check, add ?durability=unchecked to --store."


async def prepare(redis: Redis, where: Location) -> None:
    """Raises SetupError, having written nothing unless a migration began."""
    try:
        await _wait_until_loaded(redis)
        found = await _format(redis, where)
        if where.check_durability:
            await _check_durability(redis, where)
        if found != FORMAT:
            await redis.set(FORMAT_KEY, FORMAT, nx=True)
            await _migrate(redis, where)
    except AuthenticationError:
        raise SetupError(
            f"Redis at {where} refused the login. Give it in --store, as redis://USER:PASSWORD@HOST."
        ) from None
    except (RedisError, OSError) as error:
        raise SetupError(
            f"Redis at {where} cannot be used: {str(error).rstrip('.')}. Start it, or correct --store."
        ) from None


async def _wait_until_loaded(redis: Redis) -> None:
    for _ in range(_LOADING_SECONDS * 10):
        try:
            await redis.exists(FORMAT_KEY)
            return
        except BusyLoadingError:
            await asyncio.sleep(0.1)


async def _format(redis: Redis, where: Location) -> int | None:
    found = await redis.get(FORMAT_KEY)
    if found is None:
        return None
    if found.isdigit() and int(found) > FORMAT:
        raise newer_format(f"The task store {where}", int(found), FORMAT)
    if not found.isdigit() or any(step not in MIGRATIONS for step in range(int(found), FORMAT)):
        raise SetupError(
            f"The key {FORMAT_KEY} in {where} names no format that this version of agentserve knows. "
            "It was left untouched. Choose another database with --store."
        )
    return int(found)


async def _migrate(redis: Redis, where: Location) -> None:
    if await _format(redis, where) == FORMAT:
        return
    async with redis.lock(PREFIX + "migrating", timeout=_MIGRATION_SECONDS):
        for step in range(await _format(redis, where) or 0, FORMAT):  # another replica may have gone first
            log.warning("Migrating the task store %s to format %d.", where, step + 1)
            await MIGRATIONS[step](redis)
            await redis.set(FORMAT_KEY, step + 1)


async def _check_durability(redis: Redis, where: Location) -> None:
    # Hosted services often withhold CONFIG, but seldom INFO.
    try:
        info: dict[str, Any] = await redis.info()
    except ResponseError:
        raise SetupError(
            f"Redis at {where} does not allow INFO, which shows whether it keeps data. {_UNCHECKED}"
        ) from None
    if tuple(map(int, str(info["redis_version"]).split(".")[:2])) < _OLDEST_REDIS:
        raise SetupError(f"Redis at {where} is version {info['redis_version']}. Upgrade it to 6.2 or later.")
    if info.get("cluster_enabled") or info.get("role") == "slave":
        raise SetupError(f"Redis at {where} is a cluster node or a copy. Point --store at a single primary.")
    wanted = [] if info.get("aof_enabled") else ["`appendonly yes`"]
    if info.get("maxmemory_policy") != "noeviction":
        wanted.append("`maxmemory-policy noeviction`")
    if wanted:
        raise SetupError(
            f"Redis at {where} could lose accepted tasks. Set {' and '.join(wanted)} in redis.conf. {_UNCHECKED}"
        )
    try:
        flushing = (await redis.config_get("appendfsync")).get("appendfsync", "always")
    except ResponseError:
        return
    if flushing != "always":
        log.warning(
            "Redis at %s has `appendfsync %s`, so a crash can lose the newest tasks. Set `appendfsync always`.",
            where,
            flushing,
        )
