"""The least that an engine needs in order to use `kvcache`. Its "KV" for a token is the token itself."""

import time

import torch

from kvcache import (
    Chain,
    KvCacheConfig,
    KvCacheManager,
    KvCacheRetentionConfig,
    LayerGroup,
    PageLostError,
    TokenRangeRetentionConfig,
    namespace_key,
    plan_memory,
)
from kvcache.storage import TieredStorage

MODEL = "toy-1"  # It must change whenever the same tokens would give other bytes.
BLOCK = 4

config = KvCacheConfig(tokens_per_block=BLOCK, max_tokens=16, host_cache_size="1KiB")
plan = plan_memory([LayerGroup("attention", page_bytes=BLOCK * 4)], config, max_seq_len=16)
storage = TieredStorage(plan, config, MODEL)
cache = KvCacheManager(plan, config, storage)
pages = storage.pages[0].view(torch.int32)  # [slots, BLOCK]


def serve(tokens: list[int], salt: str, retention: KvCacheRetentionConfig | None = None) -> str:
    cache.advance(time.monotonic())
    hit = cache.match(Chain(namespace_key(MODEL, salt=salt), BLOCK, tokens), len(tokens) - 1)
    tiers = [tier.label for tier in hit.tiers()]
    lease = cache.acquire(hit, retention=retention)
    assert lease is not None  # A real engine would wait, or suspend another lease.
    try:
        while not lease.prepare():  # A real engine would run other sequences meanwhile.
            time.sleep(0.001)
            cache.advance(time.monotonic())
        for copy in lease.begin_step():
            pages[copy.target] = pages[copy.source]
        table = lease.page_tables[0]
        for position in range(lease.computed, len(tokens)):
            pages[table[position // BLOCK], position % BLOCK] = tokens[position]
        assert pages[table].flatten()[: len(tokens)].tolist() == tokens
        lease.commit(len(tokens))
    except PageLostError:
        lease.release()
        return serve(tokens, salt, retention)
    lease.release()
    return f"reused {hit.tokens} tokens from {tiers}"


keep = KvCacheRetentionConfig(token_range_retention_configs=(TokenRangeRetentionConfig(priority=90),))
prompt = list(range(10))
print("cold:      ", serve(prompt, "a", keep))
print("warm:      ", serve([*prompt[:6], 99, 99], "a"))
print("other salt:", serve(list(range(16)), "b"))
print("offloaded: ", serve(prompt, "a"))
storage.close()
