"""How much of this machine one engine's cache may take."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from actors.config import EngineConfig
from actors.models.checkpoint import Checkpoint, ModelError
from actors.runner import ModelLayout
from kvcache import MemoryPlan, plan_memory

_HOST_SHARE = 0.5  # Of the memory at hand. The rest is for Ray, the page cache and whatever else runs here.
_CGROUP_FILES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


def step_tokens(config: EngineConfig, layout: ModelLayout) -> int:
    """The token budget: enough rows for matrix products to peak, and few enough to keep streams moving."""
    return config.max_num_tokens or max(8192 if layout.on_gpu else 512, config.max_batch_size or 0)


def largest_batch(config: EngineConfig, layout: ModelLayout) -> int:
    return config.max_batch_size or min(256 if layout.on_gpu else 64, step_tokens(config, layout))


def spare_memory_bytes(neighbours: int, cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """One of `neighbours` equal parts of the memory that may be pinned, inside the container's limit."""
    memory = psutil.virtual_memory()
    total, available = memory.total, memory.available
    for limit_file, used_file in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # No limit is "max".
            limit, used = (int((cgroup / name).read_text()) for name in (limit_file, used_file))
            total, available = min(total, limit), min(available, limit - used + _reclaimable(cgroup))
    # The share comes from the total, so that a replica gets no less for starting after its neighbours.
    return max(0, int(_HOST_SHARE * min(total / neighbours, available)))


def _reclaimable(cgroup: Path) -> int:
    """The container's page cache, which holds the weights that were just read."""
    for name in ("memory.stat", "memory/memory.stat"):
        with suppress(OSError, ValueError):
            counts = dict(line.split() for line in (cgroup / name).read_text().splitlines())
            return sum(int(counts.get(key, 0)) for key in ("inactive_file", "active_file"))
    return 0


def plan_for_layout(
    config: EngineConfig, layout: ModelLayout, free_device_bytes: int | None, replicas_on_host: int
) -> MemoryPlan:
    if (config.max_seq_len or 0) > layout.max_position_tokens:
        raise ModelError(
            f"max_seq_len is {config.max_seq_len}, but the model has {layout.max_position_tokens} positions"
        )
    return plan_memory(
        layout.groups,
        config.kv_cache,
        max_seq_len=config.max_seq_len,
        max_batch_size=config.max_batch_size,
        longest_seq_len=layout.max_position_tokens,
        largest_batch_size=largest_batch(config, layout),
        free_device_bytes=free_device_bytes,
        spare_host_bytes=spare_memory_bytes(replicas_on_host) if layout.on_gpu else None,
        scratch_slots=int(layout.uses_graphs),
        shards=config.context_parallel_size,
        devices=config.ranks,
    )


def layout_for(config: EngineConfig) -> ModelLayout:
    return ModelLayout.of(Checkpoint.open(config.model, config.revision, weights=False), config)


def plan_memory_for(config: EngineConfig, layout: ModelLayout, *, replicas_on_host: int = 1) -> MemoryPlan:
    """The plan that an engine would make, without loading its weights."""
    if not (layout.on_gpu and torch.cuda.is_available()):
        return plan_for_layout(config, layout, None, replicas_on_host)
    free_bytes = max(0, torch.cuda.get_device_properties(0).total_memory - layout.weight_bytes)
    plan = plan_for_layout(config, layout, free_bytes, replicas_on_host)
    note = "the device tier will be somewhat smaller: a replica first measures what its largest step takes"
    return replace(plan, notes=(*plan.notes, note))
