"""The shapes of a model's layer groups, and so of their pages."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class AttentionGroup:
    """Attention layers. With a window, a token sees the last `window_tokens`, itself included."""

    layers: int
    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window_tokens: int | None = None

    def page_shape(self, tokens_per_block: int) -> tuple[int, ...]:
        return self.layers, 2, tokens_per_block, self.kv_heads, self.head_dim


@dataclass(frozen=True, slots=True)
class MambaGroup:
    """Mamba-2 layers. The heads of one bundle share the vectors that write and read their states.

    A page is float32 on every backend, since a state's rounding errors add up over the sequence. For each
    layer it holds the convolution's last inputs, [taps - 1, channels], then [heads, state_dim, head_dim].
    """

    layers: int
    heads: int
    head_dim: int
    state_dim: int
    bundles: int
    taps: int
    least_step: float
    most_step: float

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """What is convolved: the heads' inputs, the bundles' writing vectors, and their reading vectors."""
        return self.width + 2 * self.bundles * self.state_dim

    @property
    def history_floats(self) -> int:
        return (self.taps - 1) * self.channels

    @property
    def page_shape(self) -> tuple[int, int]:
        return self.layers, self.history_floats + self.width * self.state_dim


@dataclass(frozen=True, slots=True)
class Groups:
    """Page tables and pools come in this order: the attention groups, then the Mamba group."""

    attention: tuple[AttentionGroup, ...] = ()
    mamba: MambaGroup | None = None

    def __len__(self) -> int:
        return len(self.attention) + (self.mamba is not None)

    def can_pack(self, tokens: int) -> bool:
        """Items can be kept apart only by a mask, and only while no window cuts into it."""
        return self.mamba is None and all(tokens <= (g.window_tokens or tokens) for g in self.attention)
