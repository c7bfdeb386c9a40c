"""An engine's load, tiers and speeds, as the router reads them."""

from actors.engine.scheduler import Scheduler
from actors.engine.startup import EngineParts
from router.status import ReplicaStatus, Speeds, TierUsage

_COUNTERS = ("computed_tokens", "preemptions", "recomputes", "offloads", "loads", "drops", "disk_errors")


def status_of(scheduler: Scheduler, parts: EngineParts) -> ReplicaStatus:
    """Call it on the engine's thread."""
    cache, storage, plan = parts.cache, parts.storage, parts.cache.plan
    behind = [sum(seq.behind for seq in job.due()) for job in scheduler.rows.without_row(scheduler.running)]
    queued = [*scheduler.preempted, *scheduler.waiting]
    step_s, token_s = parts.clock.line()
    token_bytes = sum(group.page_bytes for group in plan.groups) / plan.tokens_per_block
    loads = {tier.label: speed / token_bytes for tier, speed in storage.load_bytes_per_s.copy().items()}
    counters = dict.fromkeys(_COUNTERS, 0) | cache.counters | dict(scheduler.counters)
    counters["disk_errors"] += storage.disk.damaged if storage.disk else 0
    return ReplicaStatus(
        running=len(scheduler.running),
        waiting=len(queued),
        decoding=len(scheduler.rows) + behind.count(1),
        queued_tokens=sum(behind) - behind.count(1) + sum(job.seqs[0].behind for job in queued),
        max_batch_size=plan.max_batch_size,
        tiers={tier.label: TierUsage(*usage) for tier, usage in cache.usage().items()},
        speeds=Speeds(step_s, 1 / token_s, loads),
        counters=counters,
    )
