import pytest

from kvcache import LayerGroup, PageLostError, Tier
from kvcache.transfer.tracker import REST_S
from tests.unit.cache.harness import FULL, Harness, at, keep, run_of

A, B, C = run_of(1), run_of(1, 100), run_of(1, 200)


def test_a_referenced_page_stays_whatever_its_priority():
    cache = Harness(device=3)
    cache.run(A, at(10))
    cache.store(B, at(50))
    cache.press()
    assert (cache.matched(A), cache.matched(B)) == (4, 0)


def test_the_least_recently_released_leaves_first_and_tails_before_heads():
    cache, long = Harness(device=4), run_of(3, 300)
    cache.store(A)
    cache.store(long)
    cache.store(A)
    cache.press(2)
    assert (cache.matched(A), cache.matched(long)) == (4, 4)


@pytest.mark.parametrize(
    ("priority", "threshold", "tiers"),
    [(29, 30, []), (49, 50, []), (30, 30, ["host"]), (50, 50, ["host"]), (0, 0, ["host"]), (0, -5, ["host"])],
)
def test_a_page_below_the_threshold_is_dropped_and_not_offloaded(priority, threshold, tiers):
    cache = Harness(device=2, host=2, cold_tier_offload_min_priority=threshold)
    cache.store(A, at(priority))
    cache.press()
    assert cache.tiers(A) == tiers


@pytest.mark.parametrize("below", [{"host": 2}, {"disk": 2}])
def test_a_suspended_lease_resumes_with_the_same_bytes(below):
    cache = Harness(device=2, **below)
    lease = cache.run([1, 2, 3, 4, 5], at(0))
    for block, slot in enumerate(lease.page_tables[0]):
        cache.storage.page(0, slot)[:] = [block] * 4
    lease.suspend()
    cache.press(2)
    for slot in range(2):
        cache.storage.page(0, slot)[:] = [-1] * 4
    assert lease.reserve(6)
    assert [cache.storage.page(0, slot) for slot in cache.ready(lease).page_tables[0]] == [[0] * 4, [1] * 4]


def test_with_no_room_below_a_suspended_lease_stalls_others_and_is_never_dropped():
    cache = Harness(device=1)
    suspended = cache.run(A)
    suspended.suspend()
    other = cache.cache.acquire(cache.cache.match(cache.chain(B)))
    assert not other.prepare()
    assert cache.cache.stalled
    suspended.release()
    assert other.prepare()


def test_a_failed_offload_changes_nothing_in_any_pool():
    cache = Harness(device=3, host=3, groups=(FULL, LayerGroup("more", 16)))
    for prompt, priority in ((A, 10), (B, 50), (C, 60)):
        cache.store(prompt, at(priority))

    def state():
        pages = (page for tree in cache.cache._store.trees for page in tree.pages.values())
        return cache.cache.usage(), {
            page: (page.tier, page.slot, page.priority, page.stamp) for page in pages
        }

    before, seq = state(), cache.cache.event_seq
    cache.storage.failure_rate = 1
    lease = cache.cache.acquire(cache.cache.match(cache.chain(run_of(2, 900))))
    assert not lease.prepare()
    cache.wait()
    assert (state(), cache.cache.events(seq)) == (before, [])
    cache.storage.failure_rate = 0
    cache.ready(lease)
    assert [cache.tiers(prompt) for prompt in (A, B, C)] == [[], ["host"], ["device"]]


def test_a_tier_that_keeps_failing_is_passed_over_for_a_while():
    cache = Harness(device=1, disk=2)
    cache.storage.failure_rate = 1
    cache.store(A)
    cache.store(B)
    assert (cache.matched(A), cache.cache.counters["disk_errors"]) == (0, 3)
    cache.storage.failure_rate = 0
    cache.store(C)
    cache.wait(1000 * REST_S)
    cache.press()
    assert (cache.tiers(B), cache.tiers(C)) == ([], ["disk"])


def test_a_copy_that_timed_out_keeps_its_slots_until_it_has_stopped():
    cache = Harness(device=1, host=1, copy_timeout_s=1)
    cache.store(A)
    cache.storage.hang_rate = 1
    lease = cache.cache.acquire(cache.cache.match(cache.chain(B)))
    assert not lease.prepare()
    cache.wait(1000)
    assert cache.cache.counters["copy_timeouts"] == 1
    assert not lease.prepare()
    assert cache.cache.usage()[Tier.HOST].free == 0
    cache.ready(lease)
    assert cache.cache.usage()[Tier.HOST].free == 1


def test_a_failed_load_shortens_the_next_match():
    cache, prompt = Harness(device=3, disk=4), run_of(3)
    cache.store(prompt)
    cache.press(3)
    del cache.storage.files[0, cache.chain(prompt).keys[1]]
    lease = cache.cache.acquire(cache.cache.match(cache.chain(prompt)))
    with pytest.raises(PageLostError):
        cache.ready(lease)
    lease.release()
    assert cache.matched(prompt) == 4


def test_a_cheap_parent_counts_with_its_dear_children():
    cache, chain = Harness(device=4), run_of(3, 300)
    cache.store(chain, keep((0, 4, 10), (4, None, 100)))
    cache.store(A, at(50))
    cache.press()
    assert (cache.matched(A), cache.matched(chain)) == (0, 12)


def test_a_cheap_parent_is_offloaded_with_its_dear_children():
    cache, chain = Harness(device=2, host=2), run_of(2)
    cache.store(chain, keep((0, 4, 10), (4, None, 100)))
    cache.press(2)
    assert cache.tiers(chain) == ["host", "host"]


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_full_cold_tier_never_gives_up_a_higher_priority_for_a_lower(tier):
    cache = Harness(device=1, **{tier: 1})
    cache.store(A, at(80))
    cache.store(B, at(79))
    cache.store(C, at(80))
    assert (cache.tiers(A), cache.tiers(B)) == ([tier], [])
    cache.press()
    assert (cache.tiers(A), cache.tiers(C)) == ([], [tier])


def test_the_threshold_does_not_apply_between_cold_tiers():
    cache = Harness(device=1, host=1, disk=1, cold_tier_offload_min_priority=50)
    cache.store(A, at(80, 10))
    cache.store(B, at(80))
    cache.wait(20)
    cache.press()
    assert (cache.tiers(A), cache.priorities(A)) == (["disk"], [35])


def test_a_tail_on_disk_has_its_ancestors_there_too():
    cache, prompt = Harness(device=3, disk=3), run_of(3)
    cache.store(prompt)
    cache.press()
    cache.wait()
    assert cache.tiers(prompt) == ["device", "device", "disk"]
    assert {key for _, key in cache.storage.files} == set(cache.chain(prompt).keys)


def test_room_is_made_ahead_of_need_and_never_by_dropping():
    cache = Harness(device=16, host=1, options={"headroom_tokens": 4})
    cache.store(run_of(16), at(80))
    cache.wait()
    cache.wait()
    assert cache.cache.usage()[Tier.DEVICE].free == 1
    cache.store(B, at(10))
    cache.wait()
    assert (cache.matched(run_of(16)), cache.matched(B)) == (64, 4)


def test_a_prefetch_displaces_nothing_dearer():
    cache = Harness(device=1, host=2)
    cache.store(A, at(40))
    cache.store(B, at(90))
    assert cache.cache.prefetch(cache.chain(A).keys) == 1
    cache.wait()
    assert (cache.tiers(A), cache.tiers(B), cache.cache.busy) == (["host"], ["device"], False)


@pytest.mark.parametrize(
    ("in_use", "released", "resumes"), [(19, False, True), (20, False, False), (20, True, True)]
)
def test_the_resume_limit_counts_pages_in_use(in_use, released, resumes):
    cache = Harness(device=20, host=4)
    waiting = cache.run(A)
    waiting.suspend()
    others = cache.run(run_of(in_use, 100))
    if released:
        others.release()
    assert waiting.reserve(4) == resumes


def test_the_resume_limit_holds_back_a_request_that_would_fit():
    cache = Harness(device=20, max_util_for_resume=0.5)
    cache.run(run_of(10, 100))
    cache.run(A)
    seq = cache.cache.event_seq
    assert cache.cache.acquire(cache.cache.match(cache.chain(A)), retention=at(90)) is None
    assert cache.cache.events(seq) == []


def test_a_release_during_a_step_waits_for_its_end():
    cache = Harness(device=1)
    lease = cache.open(A)
    lease.begin_step()
    lease.release()
    assert cache.cache.usage()[Tier.DEVICE] == (1, 0, 0)
    lease.commit(4)
    assert cache.cache.usage()[Tier.DEVICE] == (1, 0, 1)
