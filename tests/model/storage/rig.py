"""A cache on real tensors, threads and files, whose pages hold their own keys."""

import time

import torch

from kvcache import KvCacheConfig, KvCacheManager, PageLostError, plan_memory
from kvcache.connector import Layout
from kvcache.keys import Owner
from kvcache.memory_plan import file_bytes
from kvcache.storage import TieredStorage
from tests.unit.cache.harness import Harness, LayerGroup

PAGE_BYTES = 64
FILE_BYTES = file_bytes(PAGE_BYTES)


class RealCache(Harness):
    def __init__(
        self, path=None, disk=16, host=0, device=4, model="model", connector=None, place="cpu", **settings
    ):
        self.config = KvCacheConfig(
            tokens_per_block=4,
            max_tokens=4 * device,
            host_cache_size=host * PAGE_BYTES,
            disk_cache_path=path,
            disk_cache_size=path and disk * FILE_BYTES,
            eviction="lru",
            **settings,
        )
        self.plan = plan_memory([LayerGroup("full", PAGE_BYTES)], self.config)
        self.storage, self.connector = TieredStorage(self.plan, self.config, model, place), connector
        if connector:
            connector.register(Layout(model, 4, self.plan.groups, self.storage.pages))
        self.cache = KvCacheManager(self.plan, self.config, self.storage, connector=connector)
        self._strangers = iter(range(10_000, 10**9, 1000))
        self.wait()
        self.cache.restore(self.storage.scan())

    def wait(self, ms=1):
        time.sleep(ms / 1000)
        self.cache.advance(time.monotonic())

    def ready(self, lease):
        deadline = time.monotonic() + 20
        while not lease.prepare():
            assert time.monotonic() < deadline
            self.wait()
        return lease

    def rest(self):
        self.wait()
        while self.cache.busy:
            self.wait()

    def serve(self, tokens, retention=None, **namespace):
        """Returns the tokens that were reused, having checked their bytes."""
        chain = self.chain(tokens, **namespace)
        owner = Owner.of(namespace.get("tenant", ""), namespace.get("salt"))
        self.cache.fetch(chain, owner)
        self.rest()
        while True:
            lease = self.cache.acquire(self.cache.match(chain), retention=retention)
            try:
                self.ready(lease)
                break
            except PageLostError:
                lease.release()
        reused = lease.computed
        for block, key in enumerate(chain.keys):
            page = self.storage.pages[0][lease.page_tables[0][block]]
            contents = torch.tensor(list(key * 4), dtype=torch.uint8, device=page.device)
            if block < reused // 4:
                assert torch.equal(page, contents)
            else:
                page.copy_(contents)
        self.compute(lease, len(tokens)).release()
        self.rest()
        return reused

    def close(self, flush=True):
        if flush:
            self.cache.flush()
        self.rest()
        if self.connector:
            self.connector.close()
        self.storage.close()


def page_files(path):
    return sorted(path.rglob("*.page"))
