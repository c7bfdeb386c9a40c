"""Adaptive eviction against LRU, on traffic of shapes that have nothing in common."""

import random

import pytest

from kvcache import Chain
from kvcache.eviction.adaptive import ReuseModel
from kvcache.eviction.hazard import Hazards
from tests.sim.cluster_parts import BLOCK, chain_of, compute, new_cache, retained
from tests.unit.replay.traces import agents, chats, documents, fashions, recency


def serve(cache, trace):
    """Returns the hit rate."""
    hits = blocks = 0
    for moment, ids in trace:
        cache.advance(moment)
        chain = chain_of(each for each in ids for _ in range(BLOCK))
        hits, blocks = hits + len(cache.lookup(chain.keys)), blocks + len(ids)
        compute(cache, chain).release()
    return hits / blocks


@pytest.mark.parametrize(
    ("shape", "least_gain"),
    [(chats, 0.05), (documents, 0.02), (agents, -0.02), (fashions, -0.02), (recency, -0.02)],
)
def test_it_gains_where_history_tells_and_loses_little_where_it_does_not(shape, least_gain, monkeypatch):
    monkeypatch.setattr(
        "kvcache.eviction.adaptive._LANDMARK_TOKENS", BLOCK
    )  # As with a trace's large blocks.
    adaptive, lru = (serve(new_cache("", 250, eviction=each), shape(700)) for each in ("adaptive", "lru"))
    assert lru > 0.1
    assert adaptive - lru > least_gain


def test_with_no_history_it_evicts_as_lru_does():
    rng, ids = random.Random(0), iter(range(10_000))
    trace = [(second, [next(ids) for _ in range(rng.randint(1, 9))]) for second in range(150)]
    caches = [new_cache("", 40, eviction=each) for each in ("adaptive", "lru")]
    for cache in caches:
        serve(cache, trace)
    assert caches[0].events(0) == caches[1].events(0)


def test_priority_still_comes_first():
    cache, kept = new_cache("", 60, eviction="adaptive"), chain_of([99_999] * 20)
    compute(cache, kept, retained(36)).release()
    serve(cache, chats(200))
    assert len(cache.lookup(kept.keys)) == 5


def test_a_page_is_worth_most_just_before_its_kind_returns_and_nothing_after():
    hazards = Hazards((1, 1, 2))
    for kind, returning in enumerate([90, 10]):
        hazards.add_returns(kind, returning, 100)
        hazards.add_wait(kind, returning, 0, 100)
        hazards.add_wait(kind, 100 - returning, 0, 1000)
    hazards.refit(prior_blocks=1, keep=1)
    assert hazards.value(0, 95) > hazards.value(0, 1) > hazards.value(1, 1) > hazards.value(0, 200) == 0
    assert hazards.value(0, 1) == pytest.approx(0.9 / 100, rel=0.2)


def test_small_blocks_are_sampled_and_the_record_is_bounded(monkeypatch):
    monkeypatch.setattr("kvcache.eviction.adaptive._LEAST_LANDMARKS", 100)
    model, sizes = ReuseModel(slots=10, tokens_per_block=16), []
    for number in range(50):
        model.release(Chain(bytes([number]), 16, [0] * 1024).keys, 0, number, number)
        sizes.append(len(model))
    assert (sizes[0], max(sizes)) == (8, 100)


def test_a_conversation_takes_its_history_to_a_peer_and_the_copy_left_behind_goes_first():
    source, target = new_cache("a", 10), new_cache("b")
    older, turns = chain_of([7] * 16), [chain_of(range(BLOCK * blocks)) for blocks in (1, 2, 3, 4)]
    for chain in (older, *turns[:3]):
        compute(source, chain).release()
    export = source.export_pages(turns[2].keys)
    source.advance(0)
    target.import_pages(export.result, urgent=True)
    target.advance(0)
    compute(target, turns[3]).release()
    onward = target.export_pages(turns[3].keys)
    target.advance(0)
    assert (export.result.turns, onward.result.turns) == (2, 3)

    compute(source, chain_of([8] * 24)).release()
    assert (len(source.lookup(older.keys)), len(source.lookup(turns[2].keys))) == (4, 0)
