local me, session, number, packed_moves, packed_notes, status =
  ARGV[2], ARGV[3], tonumber(ARGV[4]), ARGV[5], ARGV[6], ARGV[7]
local MINE, PAGES, HOLDS, DUE, SENT, LOG =
  key('replica', me), key('pages', me), key('holds', me), key('due', me), key('sent', me), key('log', me)
local REMOVED, COMPUTED = 3, 4
local CLAIM, RELEASE, SEED = 0, 2, 3
local NOTE = '<Bc' .. PAGE_ID_BYTES .. 'bddB'
local REFUSED = {0, {}, {}}

local function parse_moves()
  local pages, codes, count = {}, {}, 0
  for at = 1, #packed_moves, PAGE_ID_BYTES + 1 do
    count = count + 1
    pages[count] = packed_moves:sub(at, at + PAGE_ID_BYTES - 1)
    codes[count] = packed_moves:byte(at + PAGE_ID_BYTES)
  end
  return pages, codes
end

local function parse_notes()
  local notes, at = {}, 1
  while at <= #packed_notes do
    local note = {}
    note.kind, note.page, note.priority, note.duration, note.expires_in, note.renewing, at =
      struct.unpack(NOTE, packed_notes, at)
    notes[#notes + 1] = note
  end
  return notes
end

-- Only pages with a record or a note need a survey. The others, usually most, cost one write.
local function retained_pages(moved, notes)
  local pages = {}
  if redis.call('EXISTS', RETENTION) == 1 then
    for i, record in ipairs(over('HMGET', RETENTION, moved)) do
      if record then pages[#pages + 1] = moved[i] end
    end
  end
  for _, note in ipairs(notes) do pages[#pages + 1] = note.page end
  return pages
end

local function claimed(record, priority, duration, renewing)
  local old_priority, old_duration, _, old_renewing = current(record)
  if old_renewing == 1 and priority == NONE and duration == NONE then duration, renewing = old_duration, 1 end
  return struct.pack(RECORD, priority == NONE and old_priority or priority, duration, NONE, renewing)
end

local function apply_move(state, code)
  if code == REMOVED then
    state.copies[me], state.holds[me], state.due = nil, nil, false
    if not next(state.copies) then state.record = false end
  elseif not state.copies[me] then
    if not next(state.copies) then state.record = false end
    state.copies[me] = true
    if state.record then
      state.due = true
      if code >= COMPUTED then state.record = claimed(state.record, NONE, NONE, 0) end
    end
  end
end

local function apply_note(state, note)
  if note.kind == CLAIM then
    state.record = claimed(state.record, note.priority, note.duration, note.renewing)
  elseif note.kind == SEED and not state.record then
    local deadline = note.expires_in == NONE and NONE or now + note.expires_in
    state.record = struct.pack(RECORD, note.priority, note.duration, deadline, note.renewing)
  end
  if not state.copies[me] then return end
  state.due = true -- The cache ignored any verdict that crossed this note.
  if note.kind ~= SEED then state.holds[me] = note.kind ~= RELEASE or nil end
end

local function store_tiers(moved, codes)
  local last, written, removed, count = {}, {}, {}, 0
  for i, page in ipairs(moved) do last[page] = codes[i] end
  for page, code in pairs(last) do
    if code == REMOVED then
      removed[#removed + 1] = page
    else
      written[count + 1], written[count + 2] = page, string.char(code % COMPUTED)
      count = count + 2
    end
  end
  over('HSET', PAGES, written)
  over('HDEL', PAGES, removed)
  over('SREM', HOLDS, removed)
  over('SREM', DUE, removed)
end

local function store_references(states)
  local held, released, due = {}, {}, {}
  for page, state in pairs(states) do
    table.insert(state.holds[me] and held or released, page)
    if state.due then due[#due + 1] = page end
  end
  over('SADD', HOLDS, held)
  over('SREM', HOLDS, released)
  over('SADD', DUE, due)
end

local function apply()
  local moved, codes = parse_moves()
  local notes = parse_notes()
  local states = survey(retained_pages(moved, notes))
  for i, page in ipairs(moved) do
    if states[page] then apply_move(states[page], codes[i]) end
  end
  for _, note in ipairs(notes) do apply_note(states[note.page], note) end
  store_tiers(moved, codes)
  store_references(states)
  settle(states)
  if #moved > 0 then
    redis.call('RPUSH', LOG, packed_moves)
    redis.call('LTRIM', LOG, -LOG_BATCHES, -1)
    redis.call('HINCRBY', MINE, 'entries', 1)
  end
  redis.call('HSET', MINE, 'number', number, 'pages', redis.call('HLEN', PAGES))
  redis.call('DEL', SENT)
  over('SADD', SENT, redis.call('SPOP', DUE, BATCH_ITEMS))
end

-- One slice of the search for records whose last copy went with its replica.
local function sweep()
  local cursor = redis.call('GET', SWEEP)
  if not cursor then return end
  local reply, pages = redis.call('HSCAN', RETENTION, cursor, 'COUNT', BATCH_ITEMS / 4), {}
  for i = 1, #reply[2], 2 do pages[#pages + 1] = reply[2][i] end
  settle(survey(pages))
  if reply[1] == '0' then redis.call('DEL', SWEEP) else redis.call('SET', SWEEP, reply[1], 'KEEPTTL') end
end

for _, replica in ipairs(redis.call('ZRANGEBYSCORE', LEASES, '-inf', string.format('%.6f', now - lease_s))) do
  if replica ~= me then forget(replica) end
end

local known, last, pages = unpack(redis.call('HMGET', MINE, 'session', 'number', 'pages'))
if known ~= session then
  if number > 0 then return REFUSED end
  forget(me)
  last = -1
  redis.call('HSET', MINE, 'session', session, 'entries', 0)
elseif tonumber(pages) ~= redis.call('HLEN', PAGES) then
  return REFUSED -- Redis has evicted the hash to free memory.
end
if number ~= tonumber(last) and number ~= last + 1 then return REFUSED end

redis.call('ZADD', LEASES, string.format('%.6f', now), me)
redis.call('HSET', MINE, 'status', status)
if number == last + 1 then apply() end
sweep()
for _, part in ipairs(PARTS) do redis.call('EXPIRE', key(part, me), ABANDONED_S) end
redis.call('EXPIRE', LEASES, ABANDONED_S)
redis.call('EXPIRE', RETENTION, ABANDONED_S)

local sent = redis.call('SMEMBERS', SENT)
local verdicts = over('HMGET', RETENTION, sent)
for i = 1, #sent do verdicts[i] = verdict(verdicts[i]) end
return {1, sent, verdicts}
