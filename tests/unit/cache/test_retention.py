import pytest
from pydantic import ValidationError

from kvcache import KvCacheConfig, KvCacheRetentionConfig, Tier
from kvcache.sequence.lease import beam_priorities
from tests.unit.cache.harness import Harness, at, keep, run_of

BLOCK = run_of(1)
THREE = run_of(3)


@pytest.mark.parametrize("ranges", [[(50, 100, 35), (30, 40, 35)], [(0, 30, 35), (30, None, 35)]])
def test_ranges_may_come_in_any_order_touch_or_leave_gaps(ranges):
    starts = [each.token_start for each in keep(*ranges).token_range_retention_configs]
    assert starts == sorted(each[0] for each in ranges)


@pytest.mark.parametrize(
    ("ranges", "decode", "cause"),
    [
        ([(0, None, 35), (30, 50, 35)], 35, "open-ended"),
        ([(0, 64, 35), (60, 80, 35)], 35, "overlap"),
        ([(5, 5, 35)], 35, "must be above token_start"),
        ([(-1, 5, 35)], 35, "token_start"),
        ([(0, 5, -1)], 35, "priority"),
        ([(0, 5, 101)], 35, "priority"),
        ([], 101, "decode_retention_priority"),
        ([(0, 5, 35, 0)], 35, "duration_ms"),
    ],
)
def test_bad_ranges_are_refused(ranges, decode, cause):
    with pytest.raises(ValidationError, match=cause):
        keep(*ranges, decode=decode)


@pytest.mark.parametrize(("span", "expected"), [((0, 17), [90, 90, 35, 35]), ((10, 40), [35, 90, 90, 35])])
def test_a_block_takes_the_range_of_its_first_token(span, expected):
    cache, prompt = Harness(size=16), list(range(64))
    cache.store(prompt, keep((*span, 90)))
    assert cache.priorities(prompt) == expected


def grown(cache, duration_ms=None):
    retention = keep((1, None, 80, duration_ms), decode=10, decode_ms=duration_ms)
    return cache.run(THREE, retention, prompt_tokens=5)


def test_blocks_after_the_prompt_take_the_decode_priority():
    cache = Harness()
    assert grown(cache).priorities() == cache.priorities(THREE) == [35, 80, 10]


@pytest.mark.parametrize("mode", ["GDS", "POSIX_DEBUG_FALLBACK"])
def test_a_file_transfer_mode_is_refused_before_it_can_claim(mode):
    with pytest.raises(ValidationError, match=f"{mode} is not supported"):
        KvCacheRetentionConfig(transfer_mode=mode)


def test_the_thresholds_old_name_is_an_alias():
    with pytest.warns(FutureWarning, match="deprecated"):
        config = KvCacheConfig(secondary_offload_min_priority=50)
    assert config.cold_tier_offload_min_priority == config.secondary_offload_min_priority == 50
    assert "secondary_offload_min_priority" not in config.model_dump()
    with pytest.warns(FutureWarning), pytest.raises(ValidationError, match="they differ"):
        KvCacheConfig(secondary_offload_min_priority=50, cold_tier_offload_min_priority=60)
    with pytest.warns(FutureWarning):
        config.secondary_offload_min_priority = 70
    assert config.cold_tier_offload_min_priority == 70
    config.cold_tier_offload_min_priority = 0
    assert config.secondary_offload_min_priority == 0


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [(at(80), at(10), 10), (at(10), at(80), 80), (at(80), None, 80), (at(80), keep(), 80)],
)
def test_the_last_explicit_claim_wins_and_closing_restores_nothing(first, second, expected):
    cache = Harness()
    sharers = [cache.run(BLOCK, first), cache.run(BLOCK, second)]
    for lease in reversed(sharers):
        assert cache.priorities(BLOCK) == [expected]
        lease.release()
    assert cache.priorities(BLOCK) == [expected]


def test_the_countdown_starts_at_the_last_release():
    cache = Harness()
    first, second = grown(cache, 20), grown(cache, 20)
    first.release()
    cache.wait(40)
    assert cache.priorities(THREE) == [35, 80, 10]
    second.release()
    cache.wait(40)
    assert cache.priorities(THREE) == [35, 35, 35]


def test_a_suspended_lease_is_a_reference():
    cache = Harness()
    cache.run(BLOCK, at(80, 20)).suspend()
    cache.wait(40)
    assert cache.priorities(BLOCK) == [80]


@pytest.mark.parametrize(("delay_ms", "expected"), [(0, [35, 80, 10]), (2000, [35, 35, 35])])
def test_a_plain_reuse_removes_the_duration_unless_the_page_has_expired(delay_ms, expected):
    cache = Harness()
    grown(cache, 1000).release()
    cache.wait(delay_ms)
    cache.store(THREE)
    cache.wait(2000)
    assert cache.priorities(THREE) == expected


def test_a_plain_reuse_restarts_a_renewing_duration():
    cache = Harness()
    cache.store(BLOCK, keep((0, None, 70, 100, True)))
    cache.wait(80)
    cache.store(BLOCK)
    cache.wait(80)
    assert cache.priorities(BLOCK) == [70]
    cache.wait(30)
    assert cache.priorities(BLOCK) == [35]


def test_a_match_inside_a_page_makes_no_claim_on_it():
    cache = Harness()
    cache.store([1, 2, 3, 4], at(80, 100))
    cache.wait(50)
    lease = cache.open([1, 2, 9], at(10))
    assert lease.computed == 2
    assert cache.compute(lease, 3).priorities() == [10]
    lease.release()
    assert cache.records([1, 2, 3, 4])[0].retention[:3] == (80, 0.1, pytest.approx(0.05))


def test_a_late_commit_adopts_the_page_and_does_not_undo_a_newer_claim():
    cache = Harness()
    older, newer = cache.open(BLOCK, at(80)), cache.open(BLOCK, at(10))
    cache.compute(newer, 4)
    cache.compute(older, 4)
    assert older.page_tables == newer.page_tables
    assert (cache.cache.usage()[Tier.DEVICE].free, cache.priorities(BLOCK)) == (7, [10])


def test_moving_between_tiers_keeps_the_deadline():
    cache = Harness(device=2, host=2)
    cache.store(BLOCK, at(80, 100))
    cache.wait(30)
    cache.press()
    assert cache.tiers(BLOCK) == ["host"]
    cache.wait(30)
    cache.cache.prefetch(cache.chain(BLOCK).keys)
    cache.wait(39)
    assert (cache.tiers(BLOCK), cache.priorities(BLOCK)) == (["device"], [80])
    cache.wait(2)
    assert cache.priorities(BLOCK) == [35]


def test_beams_share_the_prompts_whole_blocks_and_each_has_its_priorities():
    cache, prompt = Harness(device=16), list(range(10))
    retention = keep((0, None, 80), decode=10)
    chains = [cache.chain(prompt) for _ in range(3)]
    beams = [cache.run(chains[0], retention)]
    for chain in chains[1:]:
        beams.append(cache.cache.acquire(beams[0].fork(chain, 10), retention=retention))
    for index in (2, 1, 0):
        chains[index].extend([100 + index] * 3)
        cache.compute(beams[index], 13)
    assert cache.cache.usage()[Tier.DEVICE].free == 16 - 8
    assert [beam_priorities(beams, beam) for beam in range(3)] == [[80, 80, 80, 10]] * 3
    for beam, group in ((3, 0), (-1, 0), (0, -1), (0, 1)):
        with pytest.raises(IndexError, match="does not exist"):
            beam_priorities(beams, beam, group)


def test_events_tell_each_change_once():
    cache, prompt = Harness(device=2, host=1), run_of(2)
    steps = [
        lambda: cache.store(prompt),
        lambda: cache.store(prompt, at(80)),
        lambda: cache.store(prompt, at(80)),
        cache.press,
        lambda: cache.press(1),
    ]
    told = []
    for step in steps:
        seq = cache.cache.event_seq
        step()
        told.append(
            [(e.kind, e.old_priority, e.priority, e.old_tier, e.tier) for e in cache.cache.events(seq)]
        )
    offload = ("updated", None, 80, Tier.DEVICE, Tier.HOST)
    assert told == [
        [("stored", None, 35, None, Tier.DEVICE)] * 2,
        [("updated", 35, 80, None, Tier.DEVICE)] * 2,
        [],
        [offload],
        [("removed", None, 80, None, Tier.HOST), offload],
    ]


def test_a_reader_that_falls_behind_is_told_to_resynchronise():
    cache = Harness(event_buffer_size=2)
    cache.store(THREE)
    assert cache.cache.events(0) is None
    assert [event.seq for event in cache.cache.events(1)] == [2, 3]
