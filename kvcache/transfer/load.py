"""Raising pages to a faster tier, and finding slots for new ones."""

from collections import Counter
from collections.abc import Iterable

from kvcache.eviction.queues import ANY_PAGE, Ceiling
from kvcache.page import Page
from kvcache.state.page_store import Ledger
from kvcache.tiers import Tier
from kvcache.transfer.offload import Offloader
from kvcache.transfer.tracker import Carrier, Move


class Loader:
    def __init__(self, ledger: Ledger, carrier: Carrier, offloader: Offloader) -> None:
        self._ledger = ledger
        self._carrier = carrier
        self._offloader = offloader

    @property
    def busy(self) -> bool:
        return self._carrier.busy

    def raise_to(self, tier: Tier, pages: Iterable[Page], ceiling: Ceiling = ANY_PAGE) -> bool:
        """Place or start loading as many of these slower or new pages as can be. True if all got a slot."""
        ledger = self._ledger
        pages = [page for page in pages if not page.busy]
        for page in pages:  # Or making room might evict the very pages that it is made for.
            ledger.begin_move(page)
        wanted = Counter(ledger.pool(page, tier) for page in pages)
        self._offloader.make_room(wanted, ceiling, pages[-1].owner.tenant if pages else None)
        moves, complete = [], True
        for page in pages:
            pool = ledger.pool(page, tier)
            if pool.free and page.tier is not None:
                moves.append(Move(page, page.tier, tier, pool.take(page)))
                continue
            if pool.free:
                ledger.place(page, tier)
            else:
                complete = False
            ledger.end_transfer(page)
        if moves:
            self._carrier.start(moves, lambda failed: self._end(moves, failed))
        return complete

    def _end(self, moves: list[Move], failed: set[int]) -> None:
        ledger = self._ledger
        for index, (page, _, target, slot, _) in enumerate(moves):
            assert target is not None
            if index in failed:
                ledger.pool(page, target).give(slot)
                ledger.lose(page)
            else:
                self._carrier.counters["loads"] += 1
                ledger.move(page, target, slot)
            ledger.end_transfer(page)
