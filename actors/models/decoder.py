"""The tuned architectures: one decoder, put together from a checkpoint's tensors as its spec says."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from actors.backends.batch import ForwardBatch
from actors.backends.groups import AttentionSpec, GroupSpecs, MambaSpec
from actors.backends.interface import Backend, Matrix, Mixer, Norm
from actors.distributed.mesh import Mesh
from actors.distributed.sharding import Sharding
from actors.models.architecture import MAMBA, Architecture, Place
from actors.models.layers import Attention, Branch, Head, Mamba, Mlp, look_up
from actors.models.rope import rope_tables
from actors.models.specs import ModelSpec
from actors.models.weights import Weights

# A checkpoint that also has a vision tower keeps the decoder under one of the later names.
_ROOTS = ("model", "language_model.model", "model.language_model")


class Decoder:
    def __init__(
        self, architecture: Architecture, weights: Weights, ops: Backend, context_tokens: int, mesh: Mesh
    ) -> None:
        spec, places = architecture.spec, architecture.places
        assert spec is not None
        self._ops = ops
        self._mesh = mesh
        kinds = {place.kind for place in places if spec.rotary} - {MAMBA}
        ropes = rope_tables(architecture, kinds, context_tokens, ops.device)
        load = _Loader(spec, architecture.groups, ropes, weights, ops, mesh)
        root = next((root for root in _ROOTS if f"{root}.norm.weight" in weights), _ROOTS[0])
        self._branches = [
            branch
            for index, place in enumerate(places)
            for branch in load.layer(f"{root}.layers.{index}", place)
        ]
        self._final_norm = load.norm(f"{root}.norm")
        embedding, head = load.embedding_and_head(root)
        self._embedding = replace(embedding, scale=spec.embedding_scale)
        self.head = Head(replace(head, scale=spec.logit_scale), spec.logit_cap)
        self._captured = ops.capture(self._compute)

    def forward(self, batch: ForwardBatch, tokens: Tensor) -> Tensor:
        """The [rows, hidden] states that `head` reads, for a batch that the backend has planned."""
        return self._captured(tokens)

    def _compute(self, tokens: Tensor) -> Tensor:
        x = look_up(self._ops, self._mesh, self._embedding, tokens)
        for branch in self._branches:
            x = branch(self._ops, x)
        return self._ops.norm(x, self._final_norm)


def matrix_elements(spec: ModelSpec, groups: GroupSpecs, sharding: Sharding) -> int:
    """One rank's parameters, less the norms, biases and convolutions, which are a thousandth of them."""
    mlp = 3 * len(sharding.part(spec.mlp_size))
    rows = sum(group.layers * (group.projection_rows(sharding) + mlp) for group in groups)
    rows += len(sharding.tokens(spec.vocab_size)) * (1 if spec.tied_head else 2)
    return spec.hidden_size * rows


class _Part(NamedTuple):
    """Of the `size` features that a layer has inside, those that are this rank's."""

    size: int
    own: range

    @classmethod
    def all_of(cls, size: int) -> "_Part":
        return cls(size, range(size))

    @classmethod
    def of_heads(cls, heads: int, own: range, head_dim: int) -> "_Part":
        return cls(heads * head_dim, range(own.start * head_dim, own.stop * head_dim))


@dataclass(frozen=True)
class _Loader:
    spec: ModelSpec
    groups: GroupSpecs
    ropes: dict[str, Tensor]
    weights: Weights
    ops: Backend
    mesh: Mesh

    def layer(self, name: str, place: Place) -> tuple[Branch, Branch]:
        mixer: Attention | Mamba
        if place.kind == MAMBA:
            mixer, out = self._mamba(f"{name}.mamba", self.groups.of_kind(MambaSpec)[place.group], place)
        else:
            mixer, out = self._attention(f"{name}.self_attn", self.groups.attention[place.group], place)
        mlp, down = self._mlp(name)
        first, second = (self.norm(f"{name}.{part}_layernorm") for part in ("input", "post_attention"))
        if not self.spec.output_norms:
            return Branch(first, mixer, out, None, self.mesh), Branch(second, mlp, down, None, self.mesh)
        third, fourth = (self.norm(f"{name}.{part}_feedforward_layernorm") for part in ("pre", "post"))
        return Branch(first, mixer, out, second, self.mesh), Branch(third, mlp, down, fourth, self.mesh)

    def norm(self, name: str) -> Norm:
        return self._norm(self.weights.read(f"{name}.weight", self.spec.hidden_size))

    def embedding_and_head(self, root: str) -> tuple[Matrix, Matrix]:
        shape = self.spec.vocab_size, self.spec.hidden_size
        head = "language_model.lm_head.weight" if root.startswith("language_model") else "lm_head.weight"
        names = [f"{root}.embed_tokens.weight", head]
        if self.spec.tied_head:  # Either name may hold it. If both do and differ, both count.
            names = [name for name in names if name in self.weights] or names
        own = self.mesh.sharding.tokens(self.spec.vocab_size)
        tensors = [self.weights.read(name, *shape, part=own) for name in names]
        if padding := len(own) - len(tensors[0]):
            tensors = [functional.pad(tensor, (0, 0, 0, padding)) for tensor in tensors]
        embedding = self.ops.pack(tensors[0])
        return embedding, embedding if torch.equal(tensors[0], tensors[-1]) else self.ops.pack(tensors[-1])

    def _attention(self, name: str, group: AttentionSpec, place: Place) -> tuple[Attention, Matrix]:
        sharding, dim = self.mesh.sharding, group.head_dim
        query_heads, kv_heads = group.own_query_heads(sharding), group.own_kv_heads(sharding)
        q, kv = (
            _Part.of_heads(group.query_heads, query_heads, dim),
            _Part.of_heads(group.kv_heads, kv_heads, dim),
        )
        qkv = self._in(name, {"q_proj": q, "k_proj": kv, "v_proj": kv})
        norms = None
        if self.spec.head_norms:
            query, key = (self.weights.read(f"{name}.{part}_norm.weight", dim) for part in "qk")
            weight = torch.stack([query] * len(query_heads) + [key] * len(kv_heads))
            norms = replace(self._norm(weight), runs=(len(query_heads), len(kv_heads)))
        attention = Attention(qkv, norms, self.ropes.get(place.kind), place.group, place.layer, self.mesh)
        merged = _Part.of_heads(group.query_heads, group.merged_heads(sharding), dim)
        return attention, self._out(name, "o_proj", merged)

    def _mamba(self, name: str, group: MambaSpec, place: Place) -> tuple[Mamba, Matrix]:
        def read(part: str, *shape: int) -> Tensor:
            return self.weights.read(f"{name}.{part}", *shape).to(self.ops.device, torch.float32)

        taps = read("conv1d.weight", group.channels, 1, group.taps).squeeze(1).T.contiguous()
        biased = "conv1d" in self.spec.biased
        bias = read("conv1d.bias", group.channels) if biased else torch.zeros_like(taps[0])
        step_bias, log_rates, skips = (read(part, group.heads) for part in ("dt_bias", "A_log", "D"))
        mixer = Mixer(taps, bias, torch.stack([step_bias, -log_rates.exp(), skips]))
        outputs = {"in_proj": _Part.all_of(group.width + group.channels + group.heads)}
        projection = self._in(name, outputs)
        norm = self._norm(read("norm.weight", group.width).view(group.bundles, -1))
        out = self._out(name, "out_proj", _Part.all_of(group.width))
        return Mamba(projection, mixer, norm, place.group, place.layer), out

    def _mlp(self, layer: str) -> tuple[Mlp, Matrix]:
        size = self.spec.mlp_size
        inner = _Part(size, self.mesh.sharding.part(size))
        if self.spec.fused_mlp:
            name, down = f"{layer}.shared_mlp", "output_linear"
            outputs = {"input_linear": _Part.all_of(2 * size)}
        else:
            name, outputs, down = f"{layer}.mlp", {"gate_proj": inner, "up_proj": inner}, "down_proj"
        return Mlp(self._in(name, outputs, gated=True), self.spec.activation), self._out(name, down, inner)

    def _in(self, name: str, outputs: dict[str, _Part], *, gated: bool = False) -> Matrix:
        """Projections of the residual, as one."""

        def read(kind: str, *inputs: int) -> Tensor:
            return torch.cat(
                [
                    self.weights.read(f"{name}.{module}.{kind}", size, *inputs, part=own)
                    for module, (size, own) in outputs.items()
                ]
            )

        bias = read("bias") if outputs.keys() & self.spec.biased else None
        return self.ops.pack(read("weight", self.spec.hidden_size), bias, gated=gated)

    def _out(self, name: str, module: str, inputs: _Part) -> Matrix:
        """A projection onto the residual. The ranks' results are summed, so only one of them has the bias."""
        name, outputs = f"{name}.{module}", self.spec.hidden_size
        weight = self.weights.read(f"{name}.weight", outputs, inputs.size, part=inputs.own, axis=1)
        biased = module in self.spec.biased and self.mesh.leads
        matrix = self.ops.pack(weight, self.weights.read(f"{name}.bias", outputs) if biased else None)
        return replace(matrix, scale=self.spec.residual_scale)

    def _norm(self, weight: Tensor) -> Norm:
        offset = self.spec.norm_offset  # In 16 bits, adding it would round most of a weight away.
        weight = weight.to(self.ops.device, torch.float32 if offset else self.ops.dtype)
        less_one = weight.to(self.ops.dtype) if offset == 1 else None
        return Norm(weight + offset, self.spec.norm_epsilon, less_one)
