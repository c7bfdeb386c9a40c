"""Where every page lies and who is using it. Each change of either goes through here."""

from collections.abc import Iterable, Sequence
from itertools import count

from kvcache.adaptive import Cohort, ReuseModel
from kvcache.events import EventLog
from kvcache.keys import Key
from kvcache.page import NO_SLOT, Busy, Page
from kvcache.pool import Pool
from kvcache.quota import MemoryPlan
from kvcache.retention import Retention
from kvcache.tiers import Tier
from kvcache.transfers import PageHeader, Storage
from kvcache.tree import PageTree, unknown_label

_MOST_GHOSTS = 1 << 17


def header_of(page: Page, retention: Retention = Retention()) -> PageHeader:  # noqa: B008
    return PageHeader(page.group, page.key, page.parent, page.owner, retention, page.public)


class Ghosts:
    """The keys of recently lost pages, between `capacity` and twice as many."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._young: set[Key] = set()
        self._old: set[Key] = set()

    def add(self, key: Key) -> None:
        if len(self._young) >= self._capacity:
            self._young, self._old = set(), self._young
        self._young.add(key)

    def __contains__(self, key: Key) -> bool:
        return key in self._young or key in self._old


class Ledger:
    """A page's place, key and dependencies change only between `lift` and `settle`."""

    def __init__(self, plan: MemoryPlan, events: EventLog, storage: Storage | None, adaptive: bool) -> None:
        self.events = events
        self.storage = storage
        self.now = 0.0
        self.trees = [PageTree(g.reach_blocks(plan.tokens_per_block), self.requeue) for g in plan.groups]
        self.tiers = plan.tiers
        self.pools: dict[Tier, list[Pool]] = {tier: [] for tier in self.tiers}
        self._pools_of: list[dict[Tier, Pool]] = [{} for _ in plan.groups]
        appraise = self._appraise if adaptive else None
        for each in plan.pools:
            for tier in self.tiers:
                pool = Pool(
                    tier, each.slots[tier], {group: self.trees[group] for group in each.groups}, appraise
                )
                self.pools[tier].append(pool)
                for group in each.groups:
                    self._pools_of[group][tier] = pool
        self.device = [pools[Tier.DEVICE] for pools in self._pools_of]  # By group.
        slots = sum(pool.total for pools in self.pools.values() for pool in pools)
        self.ghosts = Ghosts(min(_MOST_GHOSTS, max(4096, 2 * slots)))
        self.reuse = ReuseModel(slots, plan.tokens_per_block) if adaptive else None
        self.stamps = count(1)
        self.early_stamps = count(-(1 << 60))  # For pages that should leave before all others of their rank.

    def pool(self, group: int, tier: Tier) -> Pool:
        return self._pools_of[group][tier]

    def lift(self, page: Page) -> None:
        if page.parked:
            page.parked = False
            for pool in self._pools_holding(page):
                pool.unpark(page)

    def settle(self, page: Page) -> None:
        """Make a page evictable if it is idle, and free it if nobody can ever use it."""
        if page.locks or page.busy is Busy.MOVING:
            return
        if not (page.published or page.refs or page.busy):
            self.lift(page)
            self._free(page)
        elif not page.parked and page.tier is not None:
            page.parked = True
            for pool in self._pools_holding(page):
                pool.park(page)

    def requeue(self, page: Page) -> None:
        if page.parked:
            for pool in self._pools_holding(page):
                pool.requeue(page)

    def touch(self, page: Page) -> None:
        page.stamp = next(self.stamps)
        self.requeue(page)

    def lock(self, pages: Sequence[Page]) -> None:
        """Lock pages of one group, heads first."""
        if not pages:
            return
        device, on_device = self.device[pages[0].group], Tier.DEVICE
        for page in pages:
            page.locks += 1
            if page.locks > 1:
                continue
            device.in_use += 1
            if page.parked and page.tier is on_device and page.disk_slot == NO_SLOT:
                page.parked = False  # `lift`, inlined for the case that a long hit repeats.
                device.unpark(page)
            else:
                self.lift(page)

    def unlock(self, pages: Sequence[Page], stamps: Iterable[int] | None) -> None:
        """Unlock pages of one group, tails first. Without stamps they keep their place in the order."""
        if not pages:
            return
        device, on_device = self.device[pages[0].group], Tier.DEVICE
        for page, stamp in zip(reversed(pages), stamps or (), strict=False):
            page.stamp = stamp
        for page in reversed(pages):
            page.locks -= 1
            if page.locks:
                continue
            device.in_use -= 1
            if page.published and page.tier is on_device and page.disk_slot == NO_SLOT and not page.busy:
                page.parked = True  # `settle`, inlined likewise.
                device.park(page)
            else:
                self.settle(page)

    def publish(self, page: Page, key: Key, parent: Key, label: bytes | None, *, computed: bool) -> None:
        assert page.tier is not None and not page.published
        self.lift(page)
        page.published, page.key, page.parent = True, key, parent
        page.label = unknown_label(key) if label is None else label
        self.trees[page.group].add(page)
        if not page.partial:
            self.events.append("stored", page.group, key, page.tier, page.priority, computed=computed)
        self.settle(page)

    def forget(self, page: Page) -> None:
        """Take a page out of the cache. Leases and copies that are using it keep it until they end."""
        self.lift(page)
        if page.published:
            assert page.tier is not None
            if not page.partial:
                self.events.append("removed", page.group, page.key, page.tier, page.priority)
                self.ghosts.add(page.key)
            self.trees[page.group].remove(page)
            page.published, page.deadline = False, None
            page.key = page.key if page.disk_slot != NO_SLOT else b""  # The file still goes by it.
        self.settle(page)

    def lose(self, page: Page) -> None:
        """Forget a page whose bytes are gone, whoever is using it."""
        self.forget(page)
        self.lift(page)
        self._free(page)
        page.lost = True

    def move(self, page: Page, tier: Tier, slot: int = NO_SLOT) -> None:
        """Let a page lie in a new memory slot, or on disk alone, and free the memory slot that it had."""
        self.lift(page)
        old = page.tier
        if old is not None and old is not Tier.DISK:
            self.pool(page.group, old).give(page.slot)
        page.tier, page.slot = tier, slot
        if page.public:
            self.events.append("updated", page.group, page.key, tier, page.priority, old_tier=old)
            if tier is Tier.DISK:
                self.trees[page.group].relabel(page, unknown_label(page.key))
        elif old is Tier.DISK:
            self.drop_file(page)  # Its owner may write it again.
        self.settle(page)

    def add_file(self, page: Page, disk_slot: int) -> None:
        self.lift(page)
        page.disk_slot = disk_slot
        self.settle(page)

    def drop_file(self, page: Page) -> None:
        """Delete the disk copy of a page that lies in memory too."""
        self.lift(page)
        self.delete_file(page, page.disk_slot)
        page.disk_slot = NO_SLOT
        self.settle(page)

    def delete_file(self, page: Page, disk_slot: int) -> None:
        assert self.storage is not None
        self.storage.delete(header_of(page))
        self.pool(page.group, Tier.DISK).give(disk_slot)

    def _appraise(self, cohort: Cohort) -> float:
        assert self.reuse is not None
        return self.reuse.value(cohort, self.now)

    def _free(self, page: Page) -> None:
        if page.slot != NO_SLOT:
            assert page.tier is not None
            self.pool(page.group, page.tier).give(page.slot)
        if page.disk_slot != NO_SLOT:
            self.delete_file(page, page.disk_slot)
        page.tier, page.slot, page.disk_slot = None, NO_SLOT, NO_SLOT

    def _pools_holding(self, page: Page) -> tuple[Pool, ...]:
        assert page.tier is not None
        pools = self._pools_of[page.group]
        if page.disk_slot == NO_SLOT or page.tier is Tier.DISK:
            return (pools[page.tier],)
        return pools[page.tier], pools[Tier.DISK]
