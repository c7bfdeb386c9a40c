"""How much of a token sequence the cache can serve. Nothing here changes anything."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvcache.groups import LayerGroup, StateGroup, WindowGroup, blocks_for
from kvcache.keys import TOKEN_BYTES, Chain, Key
from kvcache.ledger import Ledger
from kvcache.page import Page
from kvcache.tiers import Tier
from kvcache.tree import PageTree


class Found(NamedTuple):
    """One group's part in a hit."""

    pages: list[Page | None]  # By whole block. None where the group no longer needs the block.
    source: Page | None  # The page to copy: the block in which the hit ends, or a recurrent state.


@dataclass(frozen=True, slots=True)
class Hit:
    """What a sequence would reuse. It holds nothing, and is good until the cache next changes."""

    chain: Chain
    tokens: int
    found: list[Found | None]  # By group. None for an optional group that is incomplete.
    branch_tokens: int = 0  # How far the most complete group matched, in whole blocks.
    miss_reason: Literal["new", "evicted"] | None = None

    def tiers(self) -> list[Tier]:
        """For each block, the slowest tier that any of its pages lies in.

        A block that needs no page, behind a window or a state, counts as the next one that does.
        """
        slowest: list[Tier | None] = [None] * blocks_for(self.tokens, self.chain.tokens_per_block)
        for found in filter(None, self.found):
            for block, page in (*enumerate(found.pages), (len(slowest) - 1, found.source)):
                if page is not None and page.tier is not None:
                    slowest[block] = max(slowest[block] or Tier.DEVICE, page.tier)
        tiers = [Tier.DEVICE]
        for tier in reversed(slowest):
            tiers.append(tiers[-1] if tier is None else tier)
        return tiers[:0:-1]


class _Search:
    """One group's view of one chain."""

    def __init__(self, group: LayerGroup, tree: PageTree, chain: Chain) -> None:
        self.group = group
        self.tree = tree
        self.chain = chain
        self.size = chain.tokens_per_block

    def longest(self, limit: int) -> int:
        """The most tokens, up to `limit`, after which this group can resume."""
        if isinstance(self.group, StateGroup):
            return self._longest_snapshot(limit)
        if isinstance(self.group, WindowGroup):
            return self._longest_window(self.group, limit)
        pages, whole = self.tree.pages, 0
        for key in self.chain.keys[: limit // self.size]:
            if (page := pages.get(key)) is None or page.holding.purged:  # `find`, inlined for long hits.
                break
            whole += 1
        return whole * self.size + self._inside(whole, limit)[1]

    def found(self, tokens: int) -> Found:
        whole, rest = divmod(tokens, self.size)
        if isinstance(self.group, StateGroup):
            return Found([], self.tree.pages[self.chain.key_at(tokens)] if tokens else None)
        pages = list(map(self.tree.pages.get, self.chain.keys[:whole]))
        if isinstance(self.group, WindowGroup):
            passed = self.group.passed_blocks(tokens, self.size)
            pages[passed.start : passed.stop] = [None] * len(passed)
        return Found(pages, self._inside(whole, tokens)[0] if rest else None)

    def _inside(self, block: int, limit: int) -> tuple[Page | None, int]:
        """The best page for a match that ends inside `block`, and how many of its tokens match."""
        tokens = min(limit - block * self.size, self.size - 1)
        if tokens <= 0:
            return None, 0
        encoded = self.chain.encoded(block)[: tokens * TOKEN_BYTES]
        return self.tree.closest_child(self.chain.parent_key(block), encoded)

    def _longest_window(self, group: WindowGroup, limit: int) -> int:
        keys, block = self.chain.keys, limit // self.size
        while block > 0:
            tokens = block * self.size + self._inside(block, limit)[1]
            passed = group.passed_blocks(tokens, self.size)
            needed = (range(block - 1, passed.stop - 1, -1), range(min(block, passed.start)))
            missing = next((b for part in needed for b in part if not self.tree.find(keys[b])), None)
            if missing is None and tokens > 0:
                return tokens
            block = block - 1 if missing is None else missing
        return self._inside(0, limit)[1]

    def _longest_snapshot(self, limit: int) -> int:
        for block in range(limit // self.size, -1, -1):
            start = block * self.size
            for tokens in range(start + self._inside(block, limit)[1], start - 1, -1):
                if self.tree.find(self.chain.key_at(tokens)):
                    return tokens
        return 0


def match(ledger: Ledger, groups: Sequence[LayerGroup], chain: Chain, limit: int) -> Hit:
    searches = [_Search(group, tree, chain) for group, tree in zip(groups, ledger.trees, strict=True)]
    required = [search for search in searches if not search.group.optional]
    reached = [search.longest(limit) for search in required]
    branch = max(reached)
    # Serving n tokens does not imply serving fewer, so ask again until all groups agree.
    while (tokens := min(reached)) != max(reached):
        reached = [search.longest(tokens) for search in required]
    found = [
        search.found(tokens) if not search.group.optional or search.longest(tokens) == tokens else None
        for search in searches
    ]
    size = chain.tokens_per_block
    reason: Literal["new", "evicted"] | None = None
    if tokens < limit:
        missed = chain.key_at(min(len(chain), (tokens // size + 1) * size))
        reason = "evicted" if missed in ledger.ghosts else "new"
    return Hit(chain, tokens, found, branch - branch % size, reason)


def match_keys(ledger: Ledger, groups: Sequence[LayerGroup], size: int, keys: Sequence[Key]) -> Hit:
    """Match whole blocks, for a caller that has keys and no tokens."""
    chain = Chain(b"", size)
    chain.keys, chain.blocks = list(keys), [b""] * len(keys)
    return match(ledger, groups, chain, len(keys) * size)


def pages_of(hit: Hit) -> list[Page]:
    """Heads first within each group."""
    return [page for found in hit.found if found for page in (*found.pages, found.source) if page is not None]
