"""From logits to tokens and logprobs. A draw depends on its seed, position and logits alone."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actors.requests import Sampling, TokenLogprob
from actors.step import SampleSpec, SpanResult

NOT_FINITE = "the model's logits are not finite"
ALL_BANNED = "every token is banned"

# SplitMix64: its step, and the shift and the factor of each round that scrambles its state.
MIX_STEP = 0x9E3779B97F4A7C15
MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))

Scores = NDArray[np.float64]
Tokens = NDArray[np.intp]


def draw_tokens(logits: Tensor, draws: Sequence[SampleSpec]) -> list[SpanResult]:
    """Choose a token from each row of float32 [rows, vocabulary] logits on the host."""
    results = []
    for row, (draw, likeliest, finite) in enumerate(zip(draws, *_survey(logits), strict=True)):
        if not finite:
            results.append(SpanResult(error=NOT_FINITE))
            continue
        token = likeliest if takes_likeliest(draw) else choose(logits[row].numpy(), draw)
        result = SpanResult(token, error=ALL_BANNED if token is None else None)
        if token is not None and draw.logprobs is not None:
            (result.logprob,) = read_logprobs(logits[row : row + 1], [token], draw.logprobs)
        results.append(result)
    return results


def read_logprobs(logits: Tensor, tokens: Sequence[int], top: int) -> list[TokenLogprob]:
    """The logprob of `tokens[i]` in row i, with the row's `top` likeliest tokens."""
    logprobs = logits.log_softmax(dim=1)
    chosen = logprobs.gather(1, torch.tensor(tokens, device=logits.device).unsqueeze(1)).squeeze(1)
    values, ids = logprobs.topk(min(top, logits.shape[1]))
    return [
        TokenLogprob(token, logprob, tuple(zip(top_ids, top_values, strict=True)))
        for token, logprob, top_ids, top_values in zip(
            tokens, chosen.tolist(), ids.tolist(), values.tolist(), strict=True
        )
    ]


def choose(logits: NDArray[np.float32], draw: SampleSpec) -> int | None:
    """The token for one row of finite logits, or None if all are banned."""
    sampling = draw.sampling
    with np.errstate(over="ignore"):  # Extreme settings overflow to -inf, which is what they mean.
        scores = _adjusted(logits, draw)
        best = int(scores.argmax())
        if scores[best] == -math.inf:
            return None
        if is_greedy(sampling):
            return best
        scores = (scores - scores[best]) / sampling.temperature
    tokens = _candidates(scores, sampling)
    # Gumbel-max: each token has its own noise, so a rounding error in one logit moves no other token's luck.
    return int(tokens[(scores[tokens] + _gumbel(draw, tokens)).argmax()])


def _survey(logits: Tensor) -> tuple[list[int], list[bool]]:
    """Each row's likeliest token, and whether the row is finite."""
    rows = logits.numpy()  # numpy is faster here, and wakes none of torch's threads beside the kernels' own.
    return rows.argmax(axis=1).tolist(), np.isfinite(rows).all(axis=1).tolist()


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature == 0 or sampling.top_k == 1


def takes_likeliest(draw: SampleSpec) -> bool:
    sampling = draw.sampling
    return is_greedy(sampling) and not (
        sampling.penalises or sampling.logit_bias or draw.banned or draw.allowed
    )


def _adjusted(logits: NDArray[np.float32], draw: SampleSpec) -> Scores:
    sampling = draw.sampling
    scores = logits.astype(np.float64)
    if sampling.logit_bias:
        scores[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
    if (penalty := sampling.repetition_penalty) != 1:
        seen = np.array(draw.history, np.intp)
        scores[seen] = np.nan_to_num(
            np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        )
    if sampling.presence_penalty or sampling.frequency_penalty:
        generated, counts = np.unique(
            np.array(draw.history[draw.prompt_tokens :], np.intp), return_counts=True
        )
        scores[generated] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    scores[[token for token in draw.banned if 0 <= token < len(scores)]] = -math.inf
    if draw.allowed is not None:
        bits = np.unpackbits(np.frombuffer(draw.allowed, np.uint8), count=len(scores), bitorder="little")
        scores[bits == 0] = -math.inf
    return scores


def _candidates(scores: Scores, sampling: Sampling) -> Tokens:
    """What top-k, top-p and min-p leave, in that order, of scores whose best is 0. Ties stay together."""
    floor, kept = -math.inf, scores
    if 0 < sampling.top_k < len(scores):
        floor = np.partition(scores, -sampling.top_k)[-sampling.top_k]
        kept = scores[scores >= floor]
    if sampling.top_p < 1:
        ranked = np.sort(kept)[::-1]
        mass = np.exp(ranked).cumsum()
        floor = ranked[mass.searchsorted(sampling.top_p * mass[-1])]
    if sampling.min_p > 0:
        floor = max(floor, math.log(sampling.min_p))
    return np.flatnonzero(scores >= floor)


def noise_streams(draws: Sequence[SampleSpec]) -> NDArray[np.uint64]:
    """For each draw, the state from which its tokens' noise comes."""
    seeds = np.array([draw.sampling.seed for draw in draws], np.uint64)
    return _mix(_mix(seeds, 1), np.array([draw.position for draw in draws], np.intp))


def _gumbel(draw: SampleSpec, tokens: Tokens) -> Scores:
    bits = _mix(noise_streams([draw]), tokens)
    uniform = ((bits >> 12).astype(np.int64) + 0.5) * 2.0**-52  # Strictly inside (0, 1).
    return -np.log(-np.log(uniform))


def _mix(state: NDArray[np.uint64], index: int | Tokens) -> NDArray[np.uint64]:
    """Output number `index` of the SplitMix64 generator that starts from `state`."""
    bits = state + np.array(index, np.uint64, ndmin=1) * np.uint64(MIX_STEP)
    for shift, factor in MIX_ROUNDS:
        bits = (bits ^ (bits >> shift)) * np.uint64(factor)
    return np.asarray(bits, np.uint64)
