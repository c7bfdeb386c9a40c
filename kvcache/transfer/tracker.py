"""The copies in flight: what they pin, when they are given up, and which tiers can be trusted with more."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kvcache.copies import Copy, Transfer
from kvcache.page import NO_SLOT, Page
from kvcache.state.page_store import PageStore, header_of
from kvcache.state.pool import Pool
from kvcache.tiers import Tier

FAILURES_BEFORE_REST = 3
REST_S = 10.0


class Move(NamedTuple):
    """A copy of a page into `slot`, which has been taken for it. A tier of None is `buffer`."""

    page: Page
    source: Tier | None
    target: Tier | None
    slot: int = NO_SLOT
    buffer: memoryview | None = None


@dataclass(slots=True)
class _Flight:
    pools: list[Pool]
    deadline: float
    on_end: Callable[[set[int]], None]
    abandoned: bool = False


class TransferTracker:
    def __init__(self, store: PageStore, timeout_s: float) -> None:
        self.counters: Counter[str] = Counter()
        self._store = store
        self._timeout_s = timeout_s
        self._flights: dict[Transfer, _Flight] = {}
        self._failures: Counter[Tier] = Counter()  # Of writes, in a row.
        self._rests_until: dict[Tier, float] = {}

    @property
    def busy(self) -> bool:
        return bool(self._flights)

    def accepts(self, tier: Tier) -> bool:
        return tier in self._store.pools and self._rests_until.get(tier, 0.0) <= self._store.now

    def start(self, moves: list[Move], on_end: Callable[[set[int]], None]) -> None:
        """`on_end` gets the indexes of the moves that failed, from a later `poll`."""
        store = self._store
        assert store.storage is not None
        copies, pools = [], []
        for page, source, target, slot, buffer in moves:
            header = header_of(page, page.retention(store.now))
            source_slot = page.disk_slot if source is Tier.DISK else page.slot
            copies.append(Copy(header, source, source_slot, target, slot, buffer))
            pools += [store.pool(page, tier) for tier in (source, target) if tier is not None]
        for pool in pools:
            pool.copying += 1
        transfer = Transfer(copies)
        self._flights[transfer] = _Flight(pools, store.now + self._timeout_s, on_end)
        store.storage.start(transfer)

    def poll(self) -> None:
        if not self._flights:
            return
        storage = self._store.storage
        assert storage is not None
        for transfer in storage.finished():
            flight = self._flights.pop(transfer)
            for pool in flight.pools:
                pool.copying -= 1
            self._judge(transfer, flight.abandoned)
            flight.on_end(transfer.failed)
        for transfer, flight in self._flights.items():
            if flight.deadline <= self._store.now and not flight.abandoned:
                # Keep the pins: until the storage returns it, it may still touch its slots.
                flight.abandoned = True
                self.counters["copy_timeouts"] += 1
                storage.abandon(transfer)

    def _judge(self, transfer: Transfer, timed_out: bool) -> None:
        failed = [transfer.copies[index] for index in transfer.failed]
        for copy in failed:
            self.counters["disk_errors" if Tier.DISK in (copy.source, copy.target) else "copy_errors"] += 1
        for tier in (Tier.HOST, Tier.DISK):
            if any(copy.target is tier and copy.source is not Tier.DISK for copy in failed):
                self._failures[tier] += FAILURES_BEFORE_REST if timed_out else 1
                if self._failures[tier] >= FAILURES_BEFORE_REST:
                    self._rests_until[tier] = self._store.now + REST_S
            elif any(copy.target is tier for copy in transfer.copies):
                self._failures[tier] = 0
