"""What the cache tells the outside: page events for anyone, retention notes for a cluster's index.

Both cover whole, published blocks only, and name them by key: never by token or salt.
"""

from collections import Counter, deque
from itertools import islice
from typing import Literal, NamedTuple

from kvcache.keys import Key
from kvcache.retention import Claim, Retention
from kvcache.tiers import Tier


class CacheEvent(NamedTuple):
    """`tier` is the fastest that holds the page; for `removed`, the last that did."""

    seq: int
    kind: Literal["stored", "updated", "removed"]
    group: int
    key: Key
    tier: Tier
    priority: int
    old_tier: Tier | None = None  # On `updated`, if the tier changed.
    old_priority: int | None = None  # On `updated`, if the priority changed.
    computed: bool = False  # On `stored`: a request made the page, which is a claim. A moved copy is none.


class RetentionNote(NamedTuple):
    """A claim or a reference that the page's other copies must hear of.

    `claim` also takes a reference, `hold` takes one without claiming, and `release` gives up this cache's
    last. `seed` offers the retention that a page brought from disk or from a peer, in case the index has
    none. Plain use of a page at the default priority with no duration changes nothing, and is not noted.
    """

    kind: Literal["claim", "hold", "release", "seed"]
    group: int
    key: Key
    claim: Claim | None = None
    retention: Retention | None = None


class PageRecord(NamedTuple):
    group: int
    key: Key
    tier: Tier
    retention: Retention
    held: bool


class SharedRetention(NamedTuple):
    """The index's verdict on a page, for every copy of it."""

    group: int
    key: Key
    retention: Retention


class Changes(NamedTuple):
    """The events in (after_seq, seq], and the notes made meanwhile. Apply the events first."""

    epoch: str
    after_seq: int
    seq: int
    events: list[CacheEvent]
    notes: list[RetentionNote]


class Snapshot(NamedTuple):
    """Every page as of event `seq`, for a reader that has lost its place, and the notes not yet taken."""

    epoch: str
    seq: int
    pages: list[PageRecord]
    notes: list[RetentionNote]


class EventLog:
    """The latest events. Sequence numbers start at 1 and have no holes within an epoch."""

    def __init__(self, epoch: str, capacity: int) -> None:
        self.epoch = epoch
        self.seq = 0
        self.pages: Counter[tuple[Tier, int]] = Counter()  # By tier and priority: what the events add up to.
        self._events: deque[CacheEvent] = deque(maxlen=capacity)

    def append(
        self,
        kind: Literal["stored", "updated", "removed"],
        group: int,
        key: Key,
        tier: Tier,
        priority: int,
        old_tier: Tier | None = None,
        old_priority: int | None = None,
        computed: bool = False,
    ) -> None:
        self.seq += 1
        if kind == "updated":
            self.pages[
                tier if old_tier is None else old_tier, priority if old_priority is None else old_priority
            ] -= 1
        self.pages[tier, priority] += -1 if kind == "removed" else 1
        self._events.append(
            CacheEvent(self.seq, kind, group, key, tier, priority, old_tier, old_priority, computed)
        )

    def since(self, seq: int) -> list[CacheEvent] | None:
        """The events after `seq`, or None if some are gone and the reader must resynchronise."""
        count = self.seq - seq
        if not 0 <= count <= len(self._events):
            return None
        return list(islice(reversed(self._events), count))[::-1]
