"""Forgets purged pages and deletes their files, a few at a time. Nothing can hit them meanwhile."""

import math
from collections import deque
from collections.abc import Callable

from kvcache.keys import Scope
from kvcache.page import Holding
from kvcache.state.page_store import PageStore
from kvcache.tiers import Tier


class Sweeper:
    def __init__(self, store: PageStore, wake: Callable[[], None]) -> None:
        self.pages_per_sweep = 128
        self._store = store
        self._wake = wake
        self._queue: deque[Holding | Callable[[], None]] = deque()
        self._deleting = False  # The storage has yet to get through the last sweep's files.

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def add(self, scope: Scope) -> int:
        """Returns how many pages the scope had."""
        holdings = [holding for holding in self._store.holdings.purge(scope) if holding.pages]
        self._queue += holdings
        return sum(len(holding.pages) for holding in holdings)

    def then(self, callback: Callable[[], None]) -> None:
        """Have `run` call this once the files of all pages added so far have been deleted."""
        # An empty sweep waits for the deletes of pages that were evicted before their purge.
        self._queue += (Holding(), callback)
        self._wake()

    def run(self) -> None:
        """One sweep at a time is with the storage, so that others' writes never wait behind a whole purge."""
        while self._queue and not self._deleting:
            if isinstance(head := self._queue[0], Holding):
                self.sweep(self.pages_per_sweep)
                return
            self._queue.popleft()
            head()

    def sweep(self, most_pages: float = math.inf) -> None:
        """Stops short of a callback that is waiting in the queue."""
        store, queue = self._store, self._queue
        while most_pages > 0 and queue and isinstance(holding := queue[0], Holding):
            most_pages -= 1
            if holding.pages:
                store.erase(holding.pages.popitem()[0])
            if not holding.pages:
                queue.popleft()
        self._deleting = True
        if store.storage is not None and Tier.DISK in store.pools:
            store.storage.after_writes(self._deleted)
        else:
            self._deleted()

    def _deleted(self) -> None:
        """From any thread."""
        self._deleting = False
        self._wake()
