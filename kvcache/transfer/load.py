"""Promoting pages to a faster tier, and finding slots for new ones."""

from collections import Counter
from collections.abc import Iterable, Sequence

from kvcache.eviction.queues import ANY_PAGE, Ceiling
from kvcache.page import Page
from kvcache.state.page_store import PageStore
from kvcache.tiers import Tier
from kvcache.transfer.offload import Offloader
from kvcache.transfer.tracker import Move, TransferTracker


class Loader:
    def __init__(self, store: PageStore, tracker: TransferTracker, offloader: Offloader) -> None:
        self._store = store
        self._tracker = tracker
        self._offloader = offloader

    @property
    def busy(self) -> bool:
        return self._tracker.busy

    def promote(self, tier: Tier, pages: Iterable[Page], ceiling: Ceiling = ANY_PAGE) -> bool:
        """Place or start loading as many of these slower or new pages as can be. True if all got a slot."""
        store = self._store
        pages = [page for page in pages if not page.busy]
        for page in pages:  # Or making room might evict the very pages that it is made for.
            store.begin_move(page)
        wanted = Counter(store.pool(page, tier) for page in pages)
        self._offloader.make_room(wanted, ceiling, pages[-1].owner.tenant if pages else None)
        moves, complete = [], True
        for page in pages:
            pool = store.pool(page, tier)
            if pool.free and page.tier is not None:
                moves.append(Move(page, page.tier, tier, pool.take(page)))
                continue
            if pool.free:
                store.place(page, tier)
            else:
                complete = False
            store.end_transfer(page)
        if moves:
            self._tracker.start(moves, lambda failed: self._end(moves, failed))
        return complete

    def place(self, pages: Sequence[Page]) -> None:
        """Give one tenant's new, locked pages the device slots that can be had at once."""
        store = self._store
        pools = [store.device[page.group][page.shard] for page in pages]
        self._offloader.make_room(Counter(pools), ANY_PAGE, pages[0].owner.tenant)
        for page, pool in zip(pages, pools, strict=True):
            if pool.free:
                store.place(page, pool.tier)

    def _end(self, moves: list[Move], failed: set[int]) -> None:
        store = self._store
        for index, (page, _, target, slot, _) in enumerate(moves):
            assert target is not None
            if index in failed:
                store.pool(page, target).give(slot)
                store.lose(page)
            else:
                self._tracker.counters["loads"] += 1
                store.move(page, target, slot)
            store.end_transfer(page)
