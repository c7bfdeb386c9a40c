"""The Llama architecture."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig

from actors.backends.interface import AttentionGroup, Backend, Matrix, Norm
from actors.models.checkpoint import Checkpoint, ModelError
from actors.models.rope import rope_table
from actors.models.weights import Weights


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    out: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix


class Llama:
    def __init__(self, config: LlamaConfig, weights: Weights, ops: Backend, context_tokens: int) -> None:
        self._ops = ops
        load = _Loader(config, weights, ops)
        self._rope = rope_table(config, context_tokens).to(ops.device)
        self._layers = [load.layer(f"model.layers.{index}") for index in range(config.num_hidden_layers)]
        self._final_norm = load.norm("model.norm")
        self._embedding, self.head = load.embedding_and_head()

    def forward(self, tokens: Tensor) -> Tensor:
        """[rows] token ids to [rows, hidden] states. A row's logits are its product with `head`."""
        ops = self._ops
        x = ops.rows(self._embedding, tokens)
        for index, layer in enumerate(self._layers):
            qkv = ops.linear(ops.norm(x, layer.attention_norm), layer.qkv)
            attended = ops.attend(ops.rotate(qkv, self._rope, group=0), group=0, layer=index)
            x = ops.linear(attended, layer.out, residual=x)
            gated = ops.gated(ops.norm(x, layer.mlp_norm), layer.gate_up)
            x = ops.linear(gated, layer.down, residual=x)
        return ops.norm(x, self._final_norm)


def read_config(checkpoint: Checkpoint) -> LlamaConfig:
    try:
        config = LlamaConfig.from_dict(checkpoint.config)
    except Exception as error:  # transformers' validators share no base class.
        raise ModelError(f"config.json of {checkpoint.name} is not valid: {error}") from None
    if config.hidden_act not in ("silu", "swish"):
        raise ModelError(f"the activation {config.hidden_act!r} of {checkpoint.name} is not supported")
    (group,) = attention_groups(config)
    if group.kv_heads < 1 or group.query_heads % group.kv_heads or group.head_dim % 2:
        raise ModelError(
            f"config.json of {checkpoint.name} is not valid: num_key_value_heads must divide "
            "num_attention_heads, and head_dim must be even"
        )
    return config


def attention_groups(config: Any) -> list[AttentionGroup]:
    heads = config.num_attention_heads, config.num_key_value_heads
    return [AttentionGroup(config.num_hidden_layers, *heads, config.head_dim, scale=config.head_dim**-0.5)]


def matrix_elements(config: Any) -> int:
    """The model's parameters, less the norms and biases, which are a thousandth of it."""
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    layers = config.num_hidden_layers * (attention + 3 * config.intermediate_size)
    return int(config.hidden_size * (layers + config.vocab_size * (1 if config.tie_word_embeddings else 2)))


@dataclass(frozen=True)
class _Loader:
    config: Any
    weights: Weights
    ops: Backend

    def layer(self, name: str) -> Layer:
        config, ops = self.config, self.ops
        hidden, inner = config.hidden_size, config.intermediate_size
        q, kv = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        attention, mlp = (f"{name}.self_attn", config.attention_bias), (f"{name}.mlp", config.mlp_bias)
        return Layer(
            attention_norm=self.norm(f"{name}.input_layernorm"),
            qkv=ops.pack(*self._stacked(*attention, hidden, q_proj=q, k_proj=kv, v_proj=kv)),
            out=ops.pack(*self._stacked(*attention, q, o_proj=hidden)),
            mlp_norm=self.norm(f"{name}.post_attention_layernorm"),
            gate_up=ops.pack(*self._stacked(*mlp, hidden, gate_proj=inner, up_proj=inner), gated=True),
            down=ops.pack(*self._stacked(*mlp, inner, down_proj=hidden)),
        )

    def norm(self, name: str) -> Norm:
        weight = self.weights.read(f"{name}.weight", self.config.hidden_size)
        return Norm(weight.to(self.ops.device, self.ops.dtype), self.config.rms_norm_eps)

    def embedding_and_head(self) -> tuple[Matrix, Matrix]:
        shape = self.config.vocab_size, self.config.hidden_size
        names = ["model.embed_tokens.weight", "lm_head.weight"]
        if self.config.tie_word_embeddings:  # Either name may hold it. If both do and differ, both count.
            names = [name for name in names if name in self.weights] or names
        tensors = [self.weights.read(name, *shape) for name in names]
        embedding = self.ops.pack(tensors[0])
        return embedding, embedding if torch.equal(tensors[0], tensors[-1]) else self.ops.pack(tensors[-1])

    def _stacked(self, name: str, biased: bool, inputs: int, **outputs: int) -> tuple[Tensor, Tensor | None]:
        """Projections of the same input, as one weight and one bias."""
        read = self.weights.read
        weight = torch.cat([read(f"{name}.{part}.weight", size, inputs) for part, size in outputs.items()])
        if not biased:
            return weight, None
        return weight, torch.cat([read(f"{name}.{part}.bias", size) for part, size in outputs.items()])
