"""Token choice against transformers' logits processors, and its independence from everything else."""

import math
from collections import Counter

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from actors.requests import Sampling
from actors.step import ALL_BANNED, NOT_FINITE, SampleSpec
from actors.worker.sampling import draw_tokens

LOGITS = torch.tensor([0.3, 2.0, -1.0, 1.5, 0.0, 1.1, -0.4, 0.7])


def draw(history=(), prompt_tokens=0, banned=(), **sampling):
    return SampleSpec(Sampling(**sampling), history, prompt_tokens, frozenset(banned))


def token(logits=LOGITS, **settings):
    return draw_tokens(logits.numpy()[None], [draw(**settings)])[0]


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({}, []),
        ({"temperature": 0.5}, [TemperatureLogitsWarper(0.5)]),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"top_k": 1000}, []),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"min_p": 0.3}, [MinPLogitsWarper(0.3)]),
        ({"repetition_penalty": 2.0}, [RepetitionPenaltyLogitsProcessor(2.0)]),
        (
            {"temperature": 2.0, "top_k": 6, "top_p": 0.8, "min_p": 0.1},
            [TemperatureLogitsWarper(2.0), TopKLogitsWarper(6), TopPLogitsWarper(0.8), MinPLogitsWarper(0.1)],
        ),
    ],
)
def test_draws_follow_the_distribution_of_transformers(settings, processors):
    history, count, scores = [1, 2, 1], 2000, LOGITS.unsqueeze(0)
    for processor in processors:
        scores = processor(torch.tensor([history]), scores)
    drawn = Counter(token(history=history, prompt_tokens=2, seed=seed, **settings) for seed in range(count))
    for candidate, chance in enumerate(scores.softmax(1)[0].tolist()):
        assert abs(drawn[candidate] - count * chance) <= 4 * math.sqrt(count * chance * (1 - chance))


def test_seeds_and_positions_give_unrelated_draws():
    flat = torch.zeros(1000)
    grid = [
        token(flat, seed=seed, history=[0] * position)
        for seed in (0, 1, 2, 2**64 - 1)
        for position in range(25)
    ]
    assert len(set(grid)) > 88  # 95 are expected of 100 independent draws.


def test_a_draw_ignores_its_batch_and_the_global_generator():
    torch.manual_seed(0)
    logits, draws = torch.randn(20, 500).numpy(), [draw(seed=seed, top_p=0.9) for seed in range(20)]
    together = draw_tokens(logits, draws).tolist()
    torch.manual_seed(1)
    assert together == [draw_tokens(row[None], [one])[0] for row, one in zip(logits, draws, strict=True)]


def test_a_seed_gives_the_same_tokens_on_every_machine():
    assert [token(torch.zeros(1000), seed=7, history=[0] * position) for position in range(4)] == [
        297,
        860,
        822,
        995,
    ]


def test_rounding_errors_in_the_logits_change_no_draw():
    torch.manual_seed(0)
    logits = torch.randn(20000)
    rounded = logits + 1e-4 * torch.randn(20000)
    assert all(token(logits, seed=seed) == token(rounded, seed=seed) for seed in range(50))


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, 1),
        ({"banned": [1, 3, 10**6]}, 5),
        ({"logit_bias": {2: 3.5}}, 2),
        ({"logit_bias": {1: -100}}, 3),
        ({"logit_bias": {2: 100}, "banned": [2]}, 1),
        ({"history": [1], "prompt_tokens": 1, "repetition_penalty": 1.5}, 3),
        ({"history": [1], "prompt_tokens": 1, "presence_penalty": 2, "frequency_penalty": 2}, 1),
        ({"history": [1], "presence_penalty": 0.6}, 3),
        ({"history": [1, 1], "presence_penalty": 0.3}, 1),
        ({"history": [1, 1], "frequency_penalty": 0.3}, 3),
        ({"history": [7], "presence_penalty": -2}, 7),
    ],
)
def test_bans_biases_and_penalties(settings, wanted):
    assert token(temperature=0, **settings) == wanted


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 5e-324},
        {"top_p": 0.0},
        {"top_k": 1},
        {"min_p": 1.0},
        {"history": [1], "repetition_penalty": 5e-324},
        {"temperature": 1e308, "banned": {0, 2, 3, 4, 5, 6, 7}},
        {"top_k": 5, "top_p": 0.99, "banned": {0, 2, 3, 4, 5, 6, 7}},
    ],
)
def test_extreme_settings_leave_one_token(settings):
    assert {token(seed=seed, **settings) for seed in range(20)} == {1}


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_row_that_cannot_be_drawn_from_fails_alone(value):
    logits = LOGITS.repeat(4, 1)
    logits[:2, 4] = value
    draws = [draw(temperature=0), draw(), draw(banned=range(8)), draw(temperature=0)]
    assert draw_tokens(logits.numpy(), draws).tolist() == [NOT_FINITE, NOT_FINITE, ALL_BANNED, 1]
