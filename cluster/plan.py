"""A memory plan, as `saltern plan` prints it."""

from pydantic import ByteSize
from rich.console import Group
from rich.table import Table

from actors.models.layout import ModelLayout
from kvcache.memory_plan import MemoryPlan


def _size(count: int) -> str:
    return ByteSize(count).human_readable(separator=" ")


def _ranks(layout: ModelLayout) -> str:
    sharding, kind = layout.sharding, "GPUs" if layout.on_gpu else "processes"
    return (
        f"{sharding.ranks} {kind} on one host: tensor_parallel_size {sharding.tensor}, "
        f"context_parallel_size {sharding.context}\n"
        f"Each rank has about {_size(layout.weight_bytes)} of weights"
    )


def describe_plan(model: str, layout: ModelLayout, plan: MemoryPlan) -> Group:
    spans = layout.sharding.ranks > 1
    groups = Table("Layer group", "A sequence keeps", "Page", "Pool")
    tiers = Table("Pool", "Tier", "Slots", *(["Size", "For each rank"] if spans else ["Size"]))
    for number, pool in enumerate(plan.pools):
        for group in (plan.groups[index] for index in pool.groups):
            groups.add_row(group.name, group.keeps, _size(pool.page_bytes), str(number))
        for tier, slots in sorted(pool.slots.items()):
            size = slots * pool.page_bytes
            sizes = [size, size // layout.sharding.ranks] if spans else [size]
            tiers.add_row(str(number), tier.label, f"{slots:,}", *map(_size, sizes))
    limits = (
        f"tokens_per_block {plan.tokens_per_block}, max_seq_len {plan.max_seq_len}, "
        f"max_batch_size {plan.max_batch_size}"
    )
    ranks = [_ranks(layout)] if spans else []
    return Group(f"Each replica of {model}", *ranks, limits, groups, tiers, *plan.notes)
