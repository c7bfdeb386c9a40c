"""A lease whose next step begins before its last one has ended."""

from kvcache import Tier
from tests.unit.cache.harness import Harness, run_of


def test_a_slot_that_the_next_step_reads_is_not_swapped_for_its_twin():
    cache, tokens = Harness(), run_of(2)
    lease = cache.open(tokens)
    cache.store(tokens)  # Another sequence publishes the same blocks first.
    slots = list(lease.page_tables[0])
    lease.begin_step()
    lease.begin_step()
    lease.commit(4)
    assert lease.page_tables[0] == slots
    lease.commit(8)
    assert lease.page_tables[0][1] != slots[1]


def test_a_release_waits_for_the_last_step_and_keeps_what_was_committed():
    cache, tokens = Harness(), run_of(2)
    lease = cache.open(tokens)
    lease.begin_step()
    lease.begin_step()
    lease.commit(6)
    lease.release()
    assert cache.cache.usage()[Tier.DEVICE] == (8, 6, 0)
    lease.discard_step()
    assert (cache.cache.usage()[Tier.DEVICE], cache.matched(tokens)) == ((8, 6, 2), 6)
