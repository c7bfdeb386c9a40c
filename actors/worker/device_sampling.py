"""The choices of sampling.py, for many rows at once on their own device. Nothing here waits for it."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from actors.backends.staging import download, upload
from actors.requests import TokenLogprob
from actors.step import SampleSpec, SpanResult
from actors.worker.sampling import (
    ALL_BANNED,
    MIX_ROUNDS,
    MIX_STEP,
    NOT_FINITE,
    is_greedy,
    noise_streams,
    takes_likeliest,
)


class DeviceDraws:
    """A token for each row of float32 logits. Even a row that fails has one within the vocabulary."""

    def __init__(self, logits: Tensor, draws: Sequence[SampleSpec]) -> None:
        finite = logits.isfinite().all(dim=1)
        self.tokens, possible = logits.argmax(dim=1), finite.clone()
        if rows := [row for row, draw in enumerate(draws) if not takes_likeliest(draw)]:
            index = _indices(rows, logits)
            scores = logits[index].double().nan_to_num_()
            self.tokens[index], possible[index] = _choose(scores, [draws[row] for row in rows])
        self._outcomes = download(torch.stack([self.tokens, finite.long(), possible.long()]))

        self._tops = {row: draw.logprobs for row, draw in enumerate(draws) if draw.logprobs is not None}
        self._logprobs: list[Tensor] = []
        if self._tops:
            index = _indices(list(self._tops), logits)
            logprobs = logits[index].log_softmax(dim=1)
            values, ids = logprobs.topk(min(max(self._tops.values()), logits.shape[1]))
            chosen = logprobs.gather(1, self.tokens[index].unsqueeze(1)).squeeze(1)
            self._logprobs = [download(part) for part in (chosen, ids, values)]

    def results(self) -> list[SpanResult]:
        """Only once the device has done the work."""
        results = [
            SpanResult(token)
            if finite and possible
            else SpanResult(error=ALL_BANNED if finite else NOT_FINITE)
            for token, finite, possible in zip(*self._outcomes.tolist(), strict=True)
        ]
        parts = [part.tolist() for part in self._logprobs]
        for (row, top), logprob, ids, values in zip(self._tops.items(), *parts, strict=True):
            if (token := results[row].token) is not None:
                results[row].logprob = TokenLogprob(
                    token, logprob, tuple(zip(ids, values, strict=True))[:top]
                )
        return results


def _choose(scores: Tensor, draws: Sequence[SampleSpec]) -> tuple[Tensor, Tensor]:
    """Each row's token, and whether it had any to choose from."""
    _adjust(scores, draws)
    best, tokens = scores.max(dim=1)
    possible = best > -math.inf
    if rows := [row for row, draw in enumerate(draws) if not is_greedy(draw.sampling)]:
        index, draws = _indices(rows, scores), [draws[row] for row in rows]
        scores = scores[index].sub_(best.nan_to_num()[index].unsqueeze(1))
        scores /= _floats([draw.sampling.temperature for draw in draws], scores).unsqueeze(1)
        scores.masked_fill_(scores < _floors(scores, draws), -math.inf)
        tokens[index] = scores.add_(_gumbel(draws, scores)).argmax(dim=1)
    return tokens, possible


def _adjust(scores: Tensor, draws: Sequence[SampleSpec]) -> None:
    flat, vocab_size = scores.view(-1), scores.shape[1]

    def entries(of: Callable[[SampleSpec], dict[int, float]]) -> tuple[Tensor, Tensor] | None:
        """The places in `flat` that the draws name, each once, and a number for each."""
        named = [of(draw) for draw in draws]
        if not any(named):
            return None
        rows = np.repeat(np.arange(len(draws)), list(map(len, named)))
        places = rows * vocab_size + np.fromiter(chain.from_iterable(named), np.int64)
        values = np.fromiter(chain.from_iterable(map(dict.values, named)), np.float64)
        return upload(places, scores.device), upload(values, scores.device)

    if biases := entries(lambda draw: draw.sampling.logit_bias):
        flat.index_add_(0, *biases)
    if repeated := entries(_repetitions):
        places, penalties = repeated
        seen = flat[places]
        flat[places] = torch.where(seen > 0, seen / penalties, seen * penalties).nan_to_num_()
    if generated := entries(_occurrences):
        flat.index_add_(0, *generated)
    if bans := entries(lambda draw: {token: 0.0 for token in draw.banned if 0 <= token < vocab_size}):
        flat.index_fill_(0, bans[0], -math.inf)
    if masks := {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed is not None}:
        index = _indices(list(masks), scores)
        scores[index] = scores[index].masked_fill_(_forbidden(list(masks.values()), scores), -math.inf)


def _repetitions(draw: SampleSpec) -> dict[int, float]:
    penalty = draw.sampling.repetition_penalty
    return {} if penalty == 1 else dict.fromkeys(draw.history, penalty)


def _occurrences(draw: SampleSpec) -> dict[int, float]:
    presence, frequency = draw.sampling.presence_penalty, draw.sampling.frequency_penalty
    if not (presence or frequency):
        return {}
    counts = Counter(draw.history[draw.prompt_tokens :])
    return {token: -(presence + frequency * count) for token, count in counts.items()}


def _forbidden(masks: Sequence[bytes], scores: Tensor) -> Tensor:
    size = -(-scores.shape[1] // 8)
    packed = bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks)
    octets = upload(np.frombuffer(packed, np.uint8), scores.device).view(len(masks), size, 1)
    bits = octets >> torch.arange(8, dtype=torch.uint8, device=scores.device)
    return (bits & 1).flatten(1)[:, : scores.shape[1]] == 0


def _floors(scores: Tensor, draws: Sequence[SampleSpec]) -> Tensor:
    """[rows, 1]: the least score that top-k, top-p and min-p keep, where the best is 0."""
    settings, vocab_size = [draw.sampling for draw in draws], scores.shape[1]
    floors = scores.new_full((len(scores), 1), -math.inf)
    if ks := {row: each.top_k for row, each in enumerate(settings) if 0 < each.top_k < vocab_size}:
        index, last = _indices(list(ks), scores), _indices([k - 1 for k in ks.values()], scores)
        floors[index] = scores[index].topk(max(ks.values())).values.gather(1, last.unsqueeze(1))
    if ps := {row: each.top_p for row, each in enumerate(settings) if each.top_p < 1}:
        index = _indices(list(ps), scores)
        ranked = scores[index].sort(dim=1, descending=True).values
        mass = ranked.exp().masked_fill_(ranked < floors[index], 0).cumsum(dim=1)
        wanted = _floats(list(ps.values()), scores).unsqueeze(1) * mass[:, -1:]
        floors[index] = ranked.gather(1, torch.searchsorted(mass, wanted).clamp_(max=vocab_size - 1))
    least = [math.log(each.min_p) if each.min_p > 0 else -math.inf for each in settings]
    return floors.maximum(_floats(least, scores).unsqueeze(1))


def _gumbel(draws: Sequence[SampleSpec], scores: Tensor) -> Tensor:
    """torch has no arithmetic on uint64, and int64 wraps around to the same bits."""
    streams = upload(noise_streams(draws).view(np.int64), scores.device)
    bits = streams.unsqueeze(1) + torch.arange(scores.shape[1], device=scores.device) * _signed(MIX_STEP)
    for shift, factor in MIX_ROUNDS:
        bits.bitwise_xor_(_shifted(bits, shift))
        if factor != 1:
            bits.mul_(_signed(factor))
    return _shifted(bits, 12).double().add_(0.5).mul_(2.0**-52).log_().neg_().log_().neg_()


def _shifted(bits: Tensor, by: int) -> Tensor:
    return (bits >> by).bitwise_and_((1 << (64 - by)) - 1)


def _signed(value: int) -> int:
    return value - (value >> 63 << 64)


def _indices(values: Sequence[int], beside: Tensor) -> Tensor:
    return upload(np.array(values, np.int64), beside.device)


def _floats(values: Sequence[float], beside: Tensor) -> Tensor:
    return upload(np.array(values, np.float64), beside.device)
