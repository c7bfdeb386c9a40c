"""The tuned architectures: one decoder, put together from a checkpoint's tensors as its variation says."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from actors.backends.batch import Batch
from actors.backends.groups import AttentionGroup, Groups, MambaGroup
from actors.backends.interface import Backend, Matrix, Mixer, Norm
from actors.models.architecture import MAMBA, Architecture, Place
from actors.models.layers import Attention, Branch, Mamba, Mlp
from actors.models.readout import Head
from actors.models.rope import rope_tables
from actors.models.variations import Variation
from actors.models.weights import Weights

# A checkpoint that also has a vision tower keeps the decoder under one of the later names.
_ROOTS = ("model", "language_model.model", "model.language_model")


class Decoder:
    def __init__(
        self, architecture: Architecture, weights: Weights, ops: Backend, context_tokens: int
    ) -> None:
        variation, places = architecture.variation, architecture.places
        assert variation is not None
        self._ops = ops
        kinds = {place.kind for place in places if variation.rotary} - {MAMBA}
        ropes = rope_tables(architecture, kinds, context_tokens, ops.device)
        load = _Loader(variation, architecture.groups, ropes, weights, ops)
        root = next((root for root in _ROOTS if f"{root}.norm.weight" in weights), _ROOTS[0])
        self._branches = [
            branch
            for index, place in enumerate(places)
            for branch in load.layer(f"{root}.layers.{index}", place)
        ]
        self._final_norm = load.norm(f"{root}.norm")
        embedding, head = load.embedding_and_head(root)
        self._embedding = replace(embedding, scale=variation.embedding_scale)
        self.head = Head(replace(head, scale=variation.logit_scale), variation.logit_cap)
        self._captured = ops.capture(self._compute)

    def forward(self, batch: Batch, tokens: Tensor) -> Tensor:
        """The [rows, hidden] states that `head` reads, for a batch that the backend has planned."""
        return self._captured(tokens)

    def _compute(self, tokens: Tensor) -> Tensor:
        x = self._ops.rows(self._embedding, tokens)
        for branch in self._branches:
            x = branch(self._ops, x)
        return self._ops.norm(x, self._final_norm)


def matrix_elements(variation: Variation, groups: Groups) -> int:
    """The model's parameters, less the norms, biases and convolutions, which are a thousandth of it."""
    mlp = 3 * variation.mlp_size
    rows = sum(g.layers * (2 * (g.query_heads + g.kv_heads) * g.head_dim + mlp) for g in groups.attention)
    if mamba := groups.mamba:
        rows += mamba.layers * (2 * mamba.width + mamba.channels + mamba.heads + mlp)
    return variation.hidden_size * (rows + variation.vocab_size * (1 if variation.tied_head else 2))


@dataclass(frozen=True)
class _Loader:
    variation: Variation
    groups: Groups
    ropes: dict[str, Tensor]
    weights: Weights
    ops: Backend

    def layer(self, name: str, place: Place) -> tuple[Branch, Branch]:
        mixer: Attention | Mamba
        if place.kind == MAMBA:
            assert self.groups.mamba is not None
            mixer, out = self._mamba(f"{name}.mamba", self.groups.mamba, place)
        else:
            mixer, out = self._attention(f"{name}.self_attn", self.groups.attention[place.group], place)
        mlp, down = self._mlp(name)
        first, second = (self.norm(f"{name}.{part}_layernorm") for part in ("input", "post_attention"))
        if not self.variation.output_norms:
            return Branch(first, mixer, out, None), Branch(second, mlp, down, None)
        third, fourth = (self.norm(f"{name}.{part}_feedforward_layernorm") for part in ("pre", "post"))
        return Branch(first, mixer, out, second), Branch(third, mlp, down, fourth)

    def norm(self, name: str) -> Norm:
        return self._norm(self.weights.read(f"{name}.weight", self.variation.hidden_size))

    def embedding_and_head(self, root: str) -> tuple[Matrix, Matrix]:
        shape = self.variation.vocab_size, self.variation.hidden_size
        head = "language_model.lm_head.weight" if root.startswith("language_model") else "lm_head.weight"
        names = [f"{root}.embed_tokens.weight", head]
        if self.variation.tied_head:  # Either name may hold it. If both do and differ, both count.
            names = [name for name in names if name in self.weights] or names
        tensors = [self.weights.read(name, *shape) for name in names]
        embedding = self.ops.pack(tensors[0])
        return embedding, embedding if torch.equal(tensors[0], tensors[-1]) else self.ops.pack(tensors[-1])

    def _attention(self, name: str, group: AttentionGroup, place: Place) -> tuple[Attention, Matrix]:
        q, kv = group.query_heads * group.head_dim, group.kv_heads * group.head_dim
        qkv = self._matrix(name, self.variation.hidden_size, {"q_proj": q, "k_proj": kv, "v_proj": kv})
        norms = None
        if self.variation.head_norms:
            query, key = (self.weights.read(f"{name}.{part}_norm.weight", group.head_dim) for part in "qk")
            norms = self._norm(torch.stack([query] * group.query_heads + [key] * group.kv_heads))
        attention = Attention(qkv, norms, self.ropes.get(place.kind), place.group, place.layer)
        return attention, self._out(name, "o_proj", q)

    def _mamba(self, name: str, group: MambaGroup, place: Place) -> tuple[Mamba, Matrix]:
        def read(part: str, *shape: int) -> Tensor:
            return self.weights.read(f"{name}.{part}", *shape).to(self.ops.device, torch.float32)

        taps = read("conv1d.weight", group.channels, 1, group.taps).squeeze(1).T.contiguous()
        biased = "conv1d" in self.variation.biased
        bias = read("conv1d.bias", group.channels) if biased else torch.zeros_like(taps[0])
        step_bias, log_rates, skips = (read(part, group.heads) for part in ("dt_bias", "A_log", "D"))
        mixer = Mixer(taps, bias, torch.stack([step_bias, -log_rates.exp(), skips]))
        outputs = {"in_proj": group.width + group.channels + group.heads}
        projection = self._matrix(name, self.variation.hidden_size, outputs)
        norm = self._norm(read("norm.weight", group.width).view(group.bundles, -1))
        return Mamba(projection, mixer, norm, place.layer), self._out(name, "out_proj", group.width)

    def _mlp(self, layer: str) -> tuple[Mlp, Matrix]:
        size = self.variation.mlp_size
        if self.variation.fused_mlp:
            name, outputs, down = f"{layer}.shared_mlp", {"input_linear": 2 * size}, "output_linear"
        else:
            name, outputs, down = f"{layer}.mlp", {"gate_proj": size, "up_proj": size}, "down_proj"
        gate_up = self._matrix(name, self.variation.hidden_size, outputs, gated=True)
        return Mlp(gate_up, self.variation.activation), self._out(name, down, size)

    def _out(self, name: str, part: str, inputs: int) -> Matrix:
        matrix = self._matrix(name, inputs, {part: self.variation.hidden_size})
        return replace(matrix, scale=self.variation.residual_scale)

    def _matrix(self, name: str, inputs: int, outputs: dict[str, int], *, gated: bool = False) -> Matrix:
        """Projections of the same input, as one."""
        read, bias = self.weights.read, None
        weight = torch.cat([read(f"{name}.{part}.weight", size, inputs) for part, size in outputs.items()])
        if outputs.keys() & self.variation.biased:
            bias = torch.cat([read(f"{name}.{part}.bias", size) for part, size in outputs.items()])
        return self.ops.pack(weight, bias, gated=gated)

    def _norm(self, weight: Tensor) -> Norm:
        offset = self.variation.norm_offset  # In 16 bits, adding it would round most of a weight away.
        weight = weight.to(self.ops.device, torch.float32 if offset else self.ops.dtype)
        return Norm(weight + offset, self.variation.norm_epsilon)
