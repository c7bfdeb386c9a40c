"""A server's logits, against those of an `Engine` of one rank."""

import time

import pytest
import torch

from tests.model.backends import assert_within
from tests.model.checkpoints import VOCAB_SIZE
from tests.server.client import BLOCK, Answer, prompt, retained

TOLERANCE = 1e-4  # In the logprob of any token of the vocabulary.
LABELS = list(range(VOCAB_SIZE))
KEPT = prompt("kept", 5 * BLOCK + 3)


def check_logits(client, one_rank, query, **fields):
    """Returns the tokens that were hit in each tier."""
    items = [[], prompt("item", 1), prompt("item", 2 * BLOCK + 1)]
    reply = client.post("/v1/score", {"query": query, "items": items, "label_token_ids": LABELS, **fields})
    wanted = one_rank.score(query, items, LABELS, cache_store=False).scores
    assert_within(torch.tensor(reply["scores"]).log(), torch.tensor(wanted).log(), TOLERANCE)
    return {tier: tokens for tier, tokens in reply["kv_cache"]["hit_tokens"].items() if tokens}


def check_cold_and_warm(client, one_rank):
    assert check_logits(client, one_rank, KEPT, **retained(90)) == {}
    time.sleep(1)  # Until every ingress has heard of it.
    assert check_logits(client, one_rank, KEPT) == {"device": len(KEPT) - 1}
    assert check_logits(client, one_rank, KEPT, cache_salt="another") == {}

    tokens, greedy = prompt("decoded", 21), {"temperature": 0, "ignore_eos": True}
    (wanted,) = one_rank.generate(tokens, max_tokens=40, logprobs=0, cache_store=False, **greedy).choices
    for cached in 0, len(tokens) - 1:
        reply = client.post("/v1/completions", client.body(tokens, 40, logprobs=0))
        assert (Answer.of([reply]).text, Answer.of([reply]).cached) == (wanted.text, cached)
        actual = reply["choices"][0]["logprobs"]["token_logprobs"]
        assert actual == pytest.approx([each.logprob for each in wanted.logprobs], abs=TOLERANCE)
        time.sleep(1)
