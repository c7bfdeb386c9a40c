"""Rotary position embeddings, as a table of angles."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from actors.models.checkpoint import ModelError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# A cached key must not depend on how long its sequence later grows. `dynamic` changes its frequencies only
# beyond the model's context, which is never served; `longrope` changes them beyond its original context.
SCALINGS = ("default", "linear", "llama3", "yarn", "proportional", "dynamic", "longrope")


def check_rope(config: "PreTrainedConfig", context_tokens: int) -> None:
    """Refuse a scaling under which cached keys would be wrong at some position below `context_tokens`."""
    settings = dict(config.rope_parameters or {})
    scaling = settings["rope_type"]
    if scaling not in SCALINGS:
        raise ModelError(f"the RoPE scaling {scaling!r} is not supported; supported: {', '.join(SCALINGS)}")
    if scaling != "proportional" and settings.get("partial_rotary_factor", 1) != 1:
        raise ModelError("RoPE with a partial_rotary_factor other than 1 is not supported")
    if scaling == "longrope" and context_tokens > (limit := settings["original_max_position_embeddings"]):
        raise ModelError(
            f"the RoPE scaling 'longrope' changes every cached key once a sequence passes {limit} tokens; "
            f"set max_seq_len to {limit} or less"
        )


def rope_table(config: "PreTrainedConfig", context_tokens: int) -> Tensor:
    """float32 [positions, head_dim]: each position's cosines, then its sines."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    settings = dict(config.rope_parameters or {})
    if settings["rope_type"] == "default":
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
        frequencies, magnitude = 1.0 / settings["rope_theta"] ** exponents, 1.0
    else:
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[settings["rope_type"]](config)
    angles = torch.outer(torch.arange(context_tokens, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * magnitude
