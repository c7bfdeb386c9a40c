"""The layers that the tuned architectures share, written in a backend's operations."""

from dataclasses import dataclass

from torch import Tensor

from actors.backends.interface import Activation, Backend, Matrix, Mixer, Norm


@dataclass(frozen=True, slots=True)
class Attention:
    qkv: Matrix
    head_norms: Norm | None
    rope: Tensor | None
    group: int
    layer: int

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        qkv = ops.linear(x, self.qkv)
        if self.head_norms is not None:
            qkv = ops.norm_parts(qkv, self.head_norms)
        if self.rope is not None:
            qkv = ops.rotate(qkv, self.rope, self.group)
        return ops.attend(qkv, self.group, self.layer)


@dataclass(frozen=True, slots=True)
class Mamba:
    projection: Matrix
    mixer: Mixer
    norm: Norm
    layer: int

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        return ops.norm_parts(ops.mix(ops.linear(x, self.projection), self.mixer, self.layer), self.norm)


@dataclass(frozen=True, slots=True)
class Mlp:
    gate_up: Matrix
    activation: Activation

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        return ops.gated(x, self.gate_up, self.activation)


@dataclass(frozen=True, slots=True)
class Branch:
    """Half of a layer: it reads the residual through a norm, and adds to it through a projection."""

    input_norm: Norm
    body: Attention | Mamba | Mlp
    out: Matrix
    output_norm: Norm | None

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        inner = self.body(ops, ops.norm(x, self.input_norm))
        if self.output_norm is None:
            return ops.linear(inner, self.out, residual=x)
        return ops.norm(ops.linear(inner, self.out), self.output_norm, residual=x)
