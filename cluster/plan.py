"""A memory plan, as `saltern plan` prints it."""

from pydantic import ByteSize
from rich.console import Group
from rich.table import Table

from kvcache.groups import LayerGroup, StateGroup, WindowGroup
from kvcache.quota import MemoryPlan


def _size(count: int) -> str:
    return ByteSize(count).human_readable(separator=" ")


def _keeps(group: LayerGroup) -> str:
    if isinstance(group, StateGroup):
        return "one state, and snapshots"
    return f"the last {group.window_tokens:,} tokens" if isinstance(group, WindowGroup) else "every token"


def describe_plan(model: str, plan: MemoryPlan) -> Group:
    groups = Table("Layer group", "A sequence keeps", "Page", "Pool")
    tiers = Table("Pool", "Tier", "Slots", "Size")
    for number, pool in enumerate(plan.pools):
        for group in (plan.groups[index] for index in pool.groups):
            groups.add_row(group.name, _keeps(group), _size(pool.page_bytes), str(number))
        for tier, slots in sorted(pool.slots.items()):
            tiers.add_row(str(number), tier.label, f"{slots:,}", _size(slots * pool.page_bytes))
    limits = (
        f"tokens_per_block {plan.tokens_per_block}, max_seq_len {plan.max_seq_len}, "
        f"max_batch_size {plan.max_batch_size}"
    )
    return Group(f"Each replica of {model}", limits, groups, tiers, *plan.notes)
