"""How tenants share seats, the pool and each step, and how a short request passes a long one. In steps."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.engine.budget import context_per_cost, max_min
from actors.engine.fairness import TURN_STEPS
from actors.engine.scheduler import Scheduler, SchedulerLimits
from actors.requests import BeamRequest, CachePolicy, ScoreRequest
from kvcache import KvCacheConfig, LayerGroup, WindowGroup, plan_memory
from tests.sim.steps import apply, constant_result, tokens_by_job
from tests.unit.engine.test_scheduler import FULL, Rig, words

HOG, QUIET = CachePolicy(tenant="hog"), CachePolicy(tenant="quiet")
ANSWER = 20  # The neighbour's tokens, and so the steps that it needs.
RETRY = 8  # The steps between two claims of a tenant.
SLOT = FULL.page_bytes  # Four tokens.


class Replica(Rig):
    """Steps as the engine's loop does, with a model that costs nothing. `test_waits.py` checks answers."""

    def __init__(self, overlaps, budget=64, queue=64, context_per_cost=4096, **settings):
        super().__init__(budget=budget, **{"seq_len": 4000, "max_gpu_total_bytes": 8000 * SLOT} | settings)
        self.scheduler = Scheduler(self.cache, SchedulerLimits(budget, queue, True, context_per_cost), "rig")
        self.overlaps, self.ahead, self.steps_ahead = overlaps, None, 0

    def step(self):
        self.cache.advance(0)
        if batch := self.ahead or self.scheduler.plan():
            self.ahead = self.scheduler.plan_ahead(batch) if self.overlaps else None
            self.steps_ahead += self.ahead is not None
            tokens = tokens_by_job(self.scheduler, batch)
            apply(self.scheduler, batch, constant_result(batch.step))
            return tokens
        return Counter()

    def run(self, steps):
        """The tokens that each job computed in them."""
        return sum((self.step() for _ in range(steps)), Counter())

    def steps_until(self, *jobs, meanwhile=lambda: None):
        """Not counting the step that had been planned already."""
        steps = -(self.ahead is not None)
        while not all(job.done for job in jobs):
            steps += 1
            assert steps < 20_000, "the jobs never finished"
            meanwhile()
            self.step()
        assert [job.error for job in jobs] == [None] * len(jobs)
        return steps

    def neighbour(self, policy=QUIET):
        return self.submit(words(5, 900_000), ANSWER, cache=policy)

    def keep_asking(self, policy, at_once=1):
        """A function that tops the tenant's open requests up."""
        jobs = []

        def ask():
            jobs[:] = [job for job in jobs if not job.done]
            if len(jobs) < at_once:
                jobs.append(self.neighbour(policy))

        return ask

    def seats(self):
        return Counter(job.policy.tenant for job in self.scheduler.running for _ in range(job.width))


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def replica(request):
    return lambda **settings: Replica(request.param, **settings)


def choices(rig, count, policy=HOG, prompt=8, max_tokens=3000):
    return [rig.submit(words(prompt), max_tokens, cache=policy, family=policy.tenant) for _ in range(count)]


@given(st.integers(0, 200), st.lists(st.integers(0, 60), max_size=8))
def test_max_min_spends_all_it_can_and_leaves_nobody_short_who_has_less_than_another(total, wants):
    parts = max_min(total, wants)
    assert sum(parts) == min(total, sum(wants))
    assert all(part == want or max(parts) - 1 <= part < want for part, want in zip(parts, wants, strict=True))


def test_a_neighbour_takes_the_youngest_seat_at_once_and_gives_it_back(replica):
    rig = replica()
    hog = choices(rig, 8)
    rig.run(5)
    neighbour = rig.neighbour()
    rig.run(3)
    assert rig.scheduler.preempted == hog[-1:]
    assert rig.steps_until(neighbour) <= ANSWER - 2
    rig.run(2)
    assert (rig.seats(), rig.scheduler.counters["preemptions"]) == ({"hog": 8}, 1)


def test_seats_settle_at_even_shares_and_what_one_does_not_want_is_lent(replica):
    rig = replica(batch=9)
    for name, count in ("a", 9), ("b", 9), ("c", 1):
        choices(rig, count, CachePolicy(tenant=name))
        rig.run(20)
    assert rig.seats() == {"a": 4, "b": 4, "c": 1}
    preemptions = rig.scheduler.counters["preemptions"]
    rig.run(10 * TURN_STEPS)
    assert rig.scheduler.counters["preemptions"] == preemptions


def test_an_odd_seat_does_not_go_back_and_forth(replica):
    rig = replica(batch=5)
    choices(rig, 5), choices(rig, 5, QUIET)
    rig.run(10 * TURN_STEPS)
    assert (sorted(rig.seats().values()), rig.scheduler.counters["preemptions"]) == ([2, 3], 0)


ITEMS = [words(8, n) for n in range(1200)]
HOGS = {
    "one seat": ({"batch": 1}, lambda rig: choices(rig, 1, max_tokens=400)[0]),
    "beams": ({}, lambda rig: rig.submit(BeamRequest(words(8), 400, 8, cache=HOG))),
    "packed scoring": ({"batch": 1}, lambda rig: rig.submit(ScoreRequest(words(8), ITEMS, [1], cache=HOG))),
    "forked scoring": (
        {"batch": 1, "groups": [FULL, WindowGroup("window", 8, 8)]},
        lambda rig: rig.submit(ScoreRequest(words(8), ITEMS, [1], cache=HOG)),
    ),
}


@pytest.mark.parametrize("kind", HOGS)
def test_one_job_with_all_the_seats_takes_turns_and_loses_no_work(replica, kind):
    settings, start = HOGS[kind]
    alone = replica(**settings)
    alone.steps_until(start(alone))

    rig = replica(**settings)
    hog, waits = start(rig), []
    rig.run(2 * TURN_STEPS)
    while not hog.done:
        waits.append(rig.steps_until(rig.neighbour()))
    assert len(waits) > 3 and waits[0] == ANSWER and max(waits) <= TURN_STEPS + RETRY + ANSWER
    neighbours = 4 + len(waits) * ANSWER  # All but the first find their prompt cached.
    assert (hog.error, rig.computed) == (None, alone.computed + neighbours)


def test_a_wide_beam_search_also_yields_to_a_tenant_that_has_one_seat(replica):
    rig = replica()
    rig.submit(BeamRequest(words(8), 900, 7, cache=HOG)), choices(rig, 1, QUIET)
    rig.run(2 * TURN_STEPS)
    assert rig.steps_until(rig.neighbour()) == ANSWER


def test_a_wide_beam_search_starts_among_tenants_that_never_all_stop(replica):
    rig = replica()
    askers = [rig.keep_asking(CachePolicy(tenant=name)) for name in "abc"]
    for ask in askers:  # Out of step with each other, so that one is always at the start of its turn.
        ask()
        rig.run(7)
    beams = rig.submit(BeamRequest(words(8), 10, 8, cache=HOG))
    assert rig.steps_until(beams, meanwhile=lambda: [ask() for ask in askers]) <= TURN_STEPS + RETRY + 10


def test_more_tenants_than_seats_rotate_a_turn_at_a_time(replica):
    rig = replica(batch=2)
    jobs = [choices(rig, 2, CachePolicy(tenant=name))[0] for name in "abcde"]
    turn, rounds = TURN_STEPS + RETRY, 6
    for _ in range(rounds):
        tokens = rig.run(3 * turn)
        assert all(tokens[job] >= TURN_STEPS - 2 for job in jobs)
    assert rig.scheduler.counters["preemptions"] <= 2 * rounds * 3 * turn / TURN_STEPS


def test_a_long_line_does_not_hide_another_tenant(replica):
    rig = replica(queue=3000)
    choices(rig, 1100, prompt=300)
    rig.run(2)
    assert rig.steps_until(rig.neighbour()) == ANSWER


def test_a_prompt_beyond_the_limit_on_starting_keeps_its_pages_beside_a_neighbour(replica):
    rig = replica(budget=16, max_gpu_total_bytes=1000 * SLOT)
    rig.submit(words(3900), cache=HOG)
    rig.run(2)
    assert rig.steps_until(rig.neighbour()) == ANSWER
    assert not rig.scheduler.counters["preemptions"]


@pytest.mark.parametrize("host_cache_size", [0, 100 * SLOT])
def test_a_prompt_that_has_reserved_the_whole_pool_yields_it_and_goes_on(replica, host_cache_size):
    rig = replica(budget=16, max_gpu_total_bytes=1000 * SLOT, host_cache_size=host_cache_size)
    hog = rig.submit(words(3998), cache=HOG)
    rig.run(2 * TURN_STEPS)
    assert rig.steps_until(rig.neighbour()) <= ANSWER + 5
    rig.steps_until(hog, meanwhile=rig.keep_asking(QUIET))
    assert rig.scheduler.counters["preemptions"] < 3998 / 16 / TURN_STEPS * 3


def test_a_prompt_that_loses_all_its_work_with_the_pool_still_finishes(replica):
    rig = replica(budget=16, max_gpu_total_bytes=1000 * SLOT)
    hog = rig.submit(words(3998), cache=CachePolicy(tenant="hog", store=False))
    assert rig.steps_until(hog, meanwhile=rig.keep_asking(QUIET)) < 2000
    assert rig.scheduler.counters["recomputes"] > 1


def test_many_sequences_that_fill_the_pool_and_wait_for_it_do_not_hold_up_a_neighbour(replica):
    rig = replica(seq_len=400, batch=16, max_gpu_total_bytes=100 * SLOT)
    for number in range(12):
        rig.submit(words(40, 100 * number), 360, cache=HOG)
    rig.run(40)
    assert rig.scheduler.preempted and rig.scheduler.waiting
    assert max(rig.steps_until(rig.neighbour()) for _ in range(5)) <= ANSWER + 5


def test_a_job_that_needs_the_whole_pool_holds_up_nobody_and_starts_in_the_end(replica):
    rig = replica(seq_len=400, max_gpu_total_bytes=100 * SLOT)
    choices(rig, 1, CachePolicy(tenant="third"), max_tokens=300)
    rig.step()
    large = rig.submit(words(398), cache=HOG)
    assert rig.steps_until(rig.neighbour()) == ANSWER
    assert rig.steps_until(large, meanwhile=rig.keep_asking(QUIET, at_once=3)) <= 2 * TURN_STEPS


def test_two_long_sequences_that_cannot_share_the_pool_do_not_swap_every_turn(replica):
    rig = replica(budget=512, seq_len=16_000, max_gpu_total_bytes=4000 * SLOT, host_cache_size=8000 * SLOT)
    jobs = [rig.submit(words(12_000), 400, cache=policy) for policy in (HOG, QUIET)]
    rig.steps_until(*jobs)
    assert 2 <= rig.scheduler.counters["preemptions"] <= 4


def test_two_that_must_compute_again_what_they_swap_swap_less_often_still(replica):
    rig = replica(budget=512, seq_len=10_000, max_gpu_total_bytes=2500 * SLOT)
    rig.steps_until(*(rig.submit(words(8000), 1000, cache=policy) for policy in (HOG, QUIET)))
    assert rig.scheduler.counters["recomputes"] and rig.computed < 2 * (2 * 9000)


def test_many_long_sequences_decode_a_few_at_a_time_only_beside_another_tenant(replica):
    rig = replica(budget=64, context_per_cost=100)
    hog = choices(rig, 7, prompt=2100, max_tokens=500)
    rig.run(40)
    assert rig.run(1) == dict.fromkeys(hog, 1)
    neighbour = rig.neighbour()
    rig.run(2)
    tokens = rig.run(14)
    assert (tokens[neighbour], tokens.total()) == (14, 14 + 14 * (63 // 21))
    assert min(tokens[job] for job in hog) >= 4


def test_tenants_split_a_step_evenly_however_many_prompts_each_has(replica):
    rig = replica(budget=64)
    hog = [rig.submit(words(size, 100 * size), cache=HOG) for size in (3000, 400)]
    other = rig.submit(words(3000), cache=QUIET)
    tokens = rig.run(10)
    assert [tokens[job] for job in (*hog, other)] == [160, 160, 320]
    assert rig.steps_ahead == 10 * rig.overlaps


def test_decoding_comes_before_prompts_and_the_rest_of_the_step_is_lent(replica):
    rig = replica(budget=32, batch=16)
    streams = choices(rig, 12, QUIET)
    rig.run(5)
    prompts = [rig.submit(words(3000), cache=CachePolicy(tenant=name)) for name in "abcd"]
    rig.run(2)
    tokens = rig.run(10)
    assert [tokens[job] for job in (*streams, *prompts)] == [10] * 12 + [50] * 4


@pytest.mark.parametrize("budget", [1, 4])
def test_decoding_that_could_take_the_whole_budget_shares_it_too(replica, budget):
    rig = replica(budget=budget)
    choices(rig, 7)
    rig.run(40)
    assert rig.steps_until(rig.neighbour()) <= 2 * (5 + ANSWER)


@pytest.mark.parametrize("scoring", [False, True])
def test_a_short_request_passes_its_own_tenants_long_ones_which_keep_their_order(replica, scoring):
    rig = replica()
    long = [
        rig.submit(ScoreRequest([n], ITEMS[:400], [1]) if scoring else words(3000, 5000 * n))
        for n in range(3)
    ]
    rig.run(2)
    assert rig.steps_until(rig.neighbour(CachePolicy())) == ANSWER
    rig.steps_until(long[0])
    assert long[2].progress <= long[1].progress < 500  # They get only what the first leaves of a step.


def test_a_long_prompt_that_is_cached_counts_as_short(replica):
    rig = replica()
    rig.steps_until(rig.submit(words(3000)))
    rig.submit(words(3000, 5000))
    rig.run(2)
    assert rig.steps_until(rig.submit(words(3010), ANSWER)) == ANSWER


def test_a_short_request_passes_a_long_one_that_waits_for_the_room_of_another(replica):
    rig = replica(budget=16, max_gpu_total_bytes=1000 * SLOT)
    rig.submit(words(1000)), rig.submit(words(3900, 5000))
    rig.run(2)
    assert rig.steps_until(rig.neighbour(CachePolicy())) == ANSWER


def test_a_long_prompt_keeps_half_of_each_step_under_a_flood_of_short_ones(replica):
    rig = replica(queue=300)
    long = rig.submit(words(3000))
    for number in range(299):
        rig.submit(words(30, 5000 + 30 * number), 1)
    assert rig.run(20)[long] >= 20 * (64 - 7) // 2


def test_like_sized_prompts_of_one_tenant_are_computed_one_after_another(replica):
    rig = replica()
    jobs = [rig.submit(words(size, 1000 * n), 1) for n, size in enumerate((192, 128, 192))]
    assert [rig.run(1) for _ in range(8)] == [{jobs[n]: 64} for n in (0, 0, 0, 1, 1, 2, 2, 2)]


@pytest.mark.parametrize("policy", [QUIET, HOG], ids=["another tenant", "the same tenant"])
def test_a_chunk_deep_in_a_prompt_shrinks_only_while_a_short_request_is_there(replica, policy):
    rig = replica(budget=512, seq_len=100_000, max_gpu_total_bytes=30_000 * SLOT)
    long = rig.submit(words(99_000), cache=HOG)
    assert rig.run(160)[long] == 160 * 512
    neighbour = rig.neighbour(policy)
    rig.run(2)
    assert rig.run(10) == {long: 10 * 32, neighbour: 10}
    rig.steps_until(neighbour)
    rig.run(2)
    assert rig.run(1)[long] == 512


def test_a_prompt_whose_least_chunk_is_beyond_its_share_sits_out_steps_unless_all_would(replica):
    rig = replica(budget=64, context_per_cost=256)
    long = rig.submit(words(3900), cache=HOG)
    rig.run(33)
    neighbour = rig.neighbour()
    rig.run(2)
    steps = [rig.run(1) for _ in range(16)]
    assert [step[neighbour] for step in steps] == [1] * 16
    assert sorted(step[long] for step in steps) == [0] * 12 + [32] * 4
    assert rig.steps_ahead == (33 + 2 + 16) * rig.overlaps
    rig.submit(words(3900), cache=QUIET)
    while not long.done:
        assert rig.step()


def test_a_large_model_counts_its_attention_at_a_far_longer_context_than_a_small_one():
    def context(weight_bytes, token_bytes):
        return context_per_cost(
            weight_bytes, plan_memory([LayerGroup("full", 16 * token_bytes)], KvCacheConfig())
        )

    # Llama 3.1 8B takes two operations for each weight, and 4 * 4,096 * 32 for each token of context.
    assert context(2 * 8 * 10**9, 131_072) == 2 * 8 * 10**9 // (4 * 4096 * 32)
    assert context(400_000, 512) == 512


def test_many_forks_of_a_long_prompt_start_a_few_in_each_step(replica):
    rig = replica(budget=8192, batch=12, seq_len=30_000, max_gpu_total_bytes=30_000 * SLOT)
    rig.steps_until(rig.submit(words(25_000), cache=HOG))
    choices(rig, 12, prompt=25_000)
    assert all(len(rig.step()) <= most for most in (3, 6, 9))
    rig.run(9)
    assert rig.seats() == {"hog": 12}


def test_priority_orders_a_tenants_own_line_and_moves_no_other_tenant(replica):
    def starts(priorities):
        rig, order = replica(batch=1), {}
        jobs = [rig.submit(words(5, 100 * n), 3, cache=HOG, priority=p) for n, p in enumerate(priorities)]
        jobs.append(rig.submit(words(5, 900), 3, cache=QUIET, priority=9))
        while not all(job.done for job in jobs):
            order |= rig.step()
        return [jobs.index(job) for job in order]

    assert starts([0, 0, 0, 0]) == [0, 4, 1, 2, 3]
    assert starts([5, -1, 0, -1]) == [1, 4, 3, 2, 0]
