"""The keys of a store, and the scripts that change several of them as one."""

from __future__ import annotations

import hashlib

PREFIX = "agentserve:"
FORMAT_KEY = PREFIX + "format"
CHANGES = PREFIX + "changes"  # a channel: the writer's name, a space, and a task's id
DOCKET = PREFIX + "docket"


def task_key(task_id: str) -> str:
    """A hash: `record`, `revision`, `owner` (the key of that index), `event:SEQ` and `entry:NAME`."""
    return f"{PREFIX}task:{task_id}"


def index_key(index: str) -> str:
    """A sorted set of task ids, scored by time."""
    return f"{PREFIX}index:{index}"


def owner_key(owner: str) -> str:
    """A sorted set of task ids with equal scores, so that they sort by name."""
    return f"{PREFIX}owner:{hashlib.sha256(owner.encode()).hexdigest()}"


def value_key(key: str) -> str:
    return f"{PREFIX}value:{key}"


# Every script that writes takes the format's key and number first. A replica that is still running
# when a newer one migrates the store must not write the old format into it.
_SAME_FORMAT = """
local format = redis.call('GET', KEYS[1])
if not format then
  redis.call('SET', KEYS[1], ARGV[1])
elseif format ~= ARGV[1] then
  return redis.error_reply('ERR another version has moved the store to format ' .. format)
end
"""

# A swap is three arguments: expected, value and expiry. '' is no value, and '=' comes before any other.
_SWAPPING = """
local function holds(key, expected)
  local found = redis.call('GET', key)
  return (found and '=' .. found or '') == expected
end
local function put(key, value, expires)
  if value == '' then
    redis.call('DEL', key)
  elseif expires == '' then
    redis.call('SET', key, value:sub(2))
  else
    redis.call('SET', key, value:sub(2), 'PXAT', expires)
  end
end
"""

SWAP = f"""{_SAME_FORMAT}{_SWAPPING}
if not holds(KEYS[2], ARGV[2]) then return 0 end
put(KEYS[2], ARGV[3], ARGV[4])
return 1
"""

# Keys: format, task, the three indexes, and the swap's if there is one.
# A full Redis refuses only a script's first write, and then only one that adds data. So the record
# goes first, and the change is made whole or not at all.
WRITE = f"""{_SAME_FORMAT}{_SWAPPING}
local task, swap, id, revision, owner = KEYS[2], KEYS[6], ARGV[2], ARGV[3], ARGV[5]
if tonumber(redis.call('HGET', task, 'revision') or 0) ~= revision - 1 then return 0 end
if swap and not holds(swap, ARGV[10]) then return 0 end
redis.call('HSET', task, 'record', ARGV[4], 'revision', revision, 'owner', owner)
for i = 13, #ARGV, 2 do redis.call('HSET', task, ARGV[i], ARGV[i + 1]) end
if owner ~= '' then redis.call('ZADD', owner, 0, id) end
for i = 0, 2 do
  local index, time = KEYS[3 + i], ARGV[7 + i]
  if time == '' then redis.call('ZREM', index, id) else redis.call('ZADD', index, time, id) end
end
if swap then put(swap, ARGV[11], ARGV[12]) end
redis.call('PUBLISH', '{CHANGES}', ARGV[6] .. ' ' .. id)
return 1
"""

ERASE = f"""{_SAME_FORMAT}
local task, id = KEYS[2], ARGV[2]
local owner = redis.call('HGET', task, 'owner')
if owner and owner ~= '' then redis.call('ZREM', owner, id) end
for i = 3, 5 do redis.call('ZREM', KEYS[i], id) end
redis.call('UNLINK', task)
redis.call('PUBLISH', '{CHANGES}', ARGV[3] .. ' ' .. id)
"""

# Arguments: the last number already read, how many more at most, and the bytes to stop at.
EVENTS = """
local found, size = {}, 0
while #found < tonumber(ARGV[2]) and size < tonumber(ARGV[3]) do
  local event = redis.call('HGET', KEYS[1], string.format('event:%d', ARGV[1] + #found + 1))
  if not event then break end
  found[#found + 1] = event
  size = size + #event
end
return found
"""
