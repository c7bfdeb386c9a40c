"""The library against transformers in float32, on a tiny model and on the real one."""

import asyncio
import random
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

from actors import Engine, InvalidRequestError, UnavailableError
from tests.model.checkpoints import (
    REAL_MODEL,
    reference_greedy,
    reference_logits,
    tiny_llama,
    transformers_model,
)

GREEDY = {"temperature": 0, "ignore_eos": True}
LOGPROB_TOLERANCE = 1e-3


def random_tokens(count, seed):
    return random.Random(seed).choices(range(3, 256), k=count)


def assert_greedy(model, prompts, reply, count):
    """Each token is the likeliest after those before it, which one pass for each prompt can tell."""
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        predicted = reference_logits(model, prompt + choice.token_ids)[len(prompt) - 1 : -1].argmax(-1)
        assert (choice.token_ids, len(choice.token_ids)) == (predicted.tolist(), count)


def reference_scores(model, sequences, labels, apply_softmax):
    logits = torch.stack([reference_logits(model, tokens)[-1] for tokens in sequences])
    return logits[:, labels].softmax(-1) if apply_softmax else logits.softmax(-1)[:, labels]


def assert_scores(scores, expected):
    torch.testing.assert_close(torch.tensor(scores).log(), expected.log(), atol=LOGPROB_TOLERANCE, rtol=0)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def engine(tiny):
    """Its step budget cuts every longer prompt into chunks, which end inside blocks."""
    with Engine(tiny, max_num_tokens=23, max_batch_size=8, kv_cache={"max_tokens": 4096}) as running:
        yield running


@pytest.fixture(scope="module")
def real():
    with Engine(REAL_MODEL, max_num_tokens=32, max_seq_len=512, kv_cache={"max_tokens": 2048}) as running:
        yield running


def test_greedy_tokens_equal_transformers_cold_and_warm(engine, tiny):
    prompt = random_tokens(100, seed=1)
    cold, warm = (engine.generate(prompt, max_tokens=12, **GREEDY) for _ in range(2))
    assert cold.choices[0].token_ids == warm.choices[0].token_ids == reference_greedy(tiny, prompt, 12)
    assert (cold.usage.cached_tokens, warm.usage.cached_tokens) == (0, 99)


def test_a_batch_equals_its_prompts_run_alone(engine, tiny):
    prompts = [random_tokens(length, seed=length) for length in (1, 15, 16, 17, 64, 5, 90, 33, 2, 48)]
    reply = engine.generate(prompts, max_tokens=8, **GREEDY)
    assert_greedy(tiny, prompts, reply, 8)


@pytest.mark.parametrize("host_cache_size", [0, "8MiB"])
def test_preempted_sequences_give_the_same_tokens(tiny, host_cache_size):
    # All six start together in one block each, and would need 30 blocks to finish together.
    prompts = [random_tokens(10, seed) for seed in range(6)]
    cache = {"max_tokens": 16 * 16, "host_cache_size": host_cache_size}
    with Engine(tiny, max_seq_len=96, max_batch_size=6, kv_cache=cache) as small:
        reply = small.generate(prompts, max_tokens=70, **GREEDY)
        assert small._core.status.counters["preemptions"] > 0
    assert_greedy(tiny, prompts, reply, 70)


def test_echoed_logprobs_equal_transformers_also_when_the_prompt_is_cached(engine, tiny):
    prompt = random_tokens(40, seed=2)
    for _ in range(2):
        (choice,) = engine.generate(prompt, max_tokens=3, echo=True, logprobs=2, **GREEDY).choices
        expected = reference_logits(tiny, prompt + choice.token_ids).log_softmax(-1)[:-1]
        for row, entry in zip(expected, choice.logprobs[1:], strict=True):
            assert entry.logprob == pytest.approx(float(row[entry.token]), abs=LOGPROB_TOLERANCE)
            assert [token for token, _ in entry.top] == row.topk(2).indices.tolist()


async def test_every_way_of_calling_gives_the_same_seeded_choices(engine):
    messages, options = [{"role": "user", "content": "hi"}], {"max_tokens": 10, "seed": 5, "n": 2}
    expected = [choice.text for choice in engine.chat(messages, **options).choices]
    assert expected[0] != expected[1]
    tokens = engine.tokenize(messages)
    replies = await asyncio.gather(engine.achat(messages, **options), engine.agenerate(tokens, **options))
    assert [[choice.text for choice in reply.choices] for reply in replies] == [expected] * 2
    for chunks in (
        list(engine.stream(messages, **options)),
        [c async for c in engine.astream(tokens, **options)],
    ):
        assert ["".join(c.choice.text for c in chunks if c.choice.index == i) for i in (0, 1)] == expected
        assert [chunk.usage is not None for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


def test_salt_store_and_retention_reach_the_cache(engine):
    prompt = random_tokens(40, seed=3)
    engine.generate(prompt, max_tokens=1, cache_salt="a", cache_store=False)
    assert engine.lookup(prompt, cache_salt="a") == []
    ranges = [{"token_start": 0, "token_end": 16, "priority": 90, "duration_ms": 60_000}]
    retention = {"token_range_retention_configs": ranges}
    engine.generate(prompt, max_tokens=1, cache_salt="a", kv_cache_retention_config=retention)
    first, second = engine.lookup(prompt, cache_salt="a")
    assert (first.tier, first.priority, second.priority, second.expires_in_ms) == ("device", 90, 35, None)
    assert 0 < first.expires_in_ms <= 60_000
    assert (engine.prefetch(prompt, cache_salt="a"), engine.prefetch(prompt, cache_salt="b")) == (2, 0)
    assert engine.lookup(prompt) == []


@pytest.mark.parametrize("item_first", [False, True])
@pytest.mark.parametrize("apply_softmax", [False, True])
def test_scores_equal_separate_runs_cold_and_cached(engine, tiny, apply_softmax, item_first):
    query, labels = random_tokens(37, seed=4), [7, 200, 31]
    items = [random_tokens(length, seed=length) for length in (3, 0, 30, 1, 12)]
    sequences = [item + query if item_first else query + item for item in items]
    options = {"apply_softmax": apply_softmax, "item_first": item_first}
    cold, warm = (engine.score(query, items, labels, cache_salt=str(options), **options) for _ in range(2))
    for result in (cold, warm):
        assert_scores(result.scores, reference_scores(tiny, sequences, labels, apply_softmax))
    assert item_first or (cold.usage.cached_tokens == 0 and warm.usage.cached_tokens >= 32)


def test_a_refused_call_names_its_option_and_a_closed_engine_says_so(tiny):
    with Engine(tiny, kv_cache={"max_tokens": 4096}) as closing:
        with pytest.raises(
            InvalidRequestError, match="max_tokens: This model's maximum context length is 2048"
        ):
            closing.generate("hi", max_tokens=5000)
        assert closing.score("hi", [], [5]).scores == []
    with pytest.raises(UnavailableError):
        closing.generate("hi")


def test_the_real_model_writes_what_transformers_writes(real):
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    questions = ["What is the capital of France?", "Say 日本 and add an emoji."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt") for chat in chats
    ]
    prompts = [each["input_ids"][0].tolist() for each in inputs]
    outputs = [
        transformers_model(REAL_MODEL).generate(**each, max_new_tokens=16, do_sample=False) for each in inputs
    ]
    expected = [
        tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True)
        for prompt, output in zip(prompts, outputs, strict=True)
    ]
    cold, warm = (real.chat(chats[0], max_tokens=16, temperature=0) for _ in range(2))
    assert cold.text == warm.text == expected[0]
    assert (cold.choices[0].finish_reason, warm.usage.cached_tokens) == ("stop", len(prompts[0]) - 1)
    batch = real.generate(prompts, max_tokens=16, temperature=0, cache_salt="batch")
    assert [choice.text for choice in batch.choices] == expected


def test_the_real_model_scores_text_as_transformers_does(real):
    query, items = "The capital of", [" France is", " Italy is", ""]
    labels = real.tokenize(" Paris Rome")
    sequences = [real.tokenize(query) + real.tokenize(item) for item in items]
    assert_scores(
        real.score(query, items, labels).scores, reference_scores(REAL_MODEL, sequences, labels, False)
    )


def test_the_library_needs_no_ray_redis_or_web_framework(tiny):
    program = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['ray', 'redis', 'fastapi', 'starlette']))\n"
        "from actors import Engine\n"
        "engine = Engine(sys.argv[1], kv_cache={'max_tokens': 4096})\n"
        "print(engine.generate('hi', max_tokens=3, ignore_eos=True).usage.completion_tokens)\n"
    )
    # It also exits without closing the engine.
    done = subprocess.run([sys.executable, "-c", program, tiny], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout.strip()) == (0, "3"), done.stderr
