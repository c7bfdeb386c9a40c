"""What a model needs under a configuration, known without its weights."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from transformers import LlamaConfig

from actors.backends.interface import AttentionGroup
from actors.config import EngineConfig
from actors.models import llama
from actors.models.checkpoint import Checkpoint, ModelError
from actors.models.rope import check_rope
from actors.models.weights import FLOAT_TYPES
from kvcache.groups import LayerGroup

BackendName = Literal["reference", "cpu", "cuda"]

_CUDA_HEAD_DIMS = (64, 128, 256)


@dataclass(frozen=True)
class ModelLayout:
    groups: list[LayerGroup]
    max_position_tokens: int
    vocab_size: int
    weight_bytes: int
    backend: BackendName
    attention: list[AttentionGroup]  # One for each of `groups`.
    context_tokens: int  # The positions that may be served: the model's, or `max_seq_len` if that is less.
    dtype: torch.dtype  # Of the arithmetic and the pages.
    weight_dtype: torch.dtype | None  # What the weights are rounded to. None leaves them exact.
    architecture: LlamaConfig

    @property
    def on_gpu(self) -> bool:
        return self.backend == "cuda"

    @classmethod
    def of(cls, checkpoint: Checkpoint, config: EngineConfig) -> "ModelLayout":
        architecture = llama.read_config(checkpoint)
        attention = llama.attention_groups(architecture)
        positions = architecture.max_position_embeddings
        context_tokens = min(positions, config.max_seq_len or positions)
        check_rope(architecture, context_tokens)

        stored = architecture.dtype if isinstance(architecture.dtype, torch.dtype) else torch.float32
        backend = _choose_backend(config)
        if backend == "cuda":
            _check_cuda(config, attention)
            dtype = FLOAT_TYPES.get(config.dtype, stored if stored.itemsize == 2 else torch.bfloat16)
            weight_dtype: torch.dtype | None = dtype
        else:
            dtype = torch.float32
            weight_dtype = None if config.dtype in ("auto", "float32") else FLOAT_TYPES[config.dtype]
        resident = (weight_dtype or stored) if backend == "cpu" else dtype
        page_shapes = [group.page_shape(config.kv_cache.tokens_per_block) for group in attention]
        return cls(
            groups=[LayerGroup("full", math.prod(shape) * dtype.itemsize) for shape in page_shapes],
            max_position_tokens=positions,
            vocab_size=architecture.vocab_size,
            weight_bytes=llama.matrix_elements(architecture) * resident.itemsize,
            backend=backend,
            attention=attention,
            context_tokens=context_tokens,
            dtype=dtype,
            weight_dtype=weight_dtype,
            architecture=architecture,
        )


def _choose_backend(config: EngineConfig) -> BackendName:
    if config.backend == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    return config.backend


def _check_cuda(config: EngineConfig, attention: list[AttentionGroup]) -> None:
    if config.dtype == "float32":
        raise ModelError(
            "the cuda backend has no float32; set dtype to bfloat16 or float16, or backend to cpu"
        )
    for group in attention:
        if group.head_dim not in _CUDA_HEAD_DIMS:
            raise ModelError(
                f"the cuda backend needs a head_dim of 64, 128 or 256, not {group.head_dim}; "
                "set backend to cpu"
            )
