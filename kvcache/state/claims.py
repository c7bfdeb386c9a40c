"""The life of a page's priority: claims, references, the countdown, and what a cluster must hear of them."""

import heapq
from collections.abc import Iterable
from itertools import count

from kvcache.events import RetentionNote, SharedRetention
from kvcache.page import NO_SLOT, Page
from kvcache.retention import DEFAULT_PRIORITY, PLAIN_USE, Claim, Retention
from kvcache.state.page_store import PageStore, header_of

_SLACK = 256


class Notes:
    """What the index has yet to hear. When too much piles up, a snapshot must stand in for it."""

    def __init__(self, capacity: int) -> None:
        self.overflowed = False
        self.held: set[Page] = set()  # The pages on which the index counts a reference of this cache.
        self.unsent: set[Page] = set()
        self._capacity = capacity
        self._notes: list[RetentionNote] = []

    def add(self, page: Page, note: RetentionNote) -> None:
        if len(self._notes) >= self._capacity:
            self.take()
            self.overflowed = True
        self._notes.append(note)
        self.unsent.add(page)

    def take(self) -> list[RetentionNote]:
        notes, self._notes = self._notes, []
        self.unsent.clear()
        self.overflowed = False
        return notes


class Claims:
    def __init__(self, store: PageStore, notes: Notes | None) -> None:
        self.notes = notes
        self.orders = count(1)  # A lease draws one, and all its claims count as made at that moment.
        self._store = store
        self._deadlines: list[tuple[float, int, Page]] = []
        self._ties = count()
        self._sweep_at = _SLACK
        self._stale_files: dict[Page, None] = {}

    def claim(self, pages: Iterable[Page], claims: Iterable[Claim], order: int) -> None:
        """Take a reference on each page, and apply its claim unless a later one has been applied."""
        for page, claim in zip(pages, claims, strict=False):
            page.refs += 1
            if page.parked:
                self._store.requeue(page)
            if claim is PLAIN_USE and page.priority == DEFAULT_PRIORITY and page.duration_s is None:
                if order > page.claim_order:
                    page.claim_order = order
            elif page.published:
                self._apply(page, claim, order)

    def create(self, page: Page, claim: Claim, order: int) -> None:
        """Record the claim of the lease that has just published a page at that claim's priority."""
        if claim is PLAIN_USE:
            page.claim_order = order
        else:
            self._apply(page, claim, order)

    def release(self, pages: Iterable[Page]) -> None:
        held = self.notes.held if self.notes else ()
        for page in pages:
            page.refs -= 1
            if page.refs:
                continue
            if page.duration_s is not None and page.published:
                self._set(page, Retention(page.priority, page.duration_s, page.duration_s, page.renewing))
            if held and page in held:
                self._note(page, RetentionNote("release", page.group, page.key))
            if not page.locks:
                self._store.requeue(page)
                self._store.settle(page)

    def inherit(self, page: Page, retention: Retention) -> None:
        """Give a page that came from disk or from a peer the retention that it had there."""
        if retention.expires_in_s is None:  # It was referenced there. Nothing refers to it here.
            retention = retention._replace(expires_in_s=retention.duration_s)
        if retention.expires_in_s is not None and retention.expires_in_s <= 0:
            retention = Retention()
        if retention != page.retention(self._store.now):
            self._set(page, retention)
        if not page.plain:
            self._note(page, RetentionNote("seed", page.group, page.key, retention=retention))

    def share(self, verdict: SharedRetention) -> None:
        assert self.notes is not None
        page = self._store.trees[verdict.group].pages.get(verdict.key)
        if page is None or page in self.notes.unsent:  # The verdict is older than what this cache knows.
            return
        self._set(page, verdict.retention._replace(expires_in_s=None) if page.refs else verdict.retention)
        if page.refs and not page.plain and page not in self.notes.held:
            self._note(page, RetentionNote("hold", page.group, page.key))

    def expire(self) -> None:
        while self._deadlines and self._deadlines[0][0] <= self._store.now:
            deadline, _, page = heapq.heappop(self._deadlines)
            if page.deadline == deadline:
                self._set(page, Retention())

    def file_is_stale(self, page: Page) -> None:
        self._stale_files[page] = None

    def save(self) -> None:
        """Bring the retention stored on disk up to date."""
        for page in self._stale_files:
            if page.announced and page.disk_slot != NO_SLOT:
                assert self._store.storage is not None
                self._store.storage.rewrite(header_of(page, page.retention(self._store.now)))
        self._stale_files.clear()

    def _apply(self, page: Page, claim: Claim, order: int) -> None:
        priority, duration_s, renewing = None, page.duration_s, page.renewing
        if order >= page.claim_order:
            page.claim_order = order
            if not (renewing and claim == PLAIN_USE):
                duration_s, renewing = claim.duration_s, claim.renewing
        if claim.priority is not None and order >= page.priority_order:
            page.priority_order, priority = order, claim.priority
        self._set(
            page, Retention(page.priority if priority is None else priority, duration_s, None, renewing)
        )
        self._note(page, RetentionNote("claim", page.group, page.key, Claim(priority, duration_s, renewing)))

    def _set(self, page: Page, retention: Retention) -> None:
        old, (page.priority, page.duration_s, left_s, page.renewing) = page.priority, retention
        page.deadline = None if left_s is None else self._store.now + left_s
        if page.deadline is not None:
            self._count_down(page, page.deadline)
        if page.disk_slot != NO_SLOT:
            self.file_is_stale(page)
        if page.priority != old:
            assert page.tier is not None
            self._store.trees[page.group].reweigh(page)
            if not page.partial:
                events = self._store.events
                events.append("updated", page.group, page.key, page.tier, page.priority, old_priority=old)

    def _count_down(self, page: Page, deadline: float) -> None:
        heapq.heappush(self._deadlines, (deadline, next(self._ties), page))
        if len(self._deadlines) > self._sweep_at:
            current = {entry[2]: entry for entry in self._deadlines if entry[2].deadline == entry[0]}
            self._deadlines = sorted(current.values())
            self._sweep_at = 2 * len(current) + _SLACK

    def _note(self, page: Page, note: RetentionNote) -> None:
        if self.notes is None:
            return
        if note.kind == "release":
            self.notes.held.discard(page)
        if page.announced:
            if note.kind in ("claim", "hold"):
                self.notes.held.add(page)
            self.notes.add(page, note)
