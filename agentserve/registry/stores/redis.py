"""A catalogue in the Redis that replicas share. Each step is one script, and so is atomic."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from redis.exceptions import RedisError

from agentserve.core.problems import SetupError
from agentserve.registry.stores import DELETIONS_KEPT, FORMAT, CatalogueError, Row
from agentserve.storage.formats import newer_format
from agentserve.storage.redis.connection import connect

_KEYS = [f"agentserve:catalogue:{name}" for name in ("facts", "revisions", "deleted", "bodies", "vectors")]
_NAMES = "local facts, revisions, deleted, bodies, vectors = unpack(KEYS)\n"
# A replica that is still running when a newer one migrates the catalogue must neither write nor read it.
_SAME_FORMAT = f"""
if (redis.call('HGET', facts, 'format') or '{FORMAT}') ~= '{FORMAT}' then
  return redis.error_reply('ERR another version has moved the catalogue to its own format')
end
"""
_OPEN = """
if redis.call('HSETNX', facts, 'format', ARGV[1]) == 1 then redis.call('HSET', facts, 'secret', ARGV[2]) end
return redis.call('HMGET', facts, 'format', 'secret')
"""
_CHANGES = """
local found = redis.call('ZRANGEBYSCORE', revisions, '(' .. ARGV[1], '+inf', 'WITHSCORES', 'LIMIT', 0, ARGV[2])
local rows = {}
for i = 1, #found, 2 do
  local key = found[i]
  rows[#rows + 1] = {key, found[i + 1], redis.call('HGET', bodies, key) or '', redis.call('HGET', vectors, key) or ''}
end
return {redis.call('HGET', facts, 'forgotten') or '0', rows}
"""
_WRITE = """
for i = 2, #ARGV, 4 do
  local live = redis.call('HEXISTS', bodies, ARGV[i]) == 1
  if tonumber(live and redis.call('ZSCORE', revisions, ARGV[i]) or 0) ~= tonumber(ARGV[i + 1]) then return 0 end
end
local revision
for i = 2, #ARGV, 4 do
  local key = ARGV[i]
  revision = redis.call('HINCRBY', facts, 'revision', 1)
  redis.call('ZADD', revisions, revision, key)
  if ARGV[i + 2] == '' then
    redis.call('HDEL', bodies, key)
    redis.call('HDEL', vectors, key)
    redis.call('ZADD', deleted, revision, key)
  else
    redis.call('HSET', bodies, key, ARGV[i + 2])
    redis.call('HSET', vectors, key, ARGV[i + 3])
    redis.call('ZREM', deleted, key)
  end
end
local oldest = revision - ARGV[1]
for _, key in ipairs(redis.call('ZRANGEBYSCORE', deleted, '-inf', oldest, 'LIMIT', 0, 2000)) do
  redis.call('ZREM', deleted, key)
  redis.call('ZREM', revisions, key)
  redis.call('HSET', facts, 'forgotten', oldest)
end
return 1
"""
_KEEP_VECTORS = """
for i = 1, #ARGV, 3 do
  if tonumber(redis.call('ZSCORE', revisions, ARGV[i]) or 0) == tonumber(ARGV[i + 1]) then
    redis.call('HSET', vectors, ARGV[i], ARGV[i + 2])
  end
end
"""


class RedisCatalogue:
    """The task store, which opens the same Redis first, has checked that it keeps its data."""

    def __init__(self, url: str) -> None:
        self._redis = connect(url)

    async def open(self) -> bytes:
        try:
            found, secret = await self._run(_OPEN, FORMAT, os.urandom(64))
        except CatalogueError as error:
            raise SetupError(f"The catalogue in Redis cannot be used: {error}") from None
        if not found.isdigit():
            raise SetupError(f"The key {_KEYS[0]} in Redis is not a catalogue's. Choose another --store.")
        if int(found) > FORMAT:
            raise newer_format("The catalogue in Redis", int(found), FORMAT)
        return bytes(secret)

    async def changes(self, after: int, limit: int) -> tuple[int, list[Row]]:
        forgotten, rows = await self._run(_CHANGES, after, limit)
        return int(forgotten), [Row(key.decode(), int(revision), *rest) for key, revision, *rest in rows]

    async def write(self, rows: Sequence[Row]) -> bool:
        return bool(await self._run(_WRITE, DELETIONS_KEPT, *(part for row in rows for part in row)))

    async def keep_vectors(self, rows: Sequence[Row]) -> None:
        await self._run(
            _KEEP_VECTORS, *(part for row in rows for part in (row.key, row.revision, row.vectors))
        )

    async def close(self) -> None:
        await self._redis.aclose()

    async def _run(self, script: str, *arguments: Any) -> Any:
        guard = "" if script is _OPEN else _SAME_FORMAT
        try:
            return await self._redis.register_script(_NAMES + guard + script)(_KEYS, arguments)
        except (RedisError, OSError) as error:
            raise CatalogueError(str(error)) from error
