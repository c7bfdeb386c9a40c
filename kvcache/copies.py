"""Copies between tiers, as the plain data that the cache hands to whatever holds the bytes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvcache.keys import Key, Owner
from kvcache.retention import Retention
from kvcache.tiers import Tier


class PageHeader(NamedTuple):
    """What travels with a page's bytes, to disk or to a peer."""

    group: int
    key: Key
    parent: Key
    owner: Owner
    retention: Retention
    public: bool = True  # `Page.announced`. A suspended request's own page means nothing after a restart.
    shard: int = 0


class PageCopy(NamedTuple):
    """A copy between two device slots, to be made before a step computes."""

    group: int
    source: int
    target: int


class Copy(NamedTuple):
    """A tier of None is `buffer`. On disk, a page is found by its header and not by its slot."""

    header: PageHeader
    source: Tier | None
    source_slot: int
    target: Tier | None
    target_slot: int
    buffer: memoryview | None = None


@dataclass(eq=False, slots=True)
class Transfer:
    copies: list[Copy]
    failed: set[int] = field(default_factory=set)  # Indexes into `copies`, filled in by the storage.


class Storage(Protocol):
    """Moves bytes. No method may block, and none calls back into the cache."""

    def start(self, transfer: Transfer) -> None: ...

    def finished(self) -> list[Transfer]:
        """The transfers that will never touch their slots again, each returned once."""

    def abandon(self, transfer: Transfer) -> None:
        """Stop a transfer that has taken too long. It too comes back from `finished`."""

    def rewrite(self, header: PageHeader) -> None:
        """Store a new retention for a page on disk."""

    def delete(self, header: PageHeader) -> None: ...

    def after_writes(self, call: Callable[[], None]) -> None:
        """Call this, from any thread, once every write and delete asked for so far has been tried."""
