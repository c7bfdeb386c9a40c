"""The sampler that runs on a GPU, against the one that runs on the host."""

import math
import random

import pytest
import torch

from actors.requests import Sampling
from actors.step import SampleSpec
from actors.worker.device_sampling import DeviceDraws
from actors.worker.sampling import draw_tokens
from tests.model.backends import GPU

VOCAB_SIZE = 301


def random_draw(rng):
    def sometimes(usual, *others):
        return rng.choice(others) if rng.random() < 0.3 else usual

    sampling = Sampling(
        temperature=rng.choice([0, 0.5, 1, 1, 2, 5e-324, 1e308]),
        top_k=sometimes(0, 1, 2, 40, VOCAB_SIZE, 10**6),
        top_p=sometimes(1, 0, 0.31, 0.9),
        min_p=sometimes(0, 0.05, 1),
        repetition_penalty=sometimes(1, 0.5, 1.7, 5e-324, 1e308),
        presence_penalty=sometimes(0, -2, 1.5),
        frequency_penalty=sometimes(0, -1, 0.7),
        logit_bias=sometimes({}, {7: 4.0, 300: 5.0}, {0: -100}),
        seed=rng.choice([0, 2**64 - 1, rng.getrandbits(64)]),
    )
    history = rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 200))
    banned = frozenset(sometimes([], range(0, 400, 2), range(VOCAB_SIZE)))
    allowed = sometimes(None, rng.randbytes(40), rng.randbytes(9), bytes(38))
    return SampleSpec(
        sampling, history, rng.randint(1, len(history)), banned, sometimes(None, 0, 3, 999), allowed
    )


def on_device(logits, draws, device):
    drawn = DeviceDraws(logits.to(device), draws)
    assert drawn.tokens.min() >= 0 and drawn.tokens.max() < VOCAB_SIZE  # This also waits for the results.
    return drawn.results()


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_it_draws_the_hosts_tokens_in_any_batch(device):
    rng = random.Random(0)
    draws = [random_draw(rng) for _ in range(600)]
    logits = 2 * torch.randn(len(draws), VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    logits[::3] = logits[::3].round()  # Ties, at the top and at every cut-off.
    for row, value in enumerate([math.nan, math.inf, -math.inf] * 4):
        logits[row, 5] = value
    wanted, results = draw_tokens(logits, draws), on_device(logits, draws, device)
    assert [(each.token, each.error) for each in results] == [(each.token, each.error) for each in wanted]
    assert len({each.error for each in wanted}) == 3

    for result, expected in zip(results, wanted, strict=True):
        assert (result.logprob is None) == (expected.logprob is None)
        if expected.logprob:
            assert result.logprob[:2] == pytest.approx(expected.logprob[:2], abs=1e-5)
            values = [[value for _, value in each.logprob.top] for each in (result, expected)]
            assert values[0] == pytest.approx(values[1], abs=1e-5)
    for row in range(0, len(draws), 7):
        assert on_device(logits[row : row + 1], [draws[row]], device)[0].token == wanted[row].token
