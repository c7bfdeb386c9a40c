"""Counts everything again from the pages themselves, and compares that with the cache's books."""

from collections import Counter

from kvcache import Tier
from kvcache.page import PageState


def audit(cache, leases, storage):
    store = cache._store
    refs, locks = Counter(), Counter()
    for lease in leases:
        for table in lease._tables:
            refs.update([*table.live(), *table._claimed])
            if lease.running:
                locks.update(table.live())
            if table.source:
                locks[table.source] += 1
    pages = {*refs, *locks, *(page for tree in store.trees for page in tree.pages.values())}
    for page in pages:
        assert (page.refs, page.locks) == (refs[page], locks[page])
        away = page.state is PageState.MOVING or page.tier is None
        assert page.parked == (not page.locks and not away)
        assert not (page.refs and page.deadline is not None), "a referenced page is counting down"
        assert page.deadline is None or page.deadline > store.now, "an overdue page has not expired"
        assert (
            page.refs
            or not page.published
            or page.duration_s is None
            or page.deadline is not None
            or (cache._claims.notes is not None)
        )
    for tier, pools in store.pools.items():
        for pool in pools:
            own = [page for page in pages if store.pool(page, tier) is pool]
            _audit_pool(pool, own, settled=not cache.busy)
            if tier is Tier.DEVICE:
                assert pool.in_use == sum(page.locks > 0 for page in own) <= pool.total
    for tree in store.trees:
        assert all(page in page.holding.pages for page in tree.pages.values()), "a purge would miss a page"
        _audit_tree(tree)
    if Tier.DISK in store.pools:
        assert len(storage.files) <= sum(pool.total for pool in store.pools[Tier.DISK])


def _audit_pool(pool, pages, settled):
    held = [page for page in pages if pool.holds(page)]
    slots = [page.disk_slot if pool.tier is Tier.DISK else page.slot for page in held]
    assert all(slot in pool._slots for slot in slots), "a slot lies in another pool"
    assert len({*slots, *pool._returned}) == len(slots) + len(pool._returned), "a slot has two owners"
    assert len(slots) + pool.free <= pool.total
    if not settled:  # Copies also hold their targets, and pages that nothing else refers to any more.
        return
    assert len(slots) + pool.free == pool.total, "a slot has leaked"
    assert pool.leaving == pool.copying == 0
    idle = [page for page in held if page.parked]
    assert pool.idle == len(idle)
    needed = {(page.group, page.needs) for page in idle}
    leaves = [page for page in idle if (page.group, page.key) not in needed]
    first = pool.queue.peek()
    assert (first in leaves) if idle else first is None
    if pool.shares:
        assert pool.shares.held == Counter(page.owner.tenant for page in held)
        leaves = [page for page in leaves if page.owner.tenant == first.owner.tenant]
    assert all(first.standing <= page.standing for page in leaves), "a higher priority would leave first"


def _audit_tree(tree):
    children = [page for parent in tree._children for page in tree.children(parent)]
    assert len(children) == len(tree.pages)
    for parent in tree._children:
        siblings = tree.children(parent)
        assert [page.label for page in siblings] == sorted(page.label for page in siblings)
        assert all(page.parent == parent and page.published for page in siblings)
    for page in children:
        assert (page.effective, page.reach) == tree._weigh(page)


class EventReader:
    """Follows the events alone, and must always know what a snapshot would say."""

    def __init__(self):
        self.seq, self.pages = 0, {}

    def check(self, cache):
        for event in cache.events(self.seq):
            name = event.group, event.key
            assert event.seq == self.seq + 1
            self.seq = event.seq
            old = self.pages.pop(name, None)
            assert (old is None) == (event.kind == "stored")
            if event.kind == "updated":
                old_tier = event.tier if event.old_tier is None else event.old_tier
                assert old == (old_tier, event.priority if event.old_priority is None else event.old_priority)
            if event.kind != "removed":
                self.pages[name] = event.tier, event.priority
        assert +cache._store.events.pages == Counter(self.pages.values())
        held = cache.snapshot().pages
        assert self.pages == {(page.group, page.key): (page.tier, page.retention.priority) for page in held}
