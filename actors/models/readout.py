"""What each span asked for, from the final hidden states. Only rows that are read get logits."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from actors.backends.batch import Batch
from actors.backends.interface import Backend, Matrix
from actors.sampling import NOT_FINITE, draw_tokens, read_logprobs
from actors.step import Labels, SpanResult, Targets

_LOGITS_BYTES = 64 << 20  # The most that exists at once, however many rows are read.


class Head(NamedTuple):
    matrix: Matrix
    cap: float | None  # Logits are squeezed into (-cap, cap) by a tanh.


class Readout:
    def __init__(self, ops: Backend, head: Head) -> None:
        self._ops = ops
        self._head, self._cap = head
        self._chunk_rows = max(1, _LOGITS_BYTES // (4 * head.matrix.outputs))

    def read(self, hidden: Tensor, batch: Batch) -> list[SpanResult]:
        starts = batch.row_starts.tolist()
        results = self._draw(hidden, batch)
        for index, span in enumerate(batch.spans):
            if span.targets is None and span.labels is None:
                continue
            own, result = hidden[starts[index] : starts[index + 1]], results[index]
            if span.targets is not None:
                self._read_targets(own, span.targets, result)
            if span.labels is not None:
                self._read_labels(own, span.labels, result)
            if result.error is not None:
                results[index] = SpanResult(error=result.error)
        return results

    def _draw(self, hidden: Tensor, batch: Batch) -> list[SpanResult]:
        ends = batch.row_starts[1:].tolist()
        rows = [end - 1 for span, end in zip(batch.spans, ends, strict=True) if span.draw is not None]
        draws = [span.draw for span in batch.spans if span.draw is not None]
        drawn = (
            result
            for chunk, logits in self._logits(hidden, rows, self._head)
            for result in draw_tokens(logits, draws[chunk])
        )
        return [SpanResult() if span.draw is None else next(drawn) for span in batch.spans]

    def _read_targets(self, hidden: Tensor, targets: Targets, result: SpanResult) -> None:
        for chunk, logits in self._logits(hidden, range(len(targets.tokens)), self._head):
            result.target_logprobs += read_logprobs(logits, targets.tokens[chunk], targets.top)
        if not all(math.isfinite(target.logprob) for target in result.target_logprobs):
            result.error = NOT_FINITE

    def _read_labels(self, hidden: Tensor, labels: Labels, result: SpanResult) -> None:
        if not labels.rows:
            return
        tokens = self._indices(labels.tokens)
        # Among themselves, the labels' probabilities need only their own rows of the head.
        few = labels.apply_softmax and self._head.bias is None
        head = self._ops.pack(self._ops.rows(self._head, tokens)) if few else self._head
        for _, logits in self._logits(hidden, labels.rows, head):
            if labels.apply_softmax:
                scores = (logits if few else logits[:, tokens]).softmax(dim=1)
            else:
                scores = logits.softmax(dim=1)[:, tokens]
            result.scores += scores.tolist()
            if not scores.isfinite().all():
                result.error = NOT_FINITE

    def _logits(self, hidden: Tensor, rows: Sequence[int], head: Matrix) -> Iterator[tuple[slice, Tensor]]:
        for first in range(0, len(rows), self._chunk_rows):
            chunk = slice(first, first + self._chunk_rows)
            logits = self._ops.linear(hidden.index_select(0, self._indices(rows[chunk])), head).float()
            yield chunk, logits.div_(self._cap).tanh_().mul_(self._cap) if self._cap else logits

    def _indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._ops.device)
