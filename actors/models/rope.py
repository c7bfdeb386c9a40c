"""Rotary position embeddings, as a table of angles."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from actors.models.architecture import Architecture
from actors.models.errors import ModelError

# A cached key must not depend on how long its sequence later grows. `dynamic` changes its frequencies only
# beyond the model's context, which is never served; `longrope` changes them beyond its original context.
SCALINGS = ("default", "linear", "llama3", "yarn", "proportional", "dynamic", "longrope")


def check_rope(architecture: Architecture, context_tokens: int) -> None:
    """Refuse a scaling under which cached keys would be wrong at some position below `context_tokens`."""
    for kind in sorted({place.kind for place in architecture.places}):
        settings = _settings(architecture.config, kind)
        scaling = settings.get("rope_type", "default")
        if scaling not in SCALINGS:
            raise ModelError(
                f"the RoPE scaling {scaling!r} is not supported; supported: {', '.join(SCALINGS)}"
            )
        partial = scaling != "proportional" and settings.get("partial_rotary_factor", 1) != 1
        if partial and architecture.spec is not None:
            raise ModelError("RoPE with a partial_rotary_factor other than 1 is not supported")
        if scaling == "longrope" and context_tokens > (limit := settings["original_max_position_embeddings"]):
            raise ModelError(
                f"the RoPE scaling 'longrope' changes every cached key once a sequence passes {limit} "
                f"tokens; set max_seq_len to {limit} or less"
            )


def rope_tables(
    architecture: Architecture, kinds: Iterable[str], context_tokens: int, device: torch.device
) -> dict[str, Tensor]:
    """For each kind of layer, float32 [positions, head_dim]: each position's cosines, then its sines."""
    config, tables = architecture.config, {}
    owners = {kind: kind if kind in config.rope_parameters else None for kind in kinds}
    for owner in set(owners.values()):
        frequencies, magnitude = _frequencies(config, owner, architecture.groups.attention[0].head_dim)
        angles = torch.outer(torch.arange(context_tokens, dtype=torch.float32), frequencies)
        tables[owner] = (torch.cat([angles.cos(), angles.sin()], dim=1) * magnitude).to(device)
    return {kind: tables[owner] for kind, owner in owners.items()}


def _settings(config: Any, kind: str | None) -> dict[str, Any]:
    """A model has one set of them, or one for each kind of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    return dict(settings.get(kind, settings) or {})


def _frequencies(config: Any, kind: str | None, head_dim: int) -> tuple[Tensor, float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    settings = _settings(config, kind)
    if settings["rope_type"] != "default":
        return ROPE_INIT_FUNCTIONS[settings["rope_type"]](config, layer_type=kind)
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
    return 1.0 / settings["rope_theta"] ** exponents, 1.0
