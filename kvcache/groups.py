"""Layer groups: sets of layers whose pages are kept and evicted together."""

from dataclasses import dataclass


def blocks_for(tokens: int, tokens_per_block: int) -> int:
    return -(-tokens // tokens_per_block)


@dataclass(frozen=True, slots=True)
class LayerGroup:
    """Full-attention layers with one page table. `page_bytes` is one block's state for all of them."""

    name: str
    page_bytes: int

    def needed_blocks(self, tokens: int, tokens_per_block: int) -> range:
        """The blocks whose pages a sequence needs in order to resume after `tokens` tokens."""
        return range(blocks_for(tokens, tokens_per_block))
