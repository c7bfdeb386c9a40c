"""Layer groups: sets of layers whose pages are kept and evicted together.

Each kind answers one question: which pages does a sequence need in order to resume at a given token?
"""

from collections.abc import Sequence
from dataclasses import dataclass, field


def blocks_for(tokens: int, tokens_per_block: int) -> int:
    return -(-tokens // tokens_per_block)


@dataclass(frozen=True, slots=True)
class LayerGroup:
    """Full-attention layers with one page table. `page_bytes` is one block's state for all of them.

    An optional group, such as a draft model's, never shortens a match.
    """

    name: str
    page_bytes: int
    optional: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.page_bytes < 1:
            raise ValueError(f"group {self.name!r}: page_bytes must be positive")

    def needed_blocks(self, tokens: int, tokens_per_block: int) -> Sequence[int]:
        """The blocks whose pages a sequence needs in order to resume after `tokens` tokens."""
        return range(blocks_for(tokens, tokens_per_block))

    def reach_blocks(self, tokens_per_block: int) -> int | None:
        """How many blocks before its own a page is useless without. None is all of them."""
        return None

    def sequence_slots(self, tokens: int, tokens_per_block: int) -> int:
        """The most slots that one sequence needs on its way to `tokens` tokens, a token at a time."""
        return blocks_for(tokens, tokens_per_block)

    def shard_slots(self, tokens: int, tokens_per_block: int, shards: int) -> int:
        """The most of those slots that lie in any one shard."""
        return blocks_for(self.sequence_slots(tokens, tokens_per_block), shards)

    def batch_slots(self) -> int:
        """The slots to set aside for each sequence of a batch, so that all can cross a block boundary."""
        return 1


@dataclass(frozen=True, slots=True)
class WindowGroup(LayerGroup):
    """Layers in which a token sees the first `sink_tokens` and the last `window_tokens`, itself included."""

    window_tokens: int
    sink_tokens: int = 0

    def __post_init__(self) -> None:
        LayerGroup.__post_init__(self)
        if self.window_tokens < 1 or self.sink_tokens < 0:
            raise ValueError(f"group {self.name!r}: window_tokens must be positive, sink_tokens not negative")

    def passed_blocks(self, tokens: int, tokens_per_block: int) -> range:
        """The blocks that no token after the first `tokens` can see."""
        start = blocks_for(min(tokens, self.sink_tokens), tokens_per_block)
        return range(start, max(start, (tokens + 1 - self.window_tokens) // tokens_per_block))

    def needed_blocks(self, tokens: int, tokens_per_block: int) -> Sequence[int]:
        passed = self.passed_blocks(tokens, tokens_per_block)
        return [*range(passed.start), *range(passed.stop, blocks_for(tokens, tokens_per_block))]

    def reach_blocks(self, tokens_per_block: int) -> int:
        return max(0, blocks_for(self.window_tokens - 1, tokens_per_block) - 1)

    def sequence_slots(self, tokens: int, tokens_per_block: int) -> int:
        window = (self.window_tokens + tokens_per_block - 2) // tokens_per_block + 1
        sinks = blocks_for(self.sink_tokens, tokens_per_block)
        return min(blocks_for(tokens, tokens_per_block), sinks + window)

    def shard_slots(self, tokens: int, tokens_per_block: int, shards: int) -> int:
        slots = self.sequence_slots(tokens, tokens_per_block)
        sinks = min(slots, blocks_for(self.sink_tokens, tokens_per_block))
        apart = blocks_for(sinks, shards) + blocks_for(slots - sinks, shards)  # Each may begin in any shard.
        return min(apart, blocks_for(tokens, tokens_per_block * shards))

    def batch_slots(self) -> int:
        return 2  # Even a small window can straddle a block boundary.


@dataclass(frozen=True, slots=True)
class StateGroup(LayerGroup):
    """Recurrent layers. A page is a sequence's whole state, or a snapshot of it at one token."""

    def needed_blocks(self, tokens: int, tokens_per_block: int) -> Sequence[int]:
        return range(blocks_for(tokens, tokens_per_block))[-1:]

    def reach_blocks(self, tokens_per_block: int) -> int:
        return 0

    def sequence_slots(self, tokens: int, tokens_per_block: int) -> int:
        return 1
