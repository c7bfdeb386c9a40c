"""How each tuned architecture differs from Llama."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from actors.backends.interface import Activation
from actors.models.errors import ModelError

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


@dataclass(frozen=True)
class ModelSpec:
    """All that the decoder knows of a configuration, beside its layer groups and RoPE settings.

    The fingerprint covers every field, so a setting that passes through here cannot be left out of it.
    It also covers their names: renaming or adding one orphans every stored page.
    """

    vocab_size: int
    hidden_size: int
    mlp_size: int
    activation: Activation
    norm_epsilon: float
    tied_head: bool
    biased: tuple[str, ...] = ()  # The modules that have a bias.
    rotary: bool = True
    attention_scale: float | None = None  # None is head_dim ** -0.5.
    head_norms: bool = False  # On each query and key, before RoPE.
    output_norms: bool = False  # On what each half of a layer adds to the residual.
    norm_offset: float = 0.0  # What the checkpoint leaves out of its norms' weights.
    fused_mlp: bool = False  # The checkpoint holds the gate above the up, in one tensor.
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None


def _base(config: Any, activation: str, biased: dict[str, bool]) -> ModelSpec:
    if activation not in _ACTIVATIONS:
        raise ModelError(f"the activation {activation!r} is not supported")
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        activation=_ACTIVATIONS[activation],
        norm_epsilon=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        biased=tuple(
            module for modules, has_bias in biased.items() if has_bias for module in modules.split()
        ),
    )


_QKV, _ATTENTION, _MLP = "q_proj k_proj v_proj", "q_proj k_proj v_proj o_proj", "gate_proj up_proj down_proj"


def _llama(config: Any) -> ModelSpec:
    return _base(config, config.hidden_act, {_ATTENTION: config.attention_bias, _MLP: config.mlp_bias})


def _mistral(config: Any) -> ModelSpec:
    return _base(config, config.hidden_act, {})


def _qwen2(config: Any) -> ModelSpec:
    return _base(config, config.hidden_act, {_QKV: True})


def _qwen3(config: Any) -> ModelSpec:
    return replace(_base(config, config.hidden_act, {_ATTENTION: config.attention_bias}), head_norms=True)


def _gemma3(config: Any) -> ModelSpec:
    for setting in "use_bidirectional_attention", "attn_logit_softcapping":
        if getattr(config, setting):
            raise ModelError(f"{setting} is not supported")
    return replace(
        _base(config, config.hidden_activation, {_ATTENTION: config.attention_bias}),
        attention_scale=config.query_pre_attn_scalar**-0.5,
        head_norms=True,
        output_norms=True,
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )


def _granite_hybrid(config: Any) -> ModelSpec:
    if config.num_local_experts:
        raise ModelError("only its dense form is supported, and this one has experts (num_local_experts)")
    if _ACTIVATIONS.get(config.hidden_act) != "silu":
        raise ModelError(f"the activation {config.hidden_act!r} is not supported in Mamba layers")
    biased = {
        _ATTENTION: config.attention_bias,
        "in_proj out_proj": config.mamba_proj_bias,
        "conv1d": config.mamba_conv_bias,
    }
    return replace(
        _base(config, config.hidden_act, biased),
        mlp_size=config.shared_intermediate_size,
        fused_mlp=True,
        rotary=config.position_embedding_type == "rope",
        attention_scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


MODEL_SPECS: dict[str, Callable[[Any], ModelSpec]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gemma3_text": _gemma3,
    "granitemoehybrid": _granite_hybrid,
}
