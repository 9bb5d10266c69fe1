"""The keys of a store, and the scripts that change several of them as one.

A record is the hash `agentserve:KIND:ID`, with `record`, `revision`, `indexes`, `expires`, `event:SEQ` and
`entry:NAME`. An index is the sorted set `agentserve:index:KIND:NAME`, and the names in a group of
indexes are the set `agentserve:group:KIND:GROUP`.
"""

from __future__ import annotations

PREFIX = "agentserve:"
FORMAT_KEY = PREFIX + "format"
CHANGES = PREFIX + "changes"  # a channel: the writer's name, a space, and JSON pairs of a kind and an id
DOCKET = PREFIX + "docket"
FIELDS = ("revision", "record", "indexes", "expires")


def record_key(kind: str, id: str) -> str:
    return f"{PREFIX}{kind}:{id}"


def index_key(kind: str, index: str) -> str:
    return f"{PREFIX}index:{kind}:{index}"


def running_key(process: str) -> str:
    return f"{PREFIX}running:{process}"


def group_key(kind: str, group: str) -> str:
    return f"{PREFIX}group:{kind}:{group}"


# Every script that writes takes the format's key and number first. A replica that is still running
# when a newer one migrates the store must not write the old format into it.
# Redis itself drops a record that expires, so `expiring` remembers when it does and where it is listed.
_WRITING = f"""
local format = redis.call('GET', KEYS[1])
if not format then
  redis.call('SET', KEYS[1], ARGV[1])
elseif format ~= ARGV[1] then
  return redis.error_reply('ERR another version has moved the store to format ' .. format)
end
local times, listings = '{PREFIX}expiring:times', '{PREFIX}expiring:indexes'
local function list(key, before, after, expires)
  local kind, id = key:match('^{PREFIX}([^:]*):(.*)$')
  local prefix, wanted = '{PREFIX}index:' .. kind .. ':', cjson.decode(after)
  local function regroup(name)
    local group = name:match('^([^/]*)/')
    if group then
      local listed = redis.call('EXISTS', prefix .. name) == 1
      redis.call(listed and 'SADD' or 'SREM', '{PREFIX}group:' .. kind .. ':' .. group, name)
    end
  end
  for name in pairs(cjson.decode(before)) do
    if not wanted[name] then redis.call('ZREM', prefix .. name, id); regroup(name) end
  end
  for name, at in pairs(wanted) do redis.call('ZADD', prefix .. name, at, id); regroup(name) end
  if expires and next(wanted) then
    redis.call('ZADD', times, expires, key)
    redis.call('HSET', listings, key, after)
  elseif redis.call('HDEL', listings, key) == 1 then
    redis.call('ZREM', times, key)
  end
end
"""

# The other keys are records'. The arguments go on with what to publish, and then for each record a JSON
# header and as many arguments for HSET as that counts.
# A full Redis refuses only a script's first write, and then only one that adds data. So the fields
# go first, and the change is made whole or not at all.
WRITE = f"""{_WRITING}
local writes, at = {{}}, 3
for i = 2, #KEYS do
  local write = cjson.decode(ARGV[at])
  if write.expected and (redis.call('HGET', KEYS[i], 'revision') or '') ~= write.expected then return 0 end
  writes[i - 1], write.first, at = write, at + 1, at + 1 + write.count
end
for i, write in ipairs(writes) do
  local key = KEYS[i + 1]
  -- A Redis that evicts leaves listings behind, so a deletion also clears those that it names.
  local before = redis.call('HGET', key, 'indexes') or redis.call('HGET', listings, key) or write.indexes
  if write.count == 0 then
    redis.call('UNLINK', key)
    list(key, before, '{{}}')
  else
    for j = write.first, write.first + write.count - 1, 2 do redis.call('HSET', key, ARGV[j], ARGV[j + 1]) end
    for _, name in ipairs(write.dropped) do redis.call('HDEL', key, name) end
    while redis.call('HDEL', key, string.format('event:%d', write.trim)) == 1 do write.trim = write.trim - 1 end
    for _, name in ipairs(write.cut and redis.call('HKEYS', key) or {{}}) do -- it may start in what was trimmed
      if tonumber(name:match('^event:(%d+)$') or 0) >= write.cut then redis.call('HDEL', key, name) end
    end
    list(key, before, write.indexes, write.expires)
    if write.expires then redis.call('PEXPIREAT', key, write.expires) else redis.call('PERSIST', key) end
  end
end
redis.call('PUBLISH', '{CHANGES}', ARGV[2])
return 1
"""

# The arguments go on with what to publish, what the records' keys begin with, a JSON list, and the bodies and
# items end to end: redis-py takes microseconds over each argument. For each record, the list has its id, the
# revision expected, the new one, its new indexes or '', the body's length, and each item's field and length.
# Returns a digit for each record: 1 if it was written.
APPEND = f"""{_WRITING}
local bytes, at, outcomes = ARGV[5], 1, {{}}
local function take(length)
  at = at + length
  return bytes:sub(at - length, at - 1)
end
for i, append in ipairs(cjson.decode(ARGV[4])) do
  local key, fields = ARGV[3] .. append[1], {{'revision', append[3], 'record', take(append[5])}}
  for j = 6, #append, 2 do fields[j - 1], fields[j] = append[j], take(append[j + 1]) end
  outcomes[i] = redis.call('HGET', key, 'revision') == append[2] and '1' or '0'
  for j = 1, outcomes[i] == '1' and #fields or 0, 1000 do -- Lua unpacks only so many
    redis.call('HSET', key, unpack(fields, j, math.min(j + 999, #fields)))
  end
  if outcomes[i] == '1' and append[4] ~= '' then
    local before, expires = unpack(redis.call('HMGET', key, 'indexes', 'expires'))
    redis.call('HSET', key, 'indexes', append[4])
    list(key, before, append[4], tonumber(expires) and math.ceil(math.min(expires, 1e12) * 1000))
  end
end
redis.call('PUBLISH', '{CHANGES}', ARGV[2])
return table.concat(outcomes)
"""

# Returns how many it took, of at most the second argument.
UNLIST_EXPIRED = f"""{_WRITING}
local now = redis.call('TIME')[1] * 1000
local expired = redis.call('ZRANGEBYSCORE', times, '-inf', now - 1, 'LIMIT', 0, ARGV[2])
for _, key in ipairs(expired) do list(key, redis.call('HGET', listings, key), '{{}}') end
return #expired
"""

# Does what a write must be able to do, in fewer commands. The key is gone within a millisecond.
PROBE = f"""
redis.call('SET', '{PREFIX}probe', '', 'PX', 1)
redis.call('PUBLISH', '{CHANGES}', '')
return 1
"""

# The key is a group's, and the argument what the keys of its indexes begin with.
SIZES = """
local sizes = {}
for _, name in ipairs(redis.call('SMEMBERS', KEYS[1])) do
  local size = redis.call('ZCARD', ARGV[1] .. name)
  if size > 0 then sizes[name] = size end
end
return cjson.encode(sizes)
"""

# Arguments: the last number already read, how many more at most, and the bytes to stop at.
LOG = """
local found, size = {}, 0
while #found < tonumber(ARGV[2]) and size < tonumber(ARGV[3]) do
  local event = redis.call('HGET', KEYS[1], string.format('event:%d', ARGV[1] + #found + 1))
  if not event then break end
  found[#found + 1] = event
  size = size + #event
end
return found
"""

# Returns the number of the log's first item, or 0, and the names of the entries.
OUTLINE = """
local first, names = 0, {}
for _, field in ipairs(redis.call('HKEYS', KEYS[1])) do
  local seq = tonumber(field:match('^event:(%d+)$') or '')
  if seq and (first == 0 or seq < first) then first = seq end
  names[#names + 1] = field:match('^entry:(.*)$')
end
return {first, names}
"""
