local pages = {unpack(ARGV, 2)}
local states, live, rows = survey(pages), live_replicas(), {}
for i, page in ipairs(pages) do
  local state, holders = states[page], {}
  for _, replica in ipairs(live) do
    if state.copies[replica] then holders[#holders + 1] = {replica, state.copies[replica]:byte()} end
  end
  rows[i] = {verdict(#holders > 0 and state.record), holders}
end
return rows
