"""Every backend gives transformers' logits, however the steps are cut and wherever the pages lie."""

from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

from actors.requests import Sampling
from actors.step import PageCopy, SampleSpec, Span, Targets
from tests.model.backends import BACKENDS, REAL_TOLERANCE, TINY_TOLERANCE, assert_within, harness_on
from tests.model.checkpoints import REAL_MODEL, reference_greedy, reference_logits, tiny_llama
from tests.model.harness import logprobs_of, random_tokens

GREEDY = Sampling(temperature=0)
SHORT = {"original_max_position_embeddings": 64}
VARIANTS = {
    "biases": {"attention_bias": True, "mlp_bias": True},
    "tied head": {"tie_word_embeddings": True},
    "bfloat16 shards": {"dtype": torch.bfloat16, "max_shard_size": "100KB"},
    "float16": {"dtype": torch.float16},
    "no grouped queries": {"num_key_value_heads": 4},
    "seven queries to a key": {"hidden_size": 70, "num_attention_heads": 7, "num_key_value_heads": 1},
    "odd sizes": {"hidden_size": 52, "intermediate_size": 1571, "head_dim": 128},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    "dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    "yarn": {"rope_parameters": {"rope_type": "yarn", "factor": 32.0, **SHORT}},
    "proportional": {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.5}},
    "llama3": {
        "rope_parameters": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **SHORT,
        }
    },
    "longrope": {
        "rope_parameters": {
            "rope_type": "longrope",
            "short_factor": [1.5] * 32,
            "long_factor": [9.0] * 32,
            **SHORT,
        }
    },
}


def expected(model, tokens):
    return reference_logits(model, tokens).log_softmax(1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request, tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("variant"), **VARIANTS[request.param])


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def harness(backend, model):
    with harness_on(backend, model) as harness:
        yield harness


@pytest.fixture
def check(backend):
    return partial(assert_within, tolerance=TINY_TOLERANCE[backend])


def test_variants_of_the_architecture(variant, backend, check):
    tokens = random_tokens(64)
    with harness_on(backend, variant, max_seq_len=64) as harness:
        check(harness.logprobs(tokens, [40, 1, 23]), expected(variant, tokens))


@pytest.mark.parametrize("tokens_per_block", [1, 5, 16])
def test_chunks_that_end_anywhere_in_a_block(model, backend, check, tokens_per_block):
    chunks = [1, 14, 1, 1, 15, 16, 2, 31]
    tokens = random_tokens(sum(chunks))
    with harness_on(backend, model, tokens_per_block=tokens_per_block) as harness:
        check(harness.logprobs(tokens, chunks), expected(model, tokens))


def test_a_step_longer_than_any_before(harness, model, check):
    for tokens in random_tokens(3), random_tokens(700), random_tokens(5):
        check(harness.logprobs(tokens), expected(model, tokens))


def test_prefills_and_decodes_share_a_step_and_keep_their_order(harness, model, check):
    cuts = [(0, 33), (16, 17), (7, 40), (31, 32), (0, 1), (20, 22)]
    prompts = [random_tokens(end, seed) for seed, (_, end) in enumerate(cuts)]
    spans = []
    for prompt, (start, _) in zip(prompts, cuts, strict=True):
        tables = harness.tables(len(prompt) + 40)
        if start:
            harness.run(Span(prompt[:start], 0, tables))
        spans.append(harness.span(prompt[start:], start, tables))
    for result, prompt, span in zip(harness.run(*spans), prompts, spans, strict=True):
        check(logprobs_of(result), expected(model, prompt)[span.start :])


def test_a_copied_page_branches_inside_a_block(harness, model, check):
    first = random_tokens(30)
    second = first[:21] + random_tokens(6, seed=1)
    (table,), ((own,),) = harness.tables(31), harness.tables(1)
    harness.run(Span(first, 0, [table]))
    branch, trunk = harness.run(
        harness.span(second[21:], 21, [[table[0], own]]),
        harness.span([9], 30, [table]),
        copies=[PageCopy(0, table[1], own)],
    )
    check(logprobs_of(branch), expected(model, second)[21:])
    check(logprobs_of(trunk), expected(model, [*first, 9])[30:])


def test_a_step_writes_only_its_own_tokens(harness):
    (table,) = harness.tables(64)
    harness.run(Span(random_tokens(20), 0, [table]))
    shape = harness.runner.layout.architecture.groups.attention[0].page_shape(16)
    written = harness.pools[0].view(harness.runner.layout.dtype).view(-1, *shape).isfinite().cpu()
    wanted = torch.zeros_like(written)
    wanted[table[0]] = wanted[table[1], :, :, :4] = True
    assert torch.equal(written, wanted)


def test_prompt_logprobs_are_read_in_bounded_chunks(model, backend, check, monkeypatch):
    tokens = random_tokens(30)
    wanted = expected(model, tokens)
    monkeypatch.setattr("actors.worker.readout._LOGITS_BYTES", 7 * 4 * wanted.shape[1])
    with harness_on(backend, model) as harness:
        draw = SampleSpec(GREEDY, tokens, 30, logprobs=0)
        (result,) = harness.run(Span(tokens, 0, harness.tables(30), draw, Targets(tokens[1:], top=3)))
    read = result.target_logprobs
    assert [entry.token for entry in read] == tokens[1:]
    check(torch.tensor([entry.logprob for entry in read]), wanted[range(29), tokens[1:]])
    check(torch.tensor([[logprob for _, logprob in entry.top] for entry in read]), wanted[:29].topk(3).values)
    check(torch.tensor(result.logprob.logprob), wanted[29].max())


def test_a_damaged_page_fails_only_the_spans_that_read_it(harness, model, check):
    tokens = random_tokens(10)
    *damaged, sound = harness.run(
        Span([1], 5, harness.tables(6), draw=SampleSpec(GREEDY, [1] * 6, 6)),
        Span([1, 2], 5, harness.tables(7), targets=Targets([2, 3], top=0)),
        harness.span([1, 2], 5, harness.tables(7)),
        harness.span(tokens, 0, harness.tables(10)),
    )
    assert [(r.token, r.target_logprobs, r.scores, "not finite" in r.error) for r in damaged] == [
        (None, [], [], True)
    ] * 3
    check(logprobs_of(sound), expected(model, tokens))


@pytest.mark.parametrize(
    ("span", "message"),
    [
        (Span([10**6], 0, [[0]]), "token outside"),
        (Span([-1], 0, [[0]]), "token outside"),
        (Span([1], 0, [[128]]), "slot outside"),
        (Span([1], 16, [[0]]), "page table ends"),
        (Span([1], 2048, [[0] * 129]), "position outside"),
        (Span([], 0, [[0]]), "no tokens"),
        (Span([1], 0, [[0], [0]]), "2 page tables"),
        (Span([1], 0, [[0]], targets=Targets([10**6], 0)), "token outside"),
    ],
)
def test_a_malformed_step_never_reaches_a_kernel(model, span, message):
    with harness_on("cpu", model) as harness, pytest.raises(ValueError, match=message):
        harness.run(span)


@pytest.fixture(scope="module")
def real_answer():
    question = [{"role": "user", "content": "Why is the sea salty?"}]
    prompt = AutoTokenizer.from_pretrained(REAL_MODEL).apply_chat_template(
        question, add_generation_prompt=True, return_dict=False
    )
    return prompt, reference_greedy(REAL_MODEL, prompt, 6), expected(REAL_MODEL, prompt)


def test_real_weights(backend, real_answer):
    prompt, answer, logprobs = real_answer
    with harness_on(backend, REAL_MODEL, slots=16) as harness:
        assert_within(harness.logprobs(prompt, [17, 1, len(prompt) - 18]), logprobs, REAL_TOLERANCE[backend])
        tokens, tables, start = list(prompt), harness.tables(len(prompt) + len(answer)), 0
        for _ in answer:
            (result,) = harness.run(
                Span(tokens[start:], start, tables, SampleSpec(GREEDY, tokens, len(prompt)))
            )
            start = len(tokens)
            tokens.append(result.token)
    assert tokens[len(prompt) :] == answer
