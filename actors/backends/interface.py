"""What a model asks of a backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from actors.backends.batch import Batch

Forward = Callable[[Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class AttentionGroup:
    """The attention layers of one layer group."""

    layers: int
    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float

    def page_shape(self, tokens_per_block: int) -> tuple[int, ...]:
        return self.layers, 2, tokens_per_block, self.kv_heads, self.head_dim


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight and its bias, in a layout that only the backend that packed them knows."""

    weight: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor
    epsilon: float


class Backend(Protocol):
    """Operations on [rows, width] activations, which have the backend's `dtype` and are contiguous."""

    device: torch.device
    dtype: torch.dtype

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Prepare an [outputs, inputs] weight for `linear` and `rows`, or a gate above an up for `gated`."""

    def attach(self, pools: Sequence[Tensor]) -> None:
        """Use these pages, for each group [slots, layers, 2, tokens, kv_heads, head_dim]."""

    def plan(self, batch: Batch) -> None:
        """Prepare, once for a step, all that `rotate` and `attend` need in every layer."""

    def capture(self, forward: Forward) -> Forward:
        """A function equal to `forward`, whose result lasts until its next call.

        The backend may run `forward` once and replay its operations, so it must compute with no others.
        """

    def rows(self, matrix: Matrix, indices: Tensor) -> Tensor:
        """The weight's rows at int32 `indices`."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """RMS normalisation."""

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        """x Wᵀ + b + residual. The residual may be overwritten."""

    def gated(self, x: Tensor, matrix: Matrix) -> Tensor:
        """silu(x Gᵀ + g) * (x Uᵀ + u)."""

    def rotate(self, qkv: Tensor, table: Tensor, group: int) -> Tensor:
        """Apply RoPE to the queries and keys, in place. The table is [positions, cosines and sines]."""

    def attend(self, qkv: Tensor, group: int, layer: int) -> Tensor:
        """Write the keys and values to their pages, then attend. `layer` counts within the group."""
