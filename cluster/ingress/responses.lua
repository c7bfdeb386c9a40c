-- One tenant's stored responses. docs/responses.md has the format, and cluster/api/store/contract.py the calls.
local records, deadlines, owners = KEYS[1], KEYS[2], KEYS[3]
local call, name = ARGV[1], ARGV[2]
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

-- A Redis that has restarted or taken over may lack the latest deletions, so what another wrote is dropped.
-- So is the rest, if Redis has evicted one of the keys.
local run = TRUSTED and 'any' or string.match(redis.call('INFO', 'server'), 'run_id:(%x+)')
local writer = redis.call('HGET', records, 'run')
local present = redis.call('EXISTS', records, deadlines, owners)
if present > 0 and (present < 3 or not TRUSTED and writer ~= run) then
  redis.call('UNLINK', records, deadlines, owners)
end

local function get(id)
  local packed = redis.call('HGET', records, 'record:' .. id)
  return packed and cjson.decode(packed)
end

local function set(id, record)
  redis.call('HSET', records, 'record:' .. id, cjson.encode(record))
end

local function length(field)
  return redis.call('HSTRLEN', records, field)
end

local function grow(bytes)
  return redis.call('HINCRBY', records, 'bytes', bytes)
end

local function stored(id)
  return length('reply:' .. id) > 0
end

local function drop(id)
  if redis.call('ZREM', deadlines, id) == 0 then return 0 end
  local freed = length('reply:' .. id)
  redis.call('HDEL', records, 'reply:' .. id)
  redis.call('ZREM', owners, get(id).namespace .. id)
  while id ~= '' do
    local record = get(id)
    record.holders = record.holders - 1
    if record.holders > 0 then
      set(id, record)
      break
    end
    freed = freed + RECORD_BYTES + length('turn:' .. id)
    redis.call('HDEL', records, 'record:' .. id, 'turn:' .. id)
    id = record.parent
  end
  grow(0 - freed)
  return 1
end

local function trim()
  while grow(0) > QUOTA do drop(redis.call('ZRANGE', deadlines, 0, 0)[1]) end
end

local calls = {}

function calls.reserve(namespace, parent)
  if get(name) then return 1 end -- The client has sent it again.
  local history = RECORD_BYTES
  if parent ~= '' then
    if not stored(parent) then return 0 end
    local record = get(parent)
    record.holders = record.holders + 1
    set(parent, record)
    history = history + record.history
  end
  redis.call('HSET', records, 'run', run)
  set(name, {namespace = namespace, parent = parent, history = history, holders = 1})
  redis.call('ZADD', deadlines, now + LIFETIME_S + RUNNING_S, name) -- So they are evicted last.
  redis.call('ZADD', owners, 0, namespace .. name)
  grow(RECORD_BYTES)
  trim()
  return get(name) and 1 or 0
end

function calls.fill(turn, reply)
  if stored(name) then return 1 end
  if not redis.call('ZSCORE', deadlines, name) then return 0 end
  local record = get(name)
  record.history = record.history + #turn
  if record.history + #reply > QUOTA then
    drop(name)
    return 0
  end
  set(name, record)
  redis.call('HSET', records, 'turn:' .. name, turn, 'reply:' .. name, reply)
  redis.call('ZADD', deadlines, now + LIFETIME_S, name)
  grow(#turn + #reply)
  trim()
  return stored(name) and 1 or 0
end

function calls.find()
  local record = stored(name) and get(name)
  return record and {record.namespace, length('reply:' .. name), record.history}
end

function calls.reply()
  return redis.call('HGET', records, 'reply:' .. name)
end

function calls.history()
  if not stored(name) then return false end
  local turns, id = {}, name
  while id ~= '' do
    turns[#turns + 1] = redis.call('HGET', records, 'turn:' .. id)
    id = get(id).parent
  end
  return turns
end

function calls.delete()
  return drop(name)
end

function calls.purge() -- `name` is a namespace, or empty for all.
  if name == '' then return redis.call('UNLINK', records, deadlines, owners) end
  for _, member in ipairs(redis.call('ZRANGE', owners, '[' .. name, '(' .. name .. '\255', 'BYLEX')) do
    drop(string.sub(member, #name + 1))
  end
  return 1
end

for _, id in ipairs(redis.call('ZRANGE', deadlines, '-inf', now, 'BYSCORE')) do drop(id) end
local result = calls[call](ARGV[3], ARGV[4])
-- Every call ends in a write, which a Redis that is no longer the primary refuses.
local last = redis.call('ZRANGE', deadlines, -1, -1, 'WITHSCORES')[2]
for _, key in ipairs(KEYS) do
  if last then redis.call('EXPIREAT', key, math.ceil(last)) else redis.call('UNLINK', key) end
end
return result
