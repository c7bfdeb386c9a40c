"""How much of a token sequence the cache can serve. Nothing here changes anything."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvcache.groups import HeldBlocks, LayerGroup, blocks_for, common_prefix
from kvcache.keys import TOKEN_BYTES, Chain, Key
from kvcache.page import Page
from kvcache.state.page_store import PageStore
from kvcache.state.prefix_tree import PrefixTree
from kvcache.tiers import Tier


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


class _HeldInTree(HeldBlocks):
    """One group's pages for one chain, with those that end or differ inside a block."""

    def __init__(self, tree: PrefixTree, chain: Chain) -> None:
        super().__init__(lambda block: tree.find(chain.keys[block]), chain.tokens_per_block)
        self._tree = tree
        self._chain = chain

    def leading(self, blocks: int) -> int:
        pages, whole = self._tree.pages, 0
        for key in self._chain.keys[:blocks]:
            if (page := pages.get(key)) is None or page.holding.purged:  # `find`, inlined for long hits.
                break
            whole += 1
        return whole

    def inside(self, block: int, limit: int) -> int:
        return self._closest(block, limit)[1]

    def ends_at(self, tokens: int) -> bool:
        return self._tree.find(self._chain.key_at(tokens)) is not None

    def found(self, group: LayerGroup, tokens: int) -> Found:
        if group.recurrent:
            return Found([], self._tree.pages[self._chain.key_at(tokens)] if tokens else None)
        whole, rest = divmod(tokens, self.size)
        pages = list(map(self._tree.pages.get, self._chain.keys[:whole]))
        passed = group.passed_blocks(tokens, self.size)
        pages[passed.start : passed.stop] = [None] * len(passed)
        return Found(pages, self._closest(whole, tokens)[0] if rest else None)

    def _closest(self, block: int, limit: int) -> tuple[Page | None, int]:
        """The best page for a match that ends inside `block`, and how many of its tokens match."""
        tokens = min(limit - block * self.size, self.size - 1)
        if tokens <= 0:
            return None, 0
        encoded = self._chain.encoded(block)[: tokens * TOKEN_BYTES]
        return self._tree.closest_child(self._chain.parent_key(block), encoded)


def match(store: PageStore, groups: Sequence[LayerGroup], chain: Chain, limit: int) -> Hit:
    views = [(group, _HeldInTree(tree, chain)) for group, tree in zip(groups, store.trees, strict=True)]
    tokens, branch = common_prefix([view for view in views if not view[0].optional], limit)
    found = [
        None if group.optional and group.longest_prefix(held, tokens) < tokens else held.found(group, tokens)
        for group, held in views
    ]
    size = chain.tokens_per_block
    reason: Literal["new", "evicted"] | None = None
    if tokens < limit:
        missed = chain.key_at(min(len(chain), (tokens // size + 1) * size))
        reason = "evicted" if missed in store.ghosts else "new"
    return Hit(chain, tokens, found, branch - branch % size, reason)


def match_keys(store: PageStore, groups: Sequence[LayerGroup], size: int, keys: Sequence[Key]) -> Hit:
    """Match whole blocks, for a caller that has keys and no tokens."""
    chain = Chain(b"", size)
    chain.keys, chain.blocks = list(keys), [b""] * len(keys)
    return match(store, groups, chain, len(keys) * size)


def pages_of(hit: Hit) -> list[Page]:
    """Heads first within each group."""
    return [page for found in hit.found if found for page in (*found.pages, found.source) if page is not None]
