-- Runs ahead of every script. router/index/state.py states the same rules; docs/cluster-index.md has the keys.
local prefix, lease_s = KEYS[1], tonumber(ARGV[1])
local LEASES, RETENTION, SWEEP = prefix .. 'leases', prefix .. 'retention', prefix .. 'sweep'
local PARTS = {'replica', 'pages', 'holds', 'due', 'sent', 'log'}
local RECORD = '<bddB'
local ABANDONED_S = 3600 -- The keys of a deployment that has gone away expire by themselves.

local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6

local function key(part, replica)
  return prefix .. part .. ':' .. replica
end

-- Runs a command over a list, in slices that fit Lua's stack, and joins the replies that are lists.
local function over(command, name, items)
  local replies = {}
  for first = 1, #items, 2 * BATCH_ITEMS do
    local reply = redis.call(command, name, unpack(items, first, math.min(#items, first + 2 * BATCH_ITEMS - 1)))
    if type(reply) == 'table' then
      for i = 1, #reply do replies[first + i - 1] = reply[i] end
    end
  end
  return replies
end

-- Priority, duration, deadline, and whether a plain reuse renews it. A missing or overdue record is the default.
local function current(record)
  if record then
    local priority, duration, deadline, renewing = struct.unpack(RECORD, record)
    if deadline == NONE or deadline > now then return priority, duration, deadline, renewing end
  end
  return DEFAULT_PRIORITY, NONE, NONE, 0
end

local function verdict(record)
  local priority, duration, deadline, renewing = current(record)
  return struct.pack(RECORD, priority, duration, deadline == NONE and NONE or deadline - now, renewing)
end

-- By page: its record, and the replicas that have a copy or a reference. Two commands for each replica.
local function survey(pages)
  local states = {}
  if #pages == 0 then return states end
  for i, record in ipairs(over('HMGET', RETENTION, pages)) do
    states[pages[i]] = {stored = record, record = record, copies = {}, holds = {}}
  end
  for _, replica in ipairs(redis.call('ZRANGE', LEASES, 0, -1)) do
    local copies = {}
    for i, tier in ipairs(over('HMGET', key('pages', replica), pages)) do
      if tier then
        states[pages[i]].copies[replica] = tier
        copies[#copies + 1] = pages[i]
      end
    end
    for i, held in ipairs(over('SMISMEMBER', key('holds', replica), copies)) do
      if held == 1 then states[copies[i]].holds[replica] = true end
    end
  end
  return states
end

local function counted_down(state)
  local priority, duration, deadline, renewing = current(state.record)
  if next(state.holds) then
    deadline = NONE
  elseif duration ~= NONE and deadline == NONE then
    deadline = now + duration
  end
  return struct.pack(RECORD, priority, duration, deadline, renewing)
end

-- Starts or stops the countdown of surveyed pages, stores them, and tells every copy what changed.
local function settle(states)
  local written, orphans, due = {}, {}, {}
  for page, state in pairs(states) do
    if state.record and next(state.copies) then
      local record = counted_down(state)
      if record ~= state.stored then
        written[#written + 1] = page
        written[#written + 1] = record
      end
      if record ~= struct.pack(RECORD, current(state.stored)) then
        for replica in pairs(state.copies) do
          due[replica] = due[replica] or {}
          table.insert(due[replica], page)
        end
      end
    elseif state.stored then
      orphans[#orphans + 1] = page
    end
  end
  over('HSET', RETENTION, written)
  over('HDEL', RETENTION, orphans)
  for replica, pages in pairs(due) do
    over('SADD', key('due', replica), pages)
    redis.call('EXPIRE', key('due', replica), ABANDONED_S)
  end
end

-- Its references lapse at once. Records that it leaves without a copy wait for the sweep, and count for nothing.
local function forget(replica)
  local known = redis.call('ZREM', LEASES, replica) == 1
  local held = redis.call('SMEMBERS', key('holds', replica))
  for _, part in ipairs(PARTS) do redis.call('UNLINK', key(part, replica)) end
  settle(survey(held))
  if known then redis.call('SET', SWEEP, 0, 'EX', ABANDONED_S) end
end

local function live_replicas()
  return redis.call('ZRANGEBYSCORE', LEASES, string.format('(%.6f', now - lease_s), '+inf')
end
