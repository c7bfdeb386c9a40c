"""The published pages of one layer group: found by key, by leading tokens, and by descent.

Pages are linked by key and not by pointer, so a page may outlive its parent and join it again later.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from operator import attrgetter

from kvcache.keys import TOKEN_BYTES, Key
from kvcache.page import Page

_LABEL = attrgetter("label")
_UNKNOWN = b"\xff" * TOKEN_BYTES  # No vocabulary has this token.

# An effective priority, and how many more ancestors it is handed to.
_Weight = tuple[int, int]
_NOTHING: _Weight = (-1, 0)


def unknown_label(key: Key) -> bytes:
    """The label of a page that matches as a whole block only."""
    return _UNKNOWN + key


def _common_tokens(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    difference = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return (size - (difference.bit_length() + 7) // 8) // TOKEN_BYTES


class PrefixTree:
    def __init__(self, reach_blocks: int | None, on_reweigh: Callable[[Page], None], shards: int = 1) -> None:
        self.pages: dict[Key, Page] = {}
        self.chained = reach_blocks is None
        # Sorted by label. Nearly every page is an only child, and goes without a list to save memory.
        self._children: dict[Key, Page | list[Page]] = {}
        self._reach, self._decay = (1, 0) if reach_blocks is None else (reach_blocks, 1)
        self._on_reweigh = on_reweigh
        self._shards = shards

    def find(self, key: Key) -> Page | None:
        """The page that may be served under this key. `pages` also has purged ones, until they are swept."""
        page = self.pages.get(key)
        return None if page is None or page.holding.purged else page

    def add(self, page: Page) -> None:
        self.pages[page.key] = page
        page.needs = self.needed_by(page)
        self._link(page)
        page.effective, page.reach = self._weigh(page)
        self._hand_up(page.parent, _NOTHING, self._offer(page))

    def remove(self, page: Page) -> None:
        del self.pages[page.key]
        page.needs = None
        self._unlink(page)
        self._hand_up(page.parent, self._offer(page), _NOTHING)

    def needed_by(self, page: Page) -> Key | None:
        """The key of the nearest ancestor in the page's own shard, if the way there is known."""
        if not self.chained:
            return None
        key = page.parent
        for _ in range(self._shards - 1):
            if (between := self.pages.get(key)) is None:
                return None
            key = between.parent
        return key

    def relabel(self, page: Page, label: bytes) -> None:
        self._unlink(page)
        page.label = label
        self._link(page)

    def reweigh(self, page: Page) -> None:
        """Take note of a change in the page's own priority."""
        old = self._offer(page)
        self._set(page, self._weigh(page))
        self._hand_up(page.parent, old, self._offer(page))

    def children(self, parent: Key) -> list[Page]:
        children = self._children.get(parent, [])
        return children if isinstance(children, list) else [children]

    def ancestors(self, parent: Key) -> Iterator[Page]:
        """The page with this key, then its parent, and so on while they exist."""
        while page := self.pages.get(parent):
            yield page
            parent = page.parent

    def closest_child(self, parent: Key, tokens: bytes) -> tuple[Page | None, int]:
        """The child that shares the most leading tokens with these encoded ones, and how many."""
        siblings = self.children(parent)
        index = bisect_left(siblings, tokens, key=_LABEL)
        best, most = None, 0
        # In sorted order, the longest common prefix is with one of the two nearest that are not purged.
        for side in (range(index - 1, -1, -1), range(index, len(siblings))):
            for page in map(siblings.__getitem__, side):
                if (common := _common_tokens(page.label, tokens)) <= most:
                    break
                if not page.purged:
                    best, most = page, common
                    break
        return best, most

    def previous_sibling(self, page: Page) -> Page | None:
        siblings = self.children(page.parent)
        index = bisect_left(siblings, page.label, key=_LABEL)
        return siblings[index - 1] if index else None

    def _link(self, page: Page) -> None:
        if page.parent in self._children:
            siblings = self._children[page.parent] = self.children(page.parent)
            insort(siblings, page, key=_LABEL)
        else:
            self._children[page.parent] = page

    def _unlink(self, page: Page) -> None:
        siblings = self._children[page.parent]
        if isinstance(siblings, Page) or len(siblings) == 1:
            del self._children[page.parent]
        else:
            del siblings[siblings.index(page, bisect_left(siblings, page.label, key=_LABEL))]

    def _offer(self, page: Page) -> _Weight:
        return (page.effective, page.reach - self._decay) if page.reach else _NOTHING

    def _weigh(self, page: Page, at_most: _Weight | None = None) -> _Weight:
        weight = (page.priority, self._reach)
        for child in self.children(page.key):
            if weight == at_most:
                break
            weight = max(weight, self._offer(child))
        return weight

    def _set(self, page: Page, weight: _Weight) -> None:
        changed = page.effective != weight[0]
        page.effective, page.reach = weight
        if changed:
            self._on_reweigh(page)

    def _hand_up(self, parent: Key, old: _Weight, new: _Weight) -> None:
        """A child's offer went from `old` to `new`. Siblings are read only if it was the best one."""
        while old != new and (page := self.pages.get(parent)):
            current = (page.effective, page.reach)
            if new <= current:
                if old != current or current == (page.priority, self._reach):
                    return
                new = self._weigh(page, at_most=current)
            old = self._offer(page)
            self._set(page, new)
            parent, new = page.parent, self._offer(page)
