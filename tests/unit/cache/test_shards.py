"""Blocks that are sharded round-robin over the ranks of context parallelism."""

import pytest

from kvcache import InsufficientQuotaError, KvCacheConfig, StateGroup, Tier, plan_memory
from tests.unit.cache.harness import FULL, Harness, at, keep, run_of


def test_each_rank_has_every_other_block_with_the_priority_of_its_place_in_the_prompt():
    cache = Harness(shards=2)
    chain = cache.chain(list(range(10)))
    lease = cache.run(chain, keep((0, 4, 80), (4, None, 60), decode=10))
    chain.extend(range(10, 24))
    cache.compute(lease, 24)

    assert [lease.priorities(shard=rank) for rank in range(2)] == [[80, 60, 10], [60, 10, 10]]
    assert [slot % 2 for slot in lease.page_tables[0]] == [0, 1, 0, 1, 0, 1]
    with pytest.raises(IndexError, match="shard 2"):
        lease.priorities(shard=2)
    lease.release()
    assert cache.matched([*range(22), 99]) == 22


def test_a_full_rank_makes_room_in_itself_lowest_priority_first():
    cache = Harness(device=6, shards=2)
    cache.store(run_of(2), at(80))
    cache.store(run_of(2, 100), at(50))
    cache.store(run_of(1, 200), at(10))
    cache.store(run_of(1, 300))
    assert [cache.matched(run_of(2, first)) for first in (0, 100, 200, 300)] == [8, 8, 0, 4]


def test_room_on_one_rank_is_of_no_use_to_a_block_of_another():
    cache = Harness(device=4, shards=2, max_util_for_resume=1)
    held = [cache.run(run_of(1, first)) for first in (0, 100)]
    assert cache.cache.usage()[Tier.DEVICE].free == 2
    assert cache.cache.acquire(cache.cache.match(cache.chain(run_of(1, 200)))) is None
    assert all(lease.reserve(8) for lease in held)


def test_after_a_restart_a_chain_on_disk_still_loses_its_tail_first():
    before = Harness(disk=6, shards=2)
    before.store(run_of(6))
    before.cache.flush()
    before.wait()
    heads_first = [header for header, _ in before.storage.files.values()]

    cache = Harness(disk=6, shards=2)
    cache.cache.restore(heads_first)
    cache.store(run_of(2, 100))
    cache.cache.flush()
    cache.wait()
    assert cache.matched(run_of(6)) == 16


def test_the_device_quota_and_its_minimum_are_those_of_each_gpu():
    def plan(quota):
        config = KvCacheConfig(tokens_per_block=4, max_gpu_total_bytes=quota, host_cache_size=100)
        return plan_memory([FULL], config, max_seq_len=36, max_batch_size=1, shards=2, devices=4)

    with pytest.raises(InsufficientQuotaError) as refusal:
        plan(19)
    assert (refusal.value.quota_bytes, refusal.value.minimum_bytes) == (19, 5 * FULL.page_bytes // 2)
    assert plan(refusal.value.minimum_bytes).pools[0].slots == {Tier.DEVICE: 10, Tier.HOST: 12}


def test_a_recurrent_state_cannot_be_dealt():
    with pytest.raises(ValueError, match="recurrent"):
        plan_memory([StateGroup("state", 8)], KvCacheConfig(), shards=2)
