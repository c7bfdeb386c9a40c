"""The order in which idle pages leave a pool."""

import heapq
from collections.abc import Callable

from kvcache.page import Page

_SLACK = 256


class EvictionQueue:
    """The lowest rank first, and within a rank the least recently released.

    Nothing is removed when a page is used again or changes rank. Its entry goes stale and is skipped, and
    its pool pushes it anew whenever it may have become the next to leave.
    """

    def __init__(self, evictable: Callable[[Page], bool]) -> None:
        self._evictable = evictable
        self._heap: list[tuple[int, int, Page]] = []
        self._sweep_at = _SLACK

    def push(self, page: Page) -> None:
        heapq.heappush(self._heap, (page.rank, page.stamp, page))
        if len(self._heap) > self._sweep_at:
            self._heap = sorted({entry for entry in self._heap if self._current(entry)})
            self._sweep_at = 2 * len(self._heap) + _SLACK

    def peek(self) -> Page | None:
        while self._heap and not self._current(self._heap[0]):
            heapq.heappop(self._heap)
        return self._heap[0][2] if self._heap else None

    def _current(self, entry: tuple[int, int, Page]) -> bool:
        rank, stamp, page = entry
        return page.stamp == stamp and page.rank == rank and self._evictable(page)
