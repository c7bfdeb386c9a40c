"""From byte quotas to slots: how each tier is divided among pools, and when it is too small."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from kvcache.config import KvCacheConfig
from kvcache.groups import SNAPSHOTS_PER_SEQUENCE, LayerGroup, blocks_for
from kvcache.tiers import Tier

DEFAULT_DEVICE_BYTES = 1 << 30
DISK_HEADER_BYTES = 4096  # A file system block, so that a file takes what it is charged.
_TYPICAL_TOKENS = 2048

_DEFAULT_SEQUENCES = 4

_ADVICE = {
    Tier.DEVICE: "raise max_gpu_total_bytes, max_tokens or free_gpu_memory_fraction, "
    "or lower max_batch_size, max_seq_len or max_num_tokens",
    Tier.HOST: "raise host_cache_size, or set it to 0 to turn the tier off",
    Tier.DISK: "raise disk_cache_size, or set it to 0 to turn the tier off",
}


class InsufficientQuotaError(ValueError):
    """A tier's quota is below the least that works. A quota of `minimum_bytes` would."""

    def __init__(self, tier: Tier, quota_bytes: int, minimum_bytes: int) -> None:
        super().__init__(tier, quota_bytes, minimum_bytes)
        self.tier = tier
        self.quota_bytes = quota_bytes
        self.minimum_bytes = minimum_bytes

    def __str__(self) -> str:
        return (
            f"the {self.tier.label} tier's quota is {self.quota_bytes} bytes and it needs at least "
            f"{self.minimum_bytes}: {_ADVICE[self.tier]}"
        )


@dataclass(frozen=True, slots=True)
class PoolPlan:
    groups: tuple[int, ...]
    page_bytes: int
    slots: dict[Tier, int]  # Of the tiers that exist, in all shards together.


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    groups: tuple[LayerGroup, ...]
    tokens_per_block: int
    max_seq_len: int
    max_batch_size: int
    pools: tuple[PoolPlan, ...]
    notes: tuple[str, ...] = ()  # What was chosen or left out without being asked for.
    scratch_slots: int = 0  # In each device pool, after the cache's own. They are for the engine alone.
    shards: int = 1  # Block g lies in a slot s with s % shards == g % shards, in every tier.

    @property
    def tiers(self) -> tuple[Tier, ...]:
        return tuple(sorted(self.pools[0].slots))


def file_bytes(page_bytes: int) -> int:
    """What one page is charged on disk."""
    return DISK_HEADER_BYTES * (1 + blocks_for(page_bytes, DISK_HEADER_BYTES))


class _Pools:
    """Groups with equal page sizes share a pool. Slots are counted in one shard, and bytes in all."""

    def __init__(self, groups: Sequence[LayerGroup], config: KvCacheConfig, shards: int) -> None:
        self.size = config.tokens_per_block
        self.shards = shards
        self.sizes = list(dict.fromkeys(group.page_bytes for group in groups))
        self.costs = [size * shards for size in self.sizes]
        self.members = [[group for group in groups if group.page_bytes == size] for size in self.sizes]
        self.ratio = config.pool_ratio
        self._limit = Fraction(str(config.max_util_for_resume))
        if self.ratio is not None and len(self.ratio) != len(self.sizes):
            raise ValueError(
                f"pool_ratio has {len(self.ratio)} entries; the model has {len(self.sizes)} pools"
            )

    def each(self, slots: Callable[[LayerGroup], int]) -> list[int]:
        return [sum(map(slots, groups)) for groups in self.members]

    def bytes(self, slots: Sequence[int]) -> int:
        return sum(count * cost for count, cost in zip(slots, self.costs, strict=True))

    def minimum(self, seq_len: int, batch_size: int, batches: Sequence[Sequence[int]] = ()) -> list[int]:
        def slots(group: LayerGroup) -> int:
            needs = [sum(self._sequence(group, tokens) for tokens in batch) for batch in batches]
            together = max([batch_size * blocks_for(group.batch_slots(), self.shards), *needs])
            return max(self._sequence(group, seq_len), math.ceil(together / self._limit))

        return self.each(slots)

    def typical(self, group: LayerGroup, tokens: int) -> int:
        return group.typical_slots(tokens, self.size, self.shards)

    def default_bytes(self, minimum: Sequence[int], seq_len: int) -> int:
        """Room for one long sequence holds many short ones, but not their windows and states."""
        tokens = min(seq_len, _TYPICAL_TOKENS)
        own = self.each(lambda g: 0 if g.reach_blocks(self.size) is None else self.typical(g, tokens))
        slots = [max(least, _DEFAULT_SEQUENCES * each) for least, each in zip(minimum, own, strict=True)]
        return max(DEFAULT_DEVICE_BYTES, self.bytes(slots))

    def split(self, quota: int, costs: Sequence[int], minimum: Sequence[int], seq_len: int) -> list[int]:
        typical = self.each(lambda group: self.typical(group, min(seq_len, _TYPICAL_TOKENS)))
        shares = self.ratio or [count * cost for count, cost in zip(typical, costs, strict=True)]
        weights = dict(enumerate(map(Fraction, shares)))
        slots = list(minimum)
        # Minimums beat shares: the pool whose share falls shortest is served first, from everyone's bytes.
        for pool in sorted(weights, key=lambda pool: weights[pool] / (minimum[pool] * costs[pool])):
            share = quota * weights[pool] / sum(weights.values())
            del weights[pool]
            spare = quota - sum(minimum[other] * costs[other] for other in weights)
            slots[pool] = max(minimum[pool], min(int(share), spare) // costs[pool])
            quota -= slots[pool] * costs[pool]
        return slots

    def _sequence(self, group: LayerGroup, tokens: int) -> int:
        return group.shard_slots(tokens, self.size, self.shards)


def _largest(least: int, most: int, fits: Callable[[int], bool]) -> int:
    return least + bisect_left(range(least + 1, most + 1), True, key=lambda value: not fits(value))


def _device_quota(
    pools: _Pools,
    config: KvCacheConfig,
    free_bytes: int | None,
    devices: int,
    batch_size: int,
    scratch_bytes: int,
) -> int | None:
    quotas = []
    if config.max_gpu_total_bytes is not None:
        quotas.append(devices * config.max_gpu_total_bytes)
    if free_bytes is not None:
        quotas.append(devices * int(free_bytes * config.free_gpu_memory_fraction))
    if (tokens := config.max_tokens) is not None:
        blocks = blocks_for(tokens, pools.size * pools.shards)
        states = (1 + SNAPSHOTS_PER_SEQUENCE) * max(batch_size, blocks_for(tokens, _TYPICAL_TOKENS // 4))
        slots = pools.each(lambda g: states if g.recurrent else blocks)
        quotas.append(pools.bytes(slots) + scratch_bytes)
    return min(quotas, default=None)


def plan_memory(
    groups: Sequence[LayerGroup],
    config: KvCacheConfig,
    *,
    max_seq_len: int | None = None,
    max_batch_size: int | None = None,
    batches: Sequence[Sequence[int]] = (),
    longest_seq_len: int = 8192,
    largest_batch_size: int = 64,
    free_device_bytes: int | None = None,
    spare_host_bytes: int | None = None,
    scratch_slots: int = 0,
    shards: int = 1,
    devices: int = 1,
) -> MemoryPlan:
    """Divide the quotas of `config`, or raise `InsufficientQuotaError`.

    The device must hold `max_seq_len`, `max_batch_size`, and each of `batches`, a list of sequence lengths.
    A limit that is None is fitted to the quota, up to `longest_seq_len` or `largest_batch_size`.
    `free_device_bytes` is for a GPU. `spare_host_bytes` is the host tier's size if `config` gives none.
    `scratch_slots` of each device pool count against a quota in bytes, and are never handed out.
    With `shards`, a sequence's blocks are sharded round-robin over so many equal parts of every pool.
    If the device tier spans `devices`, `max_gpu_total_bytes`, `free_device_bytes` and the error are of each.
    """
    if all(group.optional for group in groups):
        raise ValueError("a cache needs at least one layer group that is not optional")
    if min(shards, devices) < 1:
        raise ValueError("shards and devices must be at least 1")
    if shards > 1 and any(group.recurrent for group in groups):
        raise ValueError("a recurrent state has no blocks to shard")
    pools, notes = _Pools(groups, config, shards), []
    scratch_bytes = scratch_slots * sum(pools.sizes)

    def least(seq_len: int, batch_size: int) -> int:
        return pools.bytes(pools.minimum(seq_len, batch_size, batches)) + scratch_bytes

    quota = _device_quota(pools, config, free_device_bytes, devices, max_batch_size or 1, scratch_bytes)
    if quota is None:
        longest = max_seq_len or longest_seq_len
        quota = (
            pools.default_bytes(pools.minimum(longest, max_batch_size or 1, batches), longest) + scratch_bytes
        )
    if quota < (minimum := least(max_seq_len or 2, max_batch_size or 1)):
        raise InsufficientQuotaError(Tier.DEVICE, quota // devices, blocks_for(minimum, devices))
    seq_len = max_seq_len or _largest(2, longest_seq_len, lambda n: least(n, max_batch_size or 1) <= quota)
    # A batch whose bare minimum took more than half would leave its sequences no room to grow.
    batch_size = max_batch_size or _largest(
        1,
        largest_batch_size,
        lambda n: least(seq_len, n) <= quota and 2 * pools.bytes(pools.minimum(1, n)) <= quota,
    )
    if max_seq_len is None and seq_len < longest_seq_len:
        notes.append(
            f"max_seq_len is lowered from {longest_seq_len} to {seq_len}, which the device tier holds"
        )
    if max_batch_size is None and batch_size < largest_batch_size:
        notes.append(f"max_batch_size is {batch_size}, to fit the device tier")

    fewest = pools.minimum(seq_len, batch_size, batches)
    slots = {Tier.DEVICE: pools.split(quota - scratch_bytes, pools.costs, fewest, seq_len)}
    host_bytes = config.host_cache_size
    if host_bytes is None and spare_host_bytes is not None:
        if spare_host_bytes >= sum(pools.costs):
            host_bytes = spare_host_bytes
        else:
            notes.append(f"there is no host tier: only {spare_host_bytes} bytes of memory are spare")
    for tier, size, costs in (
        (Tier.HOST, host_bytes, pools.costs),
        (Tier.DISK, config.disk_cache_size, [shards * file_bytes(size) for size in pools.sizes]),
    ):
        if size:
            if size < sum(costs):
                raise InsufficientQuotaError(tier, size, sum(costs))
            slots[tier] = pools.split(size, costs, [1] * len(costs), _TYPICAL_TOKENS)
    plans = tuple(
        PoolPlan(
            tuple(index for index, group in enumerate(groups) if group.page_bytes == size),
            size,
            {tier: shards * counts[pool] for tier, counts in slots.items()},
        )
        for pool, size in enumerate(pools.sizes)
    )
    return MemoryPlan(
        tuple(groups), pools.size, seq_len, batch_size, plans, tuple(notes), scratch_slots, shards
    )
