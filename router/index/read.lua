local positions = {}
for i = 2, #ARGV, 3 do positions[ARGV[i]] = {session = ARGV[i + 1], entries = tonumber(ARGV[i + 2])} end

local function moves_since(replica, session, entries)
  local position = positions[replica]
  if not position or position.session ~= session or position.entries > entries then return nil end
  local behind = entries - position.entries
  if behind == 0 then return '' end
  if behind > redis.call('LLEN', key('log', replica)) then return nil end
  return table.concat(redis.call('LRANGE', key('log', replica), -behind, -1))
end

local rows = {}
for _, replica in ipairs(live_replicas()) do
  local session, entries, status = unpack(redis.call('HMGET', key('replica', replica), 'session', 'entries', 'status'))
  if session then
    local moves = moves_since(replica, session, tonumber(entries))
    local age_ms = (now - redis.call('ZSCORE', LEASES, replica)) * 1000
    rows[#rows + 1] = {replica, session, tonumber(entries), moves and 1 or 0, moves or '', status, age_ms}
  end
end
return rows
