"""What a checkpoint's configuration means: its layer groups, and whose code computes it."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import CONFIG_MAPPING, AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from actors.backends.groups import AttentionSpec, GroupSpecs, MambaSpec
from actors.models.checkpoint import Checkpoint
from actors.models.errors import ModelError
from actors.models.specs import MODEL_SPECS, ModelSpec

FULL, WINDOW, MAMBA = "full_attention", "sliding_attention", "linear_attention"


class Place(NamedTuple):
    """Where a layer keeps its state."""

    kind: str  # As transformers' `layer_types` names it.
    group: int
    layer: int  # Within the group.


@dataclass(frozen=True)
class Architecture:
    config: Any  # transformers' configuration of the text model.
    groups: GroupSpecs
    places: tuple[Place, ...]
    spec: ModelSpec | None  # Of the tuned decoder. Without one, transformers' own code runs.

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Architecture":
        whole = _read_config(checkpoint)
        try:
            config = whole.get_text_config() if whole.model_type == "gemma3" else whole
            kinds = _layer_kinds(config)
            if describe := MODEL_SPECS.get(config.model_type):
                spec = describe(config)
            else:
                from actors.models.screening import screen

                spec = None
                screen(config)
            return cls(config, *_lay_out(config, kinds, spec), spec)
        except ModelError as error:
            raise ModelError(f"{checkpoint.name} ({whole.model_type}) cannot be served: {error}") from None


def _read_config(checkpoint: Checkpoint) -> Any:
    stated = checkpoint.config
    model_type = str(stated.get("model_type"))
    if model_type not in CONFIG_MAPPING:
        raise ModelError(
            f"{checkpoint.name} has the model type {model_type}, which the installed transformers lacks; "
            "code that comes with a checkpoint is never run"
        )
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    name = (stated.get("architectures") or [causal or model_type])[0]
    if name != causal:
        raise ModelError(f"{checkpoint.name} has the architecture {name}, which is not a text decoder")
    try:
        return AutoConfig.from_pretrained(checkpoint.path, trust_remote_code=False)
    except Exception as error:  # transformers' validators share no base class.
        raise ModelError(f"config.json of {checkpoint.name} is not valid: {error}") from None


def _layer_kinds(config: Any) -> list[str]:
    layers = getattr(config, "num_hidden_layers", 0)
    if config.model_type == "llama":  # Its code ignores the windows that some checkpoints state.
        return [FULL] * layers
    uniform = WINDOW if getattr(config, "sliding_window", None) else FULL
    kinds: list[str] = getattr(config, "layer_types", None) or [uniform] * layers
    known = (FULL, MAMBA) if config.model_type == "granitemoehybrid" else (FULL, WINDOW)
    if others := sorted(set(kinds) - set(known)):
        raise ModelError(f"it has layers of the kind {others[0]}, which are not supported")
    return kinds


def _lay_out(config: Any, kinds: list[str], spec: ModelSpec | None) -> tuple[GroupSpecs, tuple[Place, ...]]:
    window: Any = getattr(config, "sliding_window", None)
    if WINDOW in kinds and not (isinstance(window, int) and window > 0):
        raise ModelError("its sliding_attention layers have no sliding_window")

    # A window that no sequence outgrows is full attention.
    kept = [FULL if kind == WINDOW and window >= config.max_position_embeddings else kind for kind in kinds]
    counts = Counter(kept)
    order = [kind for kind in (FULL, WINDOW, MAMBA) if kind in counts]
    specs = (
        _mamba_group(config, counts[kind])
        if kind == MAMBA
        else _attention_group(config, spec, counts[kind], window if kind == WINDOW else None)
        for kind in order
    )
    places = tuple(Place(kinds[i], order.index(kind), kept[:i].count(kind)) for i, kind in enumerate(kept))
    return GroupSpecs(*specs), places


def _attention_group(config: Any, spec: ModelSpec | None, layers: int, window: int | None) -> AttentionSpec:
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if kv_heads < 1 or heads % kv_heads or (spec and head_dim % 2):
        raise ModelError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
    scale = spec.attention_scale if spec else None
    return AttentionSpec(
        layers, heads, kv_heads, head_dim, head_dim**-0.5 if scale is None else scale, window
    )


def _mamba_group(config: Any, layers: int) -> MambaSpec:
    if min(config.mamba_n_groups, config.mamba_d_conv) < 1 or config.mamba_n_heads % config.mamba_n_groups:
        raise ModelError("mamba_n_groups must divide mamba_n_heads, and mamba_d_conv must be positive")
    heads = config.mamba_n_heads, config.mamba_d_head, config.mamba_d_state
    least_step, most_step = config.time_step_limit or (0.0, float("inf"))
    return MambaSpec(layers, *heads, config.mamba_n_groups, config.mamba_d_conv, least_step, most_step)
