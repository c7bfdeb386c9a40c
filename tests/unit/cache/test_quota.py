import pickle

import pytest

from kvcache import (
    InsufficientQuotaError,
    KvCacheConfig,
    LayerGroup,
    StateGroup,
    Tier,
    WindowGroup,
    plan_memory,
)

FULL, WINDOW, STATE = LayerGroup("full", 1000), WindowGroup("window", 3000, 64), StateGroup("state", 50_000)
KEYS = {Tier.DEVICE: "max_gpu_total_bytes", Tier.HOST: "host_cache_size", Tier.DISK: "disk_cache_size"}


def plan(groups=(FULL, WINDOW), limits=None, **settings):
    config = KvCacheConfig(**{"disk_cache_path": "pages", "disk_cache_size": 0} | settings)
    return plan_memory(
        groups, config, **{"max_seq_len": 1024, "max_batch_size": 4} if limits is None else limits
    )


def slots(planned, tier=Tier.DEVICE):
    return [pool.slots[tier] for pool in planned.pools]


@pytest.mark.parametrize(
    ("window", "sinks", "size", "floor"), [(128, 32, 32, 6), (32, 0, 32, 2), (11, 0, 128, 2), (1, 0, 32, 1)]
)
def test_a_windows_floor(window, sinks, size, floor):
    assert WindowGroup("window", 8, window, sinks).sequence_slots(10**6, size) == floor


@pytest.mark.parametrize(("tier", "quota"), [(Tier.DEVICE, 0), (Tier.HOST, 3999), (Tier.DISK, 1)])
def test_too_small_a_quota_names_the_minimum_which_then_works(tier, quota):
    with pytest.raises(InsufficientQuotaError) as refusal:
        plan(**{KEYS[tier]: quota})
    error = pickle.loads(pickle.dumps(refusal.value))  # It crosses from a replica to the command.
    assert (error.tier, error.quota_bytes) == (tier, quota)
    assert all(str(part) in str(error) for part in (tier.label, quota, error.minimum_bytes))
    assert [key for key in KEYS.values() if key in str(error)] == [KEYS[tier]]
    with pytest.raises(InsufficientQuotaError):
        plan(**{KEYS[tier]: error.minimum_bytes - 1})
    assert slots(plan(**{KEYS[tier]: error.minimum_bytes}), tier) == (
        [64, 9] if tier is Tier.DEVICE else [1, 1]
    )


def test_cold_tiers_ignore_constraints_and_the_resume_limit():
    cold = {"host_cache_size": "1MB", "disk_cache_size": "2MB"}
    limits = {"max_seq_len": 64, "max_batch_size": 32, "batches": [[4096] * 8]}
    usual, strict = plan(**cold), plan(limits=limits, max_util_for_resume=0.3, **cold)
    assert all(slots(usual, tier) == slots(strict, tier) for tier in (Tier.HOST, Tier.DISK))


def test_a_batch_constraint_is_divided_by_the_resume_limit():
    with pytest.raises(InsufficientQuotaError) as refusal:
        plan([FULL], {"batches": [[160, 320]]}, max_tokens=0, max_util_for_resume=0.5)
    assert refusal.value.minimum_bytes == 60 * 1000


def test_the_device_takes_the_smallest_quota_that_is_set():
    limits = {"free_device_bytes": 100_000}
    assert slots(plan([FULL], limits)) == [90]
    assert slots(plan([FULL], limits, max_tokens=800)) == [50]
    assert slots(plan([FULL], limits, max_tokens=800, max_gpu_total_bytes="20kB")) == [20]


def test_unset_limits_are_fitted_and_noted():
    fitted = plan([FULL], {}, max_tokens=320)
    assert (fitted.max_seq_len, fitted.max_batch_size, len(fitted.notes)) == (320, 9, 2)


def test_with_no_quota_the_device_holds_a_gibibyte_or_one_sequence():
    assert slots(plan([LayerGroup("full", 1 << 20)], {})) == [1024]
    assert slots(plan([LayerGroup("full", 1 << 22)], {})) == [512]


def test_an_automatic_host_tier_is_left_out_when_memory_is_short():
    assert slots(plan([FULL], {"spare_host_bytes": 5000}), Tier.HOST) == [5]
    short = plan([FULL], {"spare_host_bytes": 999})
    assert (short.tiers, "no host tier" in short.notes[0]) == ((Tier.DEVICE,), True)
    assert plan([FULL], {"spare_host_bytes": 5000}, host_cache_size=0).tiers == (Tier.DEVICE,)


def test_groups_with_equal_pages_share_a_pool():
    assert [pool.groups for pool in plan([FULL, STATE, WindowGroup("window", 1000, 8)]).pools] == [
        (0, 2),
        (1,),
    ]


def test_pool_ratio_splits_the_bytes_and_minimums_beat_it():
    assert slots(plan(max_gpu_total_bytes=1_200_000, pool_ratio=[3, 1])) == [900, 100]
    assert slots(plan(max_gpu_total_bytes=1_200_000, pool_ratio=[999, 1])) == [1173, 9]
    with pytest.raises(ValueError, match="pool_ratio has 1 entries; the model has 2 pools"):
        plan(pool_ratio=[1])


@pytest.mark.parametrize(
    ("group", "slots"),
    [(StateGroup("state", 75 << 20), 4 * 3), (WindowGroup("window", 4 << 20, 1024), 4 * 128)],
)
def test_a_long_context_leaves_the_default_quota_room_for_several_sequences(group, slots):
    made = plan((LayerGroup("full", 1 << 18), group), limits={"longest_seq_len": 131072})
    assert [pool.slots[Tier.DEVICE] for pool in made.pools] == [8192, slots]
    assert made.max_seq_len == 131072 and made.max_batch_size >= 4
