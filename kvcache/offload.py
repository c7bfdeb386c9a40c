"""Making room in a tier: which pages go down, where to, and which are dropped."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count

from kvcache.carrier import Carrier, Move
from kvcache.claims import Claims
from kvcache.keys import digest
from kvcache.ledger import Ledger
from kvcache.page import NO_SLOT, SUSPENDED_RANK, Busy, Page
from kvcache.pool import Pool
from kvcache.tiers import Tier

# Only pages with a (rank, stamp) below this may be displaced.
Ceiling = tuple[int, float]
ANY_PAGE: Ceiling = (SUSPENDED_RANK, math.inf)


@dataclass(slots=True)
class _Eviction:
    """Pages that leave one tier together or, if a copy fails, not at all."""

    tier: Tier
    moves: list[Move] = field(default_factory=list)
    drops: list[tuple[Page, int]] = field(default_factory=list)  # With their stamps when chosen.

    @property
    def pages(self) -> list[Page]:
        return [move.page for move in self.moves] + [page for page, _ in self.drops]


class Offloader:
    def __init__(self, ledger: Ledger, claims: Claims, carrier: Carrier, min_priority: int) -> None:
        self._ledger = ledger
        self._claims = claims
        self._carrier = carrier
        self._min_priority = min_priority
        self._private_names = count()

    def make_room(
        self, wanted: Mapping[Pool, int], ceiling: Ceiling = ANY_PAGE, *, early: bool = False
    ) -> None:
        """Start freeing slots until these pools of one tier have as many as wanted.

        Pages that need no copy are gone on return. An `early` call drops no page that has no other copy.
        """
        eviction = None
        for pool, slots in wanted.items():
            if (missing := slots - pool.free - pool.leaving) > 0:
                eviction = eviction or _Eviction(pool.tier)
                self._plan(eviction, pool, missing, ceiling, early)
        if eviction is None:
            return
        for page in eviction.pages:
            self._ledger.pool(page.group, eviction.tier).leaving += 1
        if not eviction.moves:
            self._end(eviction, set())
            return
        self._carrier.start(eviction.moves, lambda failed: self._end(eviction, failed))
        self._back_up_ancestors([move.page for move in eviction.moves if move.target is Tier.DISK])

    def worth_keeping(self, page: Page) -> bool:
        return page.tier is not Tier.DEVICE or page.effective >= self._min_priority

    def back_up(self, pages: Iterable[Page], ceiling: Callable[[Page], Ceiling]) -> None:
        """Copy pages to disk and leave them in memory, as far as there is room."""
        moves = []
        for page in pages:
            if page.public and not page.busy and page.disk_slot == NO_SLOT:
                page.busy = Busy.READ
                pool = self._ledger.pool(page.group, Tier.DISK)
                if self._displace_file(pool, ceiling(page)):
                    moves.append(Move(page, page.tier, Tier.DISK, pool.take()))
                else:
                    page.busy = None
        if moves:
            self._carrier.start(moves, lambda failed: self._end_back_up(moves, failed))

    def _plan(self, eviction: _Eviction, pool: Pool, slots: int, ceiling: Ceiling, early: bool) -> None:
        victims = self._choose(pool, slots, ceiling)
        leaving = [page for page in victims if page.refs or self.worth_keeping(page)]
        staying: list[Page] = []
        homeless = leaving
        for tier in Tier:
            if tier > pool.tier and homeless and self._carrier.accepts(tier):
                homeless = self._house(eviction, homeless, self._ledger.pool(victims[0].group, tier), staying)
        housed = set(leaving).difference(homeless)
        for page in victims:
            if page in housed:
                continue
            if page.disk_slot != NO_SLOT or not (page.refs or early):
                eviction.drops.append((page, page.stamp))
            else:
                staying.append(page)
        for page in staying:
            page.busy = None
            self._ledger.settle(page)

    def _choose(self, pool: Pool, slots: int, ceiling: Ceiling) -> list[Page]:
        victims: list[Page] = []
        # Wait for a page that is being read rather than take a dearer one in its place.
        while len(victims) < slots and (page := pool.queue.peek(ceiling)) and not page.busy:
            page.busy = Busy.MOVING
            self._ledger.lift(page)
            victims.append(page)
        return victims

    def _house(self, eviction: _Eviction, pages: list[Page], below: Pool, waiting: list[Page]) -> list[Page]:
        """Give pages a slot below, or have them wait for one. Returns those for which it has no room."""
        homeless = []
        if below.tier is Tier.HOST:
            self._displace_from_host(below, pages)
        filling = False
        for page in pages:
            if below.tier is Tier.DISK:
                if page.disk_slot != NO_SLOT or (page.published and page.partial):
                    homeless.append(page)
                    continue
                self._displace_file(below, (page.effective, math.inf))
            if below.free:
                filling = True
                if below.tier is Tier.DISK and not page.published:
                    page.key = digest(b"private %d" % next(self._private_names))
                eviction.moves.append(Move(page, eviction.tier, below.tier, below.take()))
            elif filling or below.copying:  # What is arriving there may yet give way to this page.
                waiting.append(page)
            else:
                homeless.append(page)
        return homeless

    def _displace_from_host(self, host: Pool, pages: list[Page]) -> None:
        # Pages come cheapest first and take free slots in that order, so a cheap one may take a slot that
        # was freed for a dear one. Room is therefore made at the cheapest priority that has any effect.
        for priority in sorted({page.effective for page in pages}):
            wanted = sum(page.effective == priority for page in pages)
            self.make_room({host: wanted}, (priority, math.inf))
            if host.free or host.leaving:
                pages.sort(key=lambda page: page.effective < priority)
                return

    def _displace_file(self, disk: Pool, ceiling: Ceiling) -> bool:
        page = None if disk.free else disk.queue.peek(ceiling)
        if page and not page.busy:
            if page.tier is Tier.DISK:
                self._carrier.counters["drops"] += 1
                self._ledger.forget(page)
            else:
                self._ledger.drop_file(page)
        return disk.free > 0

    def _end(self, eviction: _Eviction, failed: set[int]) -> None:
        ledger = self._ledger
        for page, _, target, slot, _ in eviction.moves:
            assert target is not None
            # A lease may have asked for the page meanwhile, and may have written it if it is private.
            wanted_here = page.locks > 0 and eviction.tier is Tier.DEVICE
            if failed or (wanted_here and not (target is Tier.DISK and page.public)):
                self._undo(page, target, slot)
                continue
            self._carrier.counters["offloads"] += 1
            if target is Tier.DISK:
                self._add_file(page, slot)
            if not wanted_here:
                ledger.move(page, target, slot if target is Tier.HOST else NO_SLOT)
        for page, stamp in () if failed else eviction.drops:
            if page.locks or page.stamp != stamp:
                continue
            if page.disk_slot != NO_SLOT:
                ledger.move(page, Tier.DISK)
            elif not page.refs:
                self._carrier.counters["drops"] += 1
                ledger.forget(page)
        for page in eviction.pages:
            ledger.pool(page.group, eviction.tier).leaving -= 1
            page.busy = None
            ledger.settle(page)

    def _undo(self, page: Page, target: Tier, slot: int) -> None:
        if target is Tier.DISK:
            self._ledger.delete_file(page, slot)
        else:
            self._ledger.pool(page.group, target).give(slot)

    def _add_file(self, page: Page, slot: int) -> None:
        self._ledger.add_file(page, slot)
        if page.claim_order:  # A claim may have come while the file was being written.
            self._claims.file_is_stale(page)

    def _back_up_ancestors(self, pages: list[Page]) -> None:
        """A page on disk is of use after a crash only if its ancestors are there too."""
        found: dict[Page, None] = {}
        for page in pages:
            if page.needs is not None:
                for ancestor in self._ledger.trees[page.group].ancestors(page.needs):
                    if ancestor in found or ancestor.disk_slot != NO_SLOT:
                        break
                    found[ancestor] = None
        self.back_up(reversed(found), lambda page: (page.effective, math.inf))

    def _end_back_up(self, moves: list[Move], failed: set[int]) -> None:
        for index, move in enumerate(moves):
            if index in failed or not move.page.published:
                self._undo(move.page, Tier.DISK, move.slot)
            else:
                self._add_file(move.page, move.slot)
            move.page.busy = None
            self._ledger.settle(move.page)
