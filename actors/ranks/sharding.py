"""Which part of a model, and of its pages, falls to each rank."""

from dataclasses import dataclass, replace

from actors.backends.batch import Deal
from actors.backends.groups import AttentionGroup, Groups
from kvcache import MemoryPlan
from kvcache.groups import blocks_for


def even_part(whole: range, index: int, parts: int) -> range:
    """Parts differ in length by at most one."""
    return whole[len(whole) * index // parts : len(whole) * (index + 1) // parts]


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
    def deal(self) -> Deal:
        return Deal(self.rank % self.context, self.context)

    def part(self, size: int) -> range:
        return even_part(range(size), self.rank, self.ranks)

    def tokens(self, vocab_size: int) -> range:
        """Its rows of the embedding and the head. All get as many, so the last run past the vocabulary."""
        each = blocks_for(vocab_size, self.ranks)
        return range(self.rank * each, (self.rank + 1) * each)

    def query_heads(self, group: AttentionGroup) -> range:
        return even_part(range(group.query_heads), self.tensor_rank, self.tensor)

    def kv_heads(self, group: AttentionGroup) -> range:
        """With fewer heads than tensor ranks, neighbours have the same one."""
        first = self.tensor_rank * group.kv_heads // self.tensor
        return range(first, first + max(1, group.kv_heads // self.tensor))

    def merged_heads(self, group: AttentionGroup) -> range:
        """The heads whose partial results this rank merges, and takes through the output projection."""
        return even_part(self.query_heads(group), *self.deal)

    def groups(self, whole: Groups) -> Groups:
        attention = (
            replace(group, query_heads=len(self.query_heads(group)), kv_heads=len(self.kv_heads(group)))
            for group in whole.attention
        )
        return replace(whole, attention=tuple(attention))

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

    def objection(self, groups: Groups) -> str | None:
        """Why these heads cannot be divided this way, and what would work."""
        for group in groups.attention:
            heads, kv_heads = group.query_heads, group.kv_heads
            sizes = [n for n in range(1, heads + 1) if heads % n == 0 and 0 in (kv_heads % n, n % kv_heads)]
            if self.tensor not in sizes:
                choices = " or ".join(filter(None, [", ".join(map(str, sizes[:-1])), str(sizes[-1])]))
                return (
                    f"its {heads} query heads and {kv_heads} KV heads do not divide over a "
                    f"tensor_parallel_size of {self.tensor}; set it to {choices}"
                )
            if self.context > (most := heads // self.tensor):
                return (
                    f"a context_parallel_size of {self.context} leaves some rank none of its {heads} query "
                    f"heads to merge; with a tensor_parallel_size of {self.tensor}, set it to at most {most}"
                )
        return None
