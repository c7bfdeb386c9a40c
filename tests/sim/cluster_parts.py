"""Small real caches, and the statuses of replicas, for tests of the index and the router."""

from cluster.replay.replica import NoBytes
from kvcache import (
    Chain,
    KvCacheConfig,
    KvCacheManager,
    KvCacheRetentionConfig,
    LayerGroup,
    TokenRangeRetentionConfig,
    namespace_key,
    plan_memory,
)
from router.status import ReplicaStatus, Speeds, TierUsage

BLOCK = 4
SPEEDS = Speeds(step_s=0.02, compute_tokens_per_s=500.0)


def new_cache(epoch, slots=64, **settings):
    config = KvCacheConfig(tokens_per_block=BLOCK, max_tokens=slots * BLOCK, **settings)
    plan = plan_memory([LayerGroup("attention", 1)], config, max_batch_size=1)
    return KvCacheManager(plan, config, NoBytes(), epoch=epoch, clustered=True)


def chain_of(tokens, salt=None):
    return Chain(namespace_key("model", salt=salt), BLOCK, list(tokens))


def retained(priority, duration_s=None, renewing=False):
    claim = TokenRangeRetentionConfig(
        priority=priority, duration_ms=duration_s and 1000 * duration_s, renew_on_reuse=renewing
    )
    return KvCacheRetentionConfig(token_range_retention_configs=(claim,))


def compute(cache, chain, retention=None):
    """The open lease of a request that has computed its prompt, or None if there is no room."""
    lease = cache.acquire(cache.match(chain), retention=retention)
    if lease:
        while not lease.prepare():
            cache.advance(0)  # Ends copies, and leaves the time as it is.
        lease.commit(len(chain))
    return lease


def status(running=0, queued_tokens=0, free=10_000, evictable=0, speeds=SPEEDS, max_batch_size=64):
    tiers = {"device": TierUsage(10_000, free, evictable)}
    return ReplicaStatus(running, 0, 0, queued_tokens, max_batch_size, tiers, speeds)
