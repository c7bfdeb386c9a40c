"""The layers that the tuned architectures share, written in a backend's operations."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from actors.backends.interface import Activation, Backend, Matrix, Mixer, Norm
from actors.distributed.mesh import Mesh


class Head(NamedTuple):
    matrix: Matrix
    cap: float | None  # Logits are squeezed into (-cap, cap) by a tanh.


def look_up(ops: Backend, mesh: Mesh, matrix: Matrix, tokens: Tensor) -> Tensor:
    """These tokens' rows of an embedding or a head, of which each rank has an equally long run."""
    if mesh.alone:
        return ops.rows(matrix, tokens)
    own = tokens - mesh.sharding.rank * matrix.outputs
    others = (own < 0) | (own >= matrix.outputs)
    return mesh.sum(ops.rows(matrix, own.masked_fill(others, 0)).masked_fill_(others.unsqueeze(1), 0))


@dataclass(frozen=True, slots=True)
class Attention:
    qkv: Matrix
    head_norms: Norm | None
    rope: Tensor | None
    group: int
    layer: int
    mesh: Mesh

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        qkv = ops.linear(x, self.qkv)
        if self.head_norms is not None:
            qkv = ops.norm_parts(qkv, self.head_norms)
        if self.rope is not None:
            qkv = ops.rotate(qkv, self.rope, self.group)
        if self.mesh.sharding.context > 1:
            return self.mesh.merge(*ops.attend_part(qkv, self.group, self.layer))
        return ops.attend(qkv, self.group, self.layer)


@dataclass(frozen=True, slots=True)
class Mamba:
    projection: Matrix
    mixer: Mixer
    norm: Norm
    group: int
    layer: int

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        mixed = ops.mix(ops.linear(x, self.projection), self.mixer, self.group, self.layer)
        return ops.norm_parts(mixed, self.norm)


@dataclass(frozen=True, slots=True)
class Mlp:
    gate_up: Matrix
    activation: Activation

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        return ops.gated(x, self.gate_up, self.activation)


@dataclass(frozen=True, slots=True)
class Branch:
    """Half of a layer: it reads the residual through a norm, and adds to it through a projection.

    Each rank has some of the body's outputs, so their projections add up to the whole.
    """

    input_norm: Norm
    body: Attention | Mamba | Mlp
    out: Matrix
    output_norm: Norm | None
    mesh: Mesh

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        inner = self.body(ops, ops.norm(x, self.input_norm))
        if self.output_norm is None:
            return self.mesh.sum(ops.linear(inner, self.out, residual=x if self.mesh.leads else None))
        return ops.norm(self.mesh.sum(ops.linear(inner, self.out)), self.output_norm, residual=x)
