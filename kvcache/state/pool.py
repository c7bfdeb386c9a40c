"""The slots of one page size in one shard of one tier, and the idle pages that lie in them."""

from collections.abc import Mapping

from kvcache.eviction.queues import AdaptiveQueue, Appraisal, Ceiling, EvictionQueue, Queue
from kvcache.eviction.shares import Demand, Shares
from kvcache.keys import Key
from kvcache.page import NO_SLOT, Page
from kvcache.state.prefix_tree import PrefixTree
from kvcache.tiers import Tier


class Pool:
    """Only leaves may leave: idle pages that no other idle page of the pool needs.

    Counting idle dependents alone means that a pool with any idle page has a leaf.
    """

    def __init__(
        self,
        tier: Tier,
        slots: range,
        trees: Mapping[int, PrefixTree],
        appraise: Appraisal | None,
        shares: Mapping[Key, float],
    ) -> None:
        self.tier = tier
        self.total = self.free = len(slots)
        self.idle = 0
        self.in_use = 0  # On the device: the pages that running leases need, here already or not.
        self.leaving = 0  # Slots that come free if the copies in flight succeed.
        self.copying = 0  # Copies in flight from or to this pool.

        def new_queue() -> Queue:
            return AdaptiveQueue(self.evictable, appraise) if appraise else EvictionQueue(self.evictable)

        self.shares = Shares(self.total, shares, new_queue) if shares else None
        self.queue = self.shares or new_queue()
        self._slots = slots
        self._trees = trees
        self._dependents: dict[int, dict[Key, int]] = {group: {} for group in trees}
        self._returned: list[int] = []

    def take(self, page: Page) -> int:
        assert self.free > 0
        self.free -= 1
        # Used slots come first, so that memory which was never needed is never touched.
        slot = self._returned.pop() if self._returned else self._slots[self.total - self.free - 1]
        if self.shares:
            self.shares.charge(slot, page.owner.tenant)
        return slot

    def give(self, slot: int) -> None:
        self.free += 1
        self._returned.append(slot)
        if self.shares:
            self.shares.refund(slot)

    def next_to_leave(self, ceiling: Ceiling, demand: Demand) -> Page | None:
        return self.shares.choose(ceiling, demand) if self.shares else self.queue.peek(ceiling)

    def holds(self, page: Page) -> bool:
        return page.disk_slot != NO_SLOT if self.tier is Tier.DISK else page.tier is self.tier

    def evictable(self, page: Page) -> bool:
        # A page that has been forgotten may keep its key, but nothing needs it any more.
        needed = page.key in self._dependents[page.group] and page.published
        return page.parked and not needed and self.holds(page)

    def park(self, page: Page) -> None:
        self.idle += 1
        dependents = self._dependents[page.group]
        if page.needs is not None:
            dependents[page.needs] = dependents.get(page.needs, 0) + 1
        if page.key not in dependents or not page.published:
            self.queue.push(page)

    def unpark(self, page: Page) -> None:
        self.idle -= 1
        if page.needs is None:
            return
        dependents = self._dependents[page.group]
        if left := dependents.pop(page.needs) - 1:
            dependents[page.needs] = left
        elif (parent := self._trees[page.group].pages.get(page.needs)) and parent.parked:
            self.requeue(parent)

    def requeue(self, page: Page) -> None:
        if self.evictable(page):
            self.queue.push(page)
