"""A memory plan, as `saltern plan` prints it."""

from pydantic import ByteSize
from rich.console import Group
from rich.table import Table

from kvcache.quota import MemoryPlan


def _size(count: int) -> str:
    return ByteSize(count).human_readable(separator=" ")


def describe_plan(model: str, plan: MemoryPlan) -> Group:
    groups = Table("Layer group", "Page", "Pool")
    tiers = Table("Pool", "Tier", "Slots", "Size")
    for number, pool in enumerate(plan.pools):
        for group in pool.groups:
            groups.add_row(plan.groups[group].name, _size(pool.page_bytes), str(number))
        for tier, slots in sorted(pool.slots.items()):
            tiers.add_row(str(number), tier.label, f"{slots:,}", _size(slots * pool.page_bytes))
    limits = (
        f"tokens_per_block {plan.tokens_per_block}, max_seq_len {plan.max_seq_len}, "
        f"max_batch_size {plan.max_batch_size}"
    )
    return Group(f"Each replica of {model}", limits, groups, tiers, *plan.notes)
