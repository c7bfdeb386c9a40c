"""A cache with blocks of four tokens, a clock that tests move, and copies that end at the next turn."""

from itertools import count

from kvcache import (
    Chain,
    KvCacheConfig,
    KvCacheManager,
    KvCacheRetentionConfig,
    LayerGroup,
    Tier,
    TokenRangeRetentionConfig,
    namespace_key,
)
from kvcache.memory_plan import MemoryPlan, PoolPlan
from tests.sim.storage import FakeStorage

FULL = LayerGroup("full", 8)


def keep(*ranges, decode=35, decode_ms=None):
    """Ranges are (start, end, priority[, duration_ms[, renew_on_reuse]])."""
    names = ("token_start", "token_end", "priority", "duration_ms", "renew_on_reuse")
    return KvCacheRetentionConfig(
        token_range_retention_configs=[
            TokenRangeRetentionConfig(**dict(zip(names, each, strict=False))) for each in ranges
        ],
        decode_retention_priority=decode,
        decode_duration_ms=decode_ms,
    )


def at(priority, duration_ms=None):
    return keep((0, None, priority, duration_ms), decode=priority, decode_ms=duration_ms)


def run_of(blocks, first=0, size=4):
    return list(range(first, first + blocks * size))


class Harness:
    """Each group has a pool of its own."""

    def __init__(self, device=8, host=0, disk=0, groups=(FULL,), size=4, options=None, shards=1, **settings):
        slots = {tier: n for tier, n in zip(Tier, (device, host, disk), strict=True) if n}
        pools = tuple(PoolPlan((index,), group.page_bytes, slots) for index, group in enumerate(groups))
        self.plan = MemoryPlan(tuple(groups), size, device * size, device, pools, shards=shards)
        self.config = KvCacheConfig(**{"eviction": "lru", "tokens_per_block": size} | settings)
        self.storage = FakeStorage(self.plan)
        self.cache = KvCacheManager(self.plan, self.config, self.storage, **options or {})
        self.now = 0.0
        self._strangers = count(10_000, 1000)

    def chain(self, tokens, salt=None, tenant=""):
        return Chain(namespace_key("model", tenant, salt), self.plan.tokens_per_block, tokens)

    def wait(self, ms=0):
        self.now += ms / 1000
        self.cache.advance(self.now)

    def ready(self, lease):
        for _ in range(100):
            if lease.prepare():
                return lease
            self.wait()
        raise AssertionError("the lease never got its slots")

    def open(self, tokens, retention=None, salt=None, tenant="", **options):
        """Acquire, and compute nothing."""
        chain = tokens if isinstance(tokens, Chain) else self.chain(tokens, salt, tenant)
        lease = self.cache.acquire(self.cache.match(chain), retention=retention, tenant=tenant, **options)
        return self.ready(lease)

    def compute(self, lease, tokens):
        while True:
            end = lease.next_stop(tokens)
            assert lease.reserve(end)
            self.ready(lease).begin_step()
            lease.commit(end)
            if end == tokens:
                return lease

    def run(self, tokens, retention=None, **options):
        return self.compute(self.open(tokens, retention, **options), len(tokens))

    def store(self, tokens, retention=None, **options):
        self.run(tokens, retention, **options).release()

    def press(self, slots=1, tenant=""):
        """Ask for this many device slots more than are free, and give them back."""
        blocks = self.cache._store.device[0][0].free + slots
        tokens = run_of(blocks, next(self._strangers), self.plan.tokens_per_block)
        self.open(tokens, tenant=tenant).release()

    def matched(self, tokens, **namespace):
        return self.cache.match(self.chain(tokens, **namespace)).tokens

    def records(self, tokens, **namespace):
        return self.cache.lookup(self.chain(tokens, **namespace).keys)

    def priorities(self, tokens):
        return [record.retention.priority for record in self.records(tokens)]

    def tiers(self, tokens):
        return [record.tier.label for record in self.records(tokens)]

    def lose(self, tokens, block, group=0):
        store = self.cache._store
        store.forget(store.trees[group].pages[self.chain(tokens).keys[block]])
