"""Packed items score as separate runs of query + item do."""

from collections import Counter
from functools import cache

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from actors.backends.batch import ForwardBatch
from actors.backends.cuda import attention as cuda_attention
from actors.backends.cuda import backend as cuda_backend
from actors.backends.groups import AttentionSpec, GroupSpecs
from actors.step import Labels, Packing, Span
from tests.model.backends import BACKENDS, TINY_TOLERANCE, assert_within, harness_on
from tests.model.checkpoints import reference_logits, tiny_llama
from tests.model.harness import logprobs_of, random_tokens

LABELS = [7, 200, 31, 7]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("tiny"), max_position_embeddings=128)


def packed_spans(query, items, tables, start, chunk, apply_softmax):
    tokens = query + [token for item in items for token in item]
    positions = [position for item in items for position in range(1, len(item) + 1)]
    last_offsets = (len(query) - 1 + torch.tensor([len(item) for item in items]).cumsum(0)).tolist()
    for first in range(start, len(tokens), chunk):
        end = min(first + chunk, len(tokens))
        rows = [offset - first for offset in last_offsets if first <= offset < end]
        packing = Packing(len(query), positions[: max(0, end - len(query))])
        yield Span(
            tokens[first:end], first, tables, labels=Labels(rows, LABELS, apply_softmax), packing=packing
        )


@cache  # Every backend is given the same examples.
def last_logits(model, tokens):
    return reference_logits(model, tokens)[-1]


def separate_scores(model, query, items, apply_softmax):
    logits = torch.stack([last_logits(model, (*query, *item)) for item in items])
    return logits[:, LABELS].log_softmax(1) if apply_softmax else logits.log_softmax(1)[:, LABELS]


@pytest.mark.parametrize("backend", BACKENDS)
def test_packed_scores_equal_separate_runs(model, backend):
    @settings(max_examples=20, derandomize=True, deadline=None, database=None)
    @given(
        query_tokens=st.integers(0, 50),
        item_tokens=st.lists(st.integers(1, 25), min_size=1, max_size=8),
        cached_share=st.sampled_from([0, 0.5, 1]),
        chunk=st.integers(1, 100),
        apply_softmax=st.booleans(),
    )
    @example(query_tokens=0, item_tokens=[1, 3, 1], cached_share=0, chunk=1, apply_softmax=False)
    @example(query_tokens=100, item_tokens=[28] * 12, cached_share=0, chunk=999, apply_softmax=True)
    def scores_match(query_tokens, item_tokens, cached_share, chunk, apply_softmax):
        query = random_tokens(query_tokens)
        items = [random_tokens(count, seed) for seed, count in enumerate(item_tokens, 1)]
        harness.clear()
        tables = harness.tables(query_tokens + sum(item_tokens))
        if cached := int(query_tokens * cached_share):
            harness.run(Span(query[:cached], 0, tables))
        results = [
            harness.run(span)[0] for span in packed_spans(query, items, tables, cached, chunk, apply_softmax)
        ]
        scores = torch.tensor([row for result in results for row in result.scores])
        assert_within(
            scores.log(), separate_scores(model, query, items, apply_softmax), TINY_TOLERANCE[backend]
        )

    with harness_on(backend, model) as harness:
        scores_match()


def mixed_step(harness):
    """Two packed requests of different shapes, between a prefill and a decode."""
    jobs = [
        (random_tokens(20), [random_tokens(3, 1), random_tokens(9, 2)]),
        (random_tokens(5, 3), [random_tokens(count, count) for count in (2, 4, 20)]),
    ]
    first, second = (next(packed_spans(*job, harness.tables(40), 0, 99, True)) for job in jobs)
    return jobs, [
        first,
        harness.span(random_tokens(9), 0, harness.tables(9)),
        second,
        harness.span([4], 0, harness.tables(1)),
    ]


@pytest.mark.parametrize("backend", BACKENDS)
def test_packed_requests_share_a_step_with_generation(model, backend):
    with harness_on(backend, model) as harness:
        jobs, spans = mixed_step(harness)
        results = harness.run(*spans)
    for result, job in zip(results[::2], jobs, strict=True):
        assert_within(logprobs_of(result), separate_scores(model, *job, True), TINY_TOLERANCE[backend])
    for result, span in zip(results[1::2], spans[1::2], strict=True):
        assert_within(
            logprobs_of(result), reference_logits(model, span.tokens).log_softmax(1), TINY_TOLERANCE[backend]
        )


def test_positions_and_masks_are_built_once_for_all_layers(tmp_path, monkeypatch):
    built = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: built.update([name]) or original(*args))

    for layers in 1, 5:
        with harness_on(
            "emulated-cuda", tiny_llama(tmp_path / str(layers), num_hidden_layers=layers)
        ) as harness:
            harness.kernel_calls.clear()
            count(ForwardBatch, "of")
            count(cuda_backend, "item_mask")
            count(cuda_attention, "upload")
            count(harness.runner._shard.ops, "_upload")
            harness.run(*mixed_step(harness)[1])
            # Positions, slots and places, a page table for each kind of span, and the mask's three arrays.
            assert built == {"of": 1, "item_mask": 1, "_upload": 3, "upload": 6}
            assert harness.kernel_calls == {
                "plan": 3,
                "run": 3 * layers,
                "multi-item run": layers,
                "wait for event": 2,  # The last plan's copies, and the results.
            }
            monkeypatch.undo()
            built.clear()


@pytest.mark.parametrize(("apply_softmax", "columns"), [(True, len(LABELS)), (False, 300)])
def test_only_the_logits_that_are_read_are_computed(tmp_path, monkeypatch, apply_softmax, columns):
    with harness_on("cpu", tiny_llama(tmp_path, vocab_size=300)) as harness:
        (span,) = packed_spans([1] * 9, [[2] * 5] * 3, harness.tables(24), 0, 99, apply_softmax)
        harness.run(span)  # From here on the layers are replayed, and only the head calls `linear`.
        products, linear = [], harness.runner._shard.ops.linear
        monkeypatch.setattr(
            harness.runner._shard.ops,
            "linear",
            lambda x, m: products.append((len(x), m.outputs)) or linear(x, m),
        )
        harness.run(span)
    assert products == [(3, columns)]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_an_item_never_reads_the_pages_of_earlier_items(model, backend):
    """So the work for an item does not grow with the number of items before it."""
    query, items = random_tokens(16), [random_tokens(8, seed) for seed in range(1, 13)]
    with harness_on(backend, model) as harness:
        (table,) = harness.tables(112)
        first, last = packed_spans(query, items, [table], 0, 80, True)
        harness.run(first)
        harness.pools[0][table[1:5]] = 0xFF
        (result,) = harness.run(last)
    assert_within(
        logprobs_of(result), separate_scores(model, query, items[8:], True), TINY_TOLERANCE[backend]
    )


@pytest.mark.parametrize("positions", [[1], [1, 2, 3], [0, 1], [1, 5]])
def test_positions_that_do_not_fit_their_span_are_refused(positions):
    groups = GroupSpecs(AttentionSpec(1, 1, 1, 2, 1.0))
    with pytest.raises(ValueError, match="packing's positions"):
        ForwardBatch.of([Span([1, 2, 3], 0, [[0]], packing=Packing(1, positions))], groups, 16)
