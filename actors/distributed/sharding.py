"""Which part of a model, and of its pages, falls to each rank."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcache import MemoryPlan
from kvcache.groups import blocks_for


def even_part(whole: range, index: int, parts: int) -> range:
    """Parts differ in length by at most one."""
    return whole[len(whole) * index // parts : len(whole) * (index + 1) // parts]


class ContextShard(NamedTuple):
    """Of each sequence this rank holds every block g with g % shards == shard. Slots are sharded likewise."""

    shard: int = 0
    shards: int = 1

    def held(self, ends: NDArray[np.int32], tokens_per_block: int) -> NDArray[np.int32]:
        """How many of the tokens before each of `ends` lie here."""
        if self.shards == 1:
            return ends
        rounds, rest = np.divmod(ends, self.shards * tokens_per_block)
        in_round = (rest - self.shard * tokens_per_block).clip(0, tokens_per_block)
        held: NDArray[np.int32] = rounds * tokens_per_block + in_round
        return held


UNSHARDED = ContextShard()


@dataclass(frozen=True, slots=True)
class Sharding:
    """One rank's place in a grid. Attention has its heads along `tensor` and its blocks along `context`.

    Everything else is divided over all ranks alike, as in Helix.
    """

    tensor: int = 1
    context: int = 1
    rank: int = 0

    @property
    def ranks(self) -> int:
        return self.tensor * self.context

    @property
    def tensor_rank(self) -> int:
        return self.rank // self.context

    @property
    def context_shard(self) -> ContextShard:
        return ContextShard(self.rank % self.context, self.context)

    def part(self, size: int) -> range:
        return even_part(range(size), self.rank, self.ranks)

    def tokens(self, vocab_size: int) -> range:
        """Its rows of the embedding and the head. All get as many, so the last run past the vocabulary."""
        each = blocks_for(vocab_size, self.ranks)
        return range(self.rank * each, (self.rank + 1) * each)

    def memory(self, plan: MemoryPlan) -> MemoryPlan:
        """What one rank holds: its heads' part of each page, for the slots of its shard."""
        groups = (replace(group, page_bytes=group.page_bytes // self.tensor) for group in plan.groups)
        pools = (
            replace(
                pool,
                page_bytes=pool.page_bytes // self.tensor,
                slots={tier: slots // self.context for tier, slots in pool.slots.items()},
            )
            for pool in plan.pools
        )
        return replace(plan, groups=tuple(groups), pools=tuple(pools), shards=1)
