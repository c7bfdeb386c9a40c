import pytest

from kvcache import LayerGroup, StateGroup, Tier, WindowGroup
from tests.unit.cache.harness import FULL, Harness, at, keep, run_of

WINDOW = WindowGroup("window", 8, 8)
STATE = StateGroup("state", 8)


@pytest.mark.parametrize(("history", "released"), [(190, []), (191, [1]), (2048, list(range(1, 60)))])
def test_a_window_releases_the_blocks_between_its_sinks_and_itself(history, released):
    cache = Harness(device=64, size=32, groups=[WindowGroup("window", 8, 128, 32)])
    lease = cache.run(list(range(history)))
    assert [block for block, slot in enumerate(lease.page_tables[0]) if slot < 0] == released
    assert cache.cache.usage()[Tier.DEVICE].evictable == len(released)


@pytest.mark.parametrize(("lost", "looked_up", "matched"), [(0, 16, 16), (0, 8, 0), (2, 16, 8)])
def test_a_hit_needs_only_the_window_at_its_end(lost, looked_up, matched):
    cache, prompt = Harness(groups=[FULL, WINDOW]), run_of(4)
    cache.store(prompt)
    cache.lose(prompt, lost, group=1)
    assert cache.matched(prompt[:looked_up]) == matched


def test_a_dear_block_protects_the_window_that_it_needs_and_no_more():
    cache, prompt, other = Harness(device=5, groups=[WINDOW]), run_of(4), run_of(1, 100)
    cache.store(prompt, keep((0, 12, 10), (12, None, 100)))
    cache.store(other, at(50))
    cache.press(2)
    assert (cache.matched(other), cache.matched(prompt)) == (4, 16)
    cache.press(1)
    assert (cache.matched(other), cache.matched(prompt)) == (0, 16)


def test_a_recurrent_state_is_reused_only_at_a_snapshot():
    cache, prompt = Harness(size=32, groups=[FULL, STATE]), list(range(96))
    cache.store(prompt[:64])
    assert [cache.matched(prompt[:tokens]) for tokens in (32, 48, 96)] == [32, 32, 64]


def test_attention_pages_that_end_inside_a_block_do_not_reach_the_next_snapshot():
    cache, prompt = Harness(size=32, groups=[FULL, STATE]), list(range(96))
    cache.store(prompt[:64])
    cache.store([*prompt[:48], 999])
    cache.lose(prompt, 1)
    assert cache.matched(prompt) == 32


def test_snapshots_are_taken_at_the_prompts_last_block_at_the_end_and_where_prompts_branch():
    cache, shared = Harness(device=32, groups=[FULL, STATE]), run_of(2)
    first = shared + run_of(2, 100) + [7, 7, 7]
    cache.store(first, at(80), prompt_tokens=17)
    assert [cache.matched(each) for each in (shared, first[:17], [*first, 1])] == [0, 16, 19]
    cache.store(shared + run_of(2, 200))
    assert cache.matched(shared + run_of(2, 300)) == 8
    assert cache.cache._store.trees[1].pages[cache.chain(first).keys[3]].priority == 80


def test_an_optional_group_never_shortens_a_match():
    cache, prompt = Harness(groups=[FULL, LayerGroup("draft", 8, optional=True)]), run_of(2)
    first = cache.run(prompt)
    reusing, fresh = cache.open(prompt, optional_groups=[1]), cache.open(prompt)
    assert reusing.page_tables == first.page_tables
    assert fresh.page_tables[0] == first.page_tables[0]
    assert set(fresh.page_tables[1]).isdisjoint(first.page_tables[1])
    cache.lose(prompt, 0, group=1)
    hit = cache.cache.match(cache.chain(prompt))
    assert (hit.tokens, hit.found[1]) == (8, None)


@pytest.mark.parametrize("group", [0, 2, -1])
def test_selecting_a_group_that_is_not_optional_is_an_error_that_claims_nothing(group):
    cache, prompt = Harness(groups=[FULL, LayerGroup("draft", 8, optional=True)]), run_of(2)
    cache.store(prompt, at(80))
    with pytest.raises(ValueError, match="not one of the optional groups"):
        cache.open(prompt, at(10), optional_groups=[group])
    assert cache.open(prompt, optional_groups=[1]).priorities() == [80, 80]
