"""What each span asked for, from the final hidden states. Only rows that are read get logits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from actors.backends.batch import ForwardBatch
from actors.backends.interface import Matrix
from actors.step import Labels, SampleSpec, Span, SpanResult, Targets
from actors.worker.device_sampling import DeviceDraws
from actors.worker.model_shard import ModelShard
from actors.worker.sampling import NOT_FINITE, draw_tokens, read_logprobs

_LOGITS_BYTES = 64 << 20  # The most that exists at once, however many rows are read.


class _HostDraws:
    def __init__(self, logits: Tensor, draws: Sequence[SampleSpec]) -> None:
        self._results = draw_tokens(logits, draws)

    @property
    def tokens(self) -> Tensor:
        return torch.tensor([result.token or 0 for result in self._results])

    def results(self) -> list[SpanResult]:
        return self._results


class StepReadout(NamedTuple):
    """What was read from a batch, whose draws may still be in flight. Spans go by their places in it."""

    spans: int
    drawing: list[int]
    draws: list[_HostDraws | DeviceDraws]  # For those spans, a chunk at a time.
    scored: dict[int, SpanResult]

    def tokens(self) -> Tensor:
        """Of the spans that draw, on the device."""
        return torch.cat([chunk.tokens for chunk in self.draws])

    def results(self) -> list[SpanResult]:
        """Only once the device has done the work."""
        drawn = chain.from_iterable(chunk.results() for chunk in self.draws)
        results = dict(zip(self.drawing, drawn, strict=True))
        for index, scored in self.scored.items():
            own = results.get(index, scored)
            error = scored.error or own.error
            results[index] = (
                SpanResult(error=error) if error else replace(scored, token=own.token, logprob=own.logprob)
            )
        return [results.get(index) or SpanResult() for index in range(self.spans)]


class Readout:
    def __init__(self, shard: ModelShard) -> None:
        self._shard = shard
        self._chunk_rows = max(1, _LOGITS_BYTES // (4 * shard.layout.vocab_size))
        self._draws = DeviceDraws if shard.layout.on_gpu else _HostDraws

    def read(self, spans: Sequence[Span], batch: ForwardBatch) -> StepReadout:
        """Of the batch last computed. Draws are only queued on a GPU. Targets and labels are waited for."""
        starts = batch.row_starts.tolist()
        drawing = [index for index, span in enumerate(spans) if span.draw is not None]
        draws = [span.draw for span in spans if span.draw is not None]
        chunks = self._logits([starts[index + 1] - 1 for index in drawing])
        reading = StepReadout(
            len(spans), drawing, [self._draws(logits, draws[at]) for at, logits in chunks], {}
        )
        for index, span in enumerate(spans):
            if span.targets is None and span.labels is None:
                continue
            own = range(starts[index], starts[index + 1])
            result = reading.scored[index] = SpanResult()
            if span.targets is not None:
                self._read_targets(own, span.targets, result)
            if span.labels is not None:
                self._read_labels(own, span.labels, result)
        return reading

    def _read_targets(self, own: range, targets: Targets, result: SpanResult) -> None:
        for chunk, logits in self._logits(own[: len(targets.tokens)]):
            result.target_logprobs += read_logprobs(logits, targets.tokens[chunk], targets.top)
        if not all(math.isfinite(target.logprob) for target in result.target_logprobs):
            result.error = NOT_FINITE

    def _read_labels(self, own: range, labels: Labels, result: SpanResult) -> None:
        if not labels.rows:
            return
        tokens = self._shard.indices(labels.tokens)
        # Among themselves, the labels' probabilities need only their own rows of the head.
        few = labels.apply_softmax and self._shard.head.matrix.bias is None
        head = self._shard.label_head(labels.tokens) if few else None
        for _, logits in self._logits([own[row] for row in labels.rows], head):
            if labels.apply_softmax:
                scores = (logits if few else logits[:, tokens]).softmax(dim=1)
            else:
                scores = logits.softmax(dim=1)[:, tokens]
            result.scores += scores.tolist()
            if not scores.isfinite().all():
                result.error = NOT_FINITE

    def _logits(self, rows: Sequence[int], head: Matrix | None = None) -> Iterator[tuple[slice, Tensor]]:
        shard, cap = self._shard, self._shard.head.cap
        for first in range(0, len(rows), self._chunk_rows):
            chunk = slice(first, first + self._chunk_rows)
            logits = (shard.project(rows[chunk], head) if head else shard.logits(rows[chunk])).float()
            yield chunk, logits.div_(cap).tanh_().mul_(cap) if cap else logits
