"""Where the index says that pages lie, and how they are retained. The server itself never asks that."""

from typing import NamedTuple

from kvcache.retention import Retention
from kvcache.tiers import Tier
from router.index.embedded import EmbeddedStore
from router.index.records import BATCH_ITEMS
from router.index.redis_store import _prelude, _unpack_retention

SCRIPT = """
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
"""


class PageEntry(NamedTuple):
    holders: dict[str, Tier]
    retention: Retention


def describe_state(state, pages, now):
    live = {name: each.tiers for name, each in state._replicas.items() if state._is_live(each, now)}
    entries = []
    for page in pages:
        holders = {name: Tier(tiers[page]) for name, tiers in live.items() if page in tiers}
        entries.append(PageEntry(holders, state._retention(page, now) if holders else Retention()))
    return entries


async def describe(store, pages):
    if isinstance(store, EmbeddedStore):
        return describe_state(store._state, pages, store._clock())
    store._scripts["describe"] = store._redis.register_script(_prelude() + SCRIPT)
    entries = []
    for start in range(0, len(pages), BATCH_ITEMS):
        for retention, holders in await store._run("describe", *pages[start : start + BATCH_ITEMS]):
            tiers = {name.decode(): Tier(tier) for name, tier in holders}
            entries.append(PageEntry(tiers, _unpack_retention(retention)))
    return entries
