"""`python -m cluster.bench.cache`: the cache's bookkeeping, with no model behind it."""

import gc
import json
import random
import time
import tracemalloc
from statistics import mean, median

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

_BLOCK = 16
_ROOT = namespace_key("bench")
_TOP = KvCacheRetentionConfig(token_range_retention_configs=(TokenRangeRetentionConfig(priority=100),))


def empty_cache(pages: int, shares: dict[str, float] | None = None) -> KvCacheManager:
    config = KvCacheConfig(max_tokens=pages * _BLOCK)
    return KvCacheManager(
        plan_memory([LayerGroup("full", 1)], config, largest_batch_size=256), config, shares=shares
    )


def _chain(rng: random.Random, blocks: int, root: bytes = _ROOT) -> Chain:
    chain = Chain(root, _BLOCK)
    chain.extend_blocks(rng.randbytes(4 * _BLOCK) for _ in range(blocks))
    return chain


def _serve(
    cache: KvCacheManager, chain: Chain, tenant: str = "", retention: KvCacheRetentionConfig | None = None
) -> int:
    hit = cache.match(chain)
    lease = cache.acquire(hit, tenant=tenant, retention=retention)
    assert lease is not None and lease.prepare()
    lease.commit(len(chain))
    lease.release()
    return hit.tokens


def _timed_ms(cache: KvCacheManager, chain: Chain) -> float:
    cache.advance(start := time.perf_counter())
    _serve(cache, chain)
    return 1000 * (time.perf_counter() - start)


def filled_cache(pages: int, rng: random.Random) -> KvCacheManager:
    cache = empty_cache(pages)
    for _ in range(pages // 64):
        _timed_ms(cache, _chain(rng, 64))
    return cache


def operations_ms(pages: int) -> dict[str, float]:
    """In a full cache: a hit of 8,192 tokens, and a miss of 1,024 that evicts as much as it stores."""
    rng = random.Random(0)
    cache = filled_cache(pages, rng)
    prompts = [_chain(rng, 512) for _ in range(20)]
    for prompt in prompts:
        _timed_ms(cache, prompt)
    gc.collect()
    hits = [_timed_ms(cache, rng.choice(prompts)) for _ in range(500)]
    misses = [_timed_ms(cache, _chain(rng, 64)) for _ in range(4000)]
    return {"hit": median(hits), "miss": median(misses), "miss_mean": mean(misses), "miss_max": max(misses)}


def bytes_per_page(pages: int) -> float:
    """After the cache has turned over once, so that its records of evicted pages and events count too."""
    rng = random.Random(0)
    tracemalloc.start()
    cache = filled_cache(pages, rng)
    for _ in range(pages // 64):
        _timed_ms(cache, _chain(rng, 64))
    gc.collect()
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size / pages


def quiet_hit_rate(flooded: bool, shares: dict[str, float] | None) -> float:
    """A tenant whose prompts fill 45% of the cache, beside one that floods it at priority 100."""
    rng, picks = random.Random(0), random.Random(1)
    cache = empty_cache(10_000, shares)
    prompts = [_chain(rng, 45, namespace_key("bench", "quiet")) for _ in range(100)]
    hits = 0
    for turn in range(1000):
        cache.advance(turn)
        hits += _serve(cache, picks.choice(prompts), "quiet")
        for salt in range(4 * flooded):
            root = namespace_key("bench", "loud", f"{turn} {salt}")
            _serve(cache, _chain(rng, rng.randint(1, 100), root), "loud", _TOP)
    return hits / (1000 * 45 * _BLOCK)


def main() -> None:
    halves = {"quiet": 0.5, "loud": 0.5}
    report = {
        "operations_ms": {pages: operations_ms(pages) for pages in (100_000, 1_000_000)},
        "bytes_per_page": {pages: bytes_per_page(pages) for pages in (100_000, 300_000)},
        "quiet_hit_rate": {
            "alone": quiet_hit_rate(False, halves),
            "flooded": quiet_hit_rate(True, halves),
            "flooded_with_no_shares": quiet_hit_rate(True, None),
        },
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
