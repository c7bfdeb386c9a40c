"""Requests that score many items behind one query. The query goes through the cache, and no item does."""

from collections import abc
from dataclasses import replace

from actors.engine.job import Job
from actors.engine.sequence import Sequence
from actors.requests import ScoreRequest
from actors.step import Labels, Packing, Span, SpanResult
from kvcache import Chain, MemoryPlan

_LONGEST_PACKED_ITEM = 65535  # FlashInfer counts positions within an item in 16 bits.
_FORKS_AT_ONCE = 16


class _Scoring(Job):
    """With `item_first` nothing is shared: the prefix is empty, and each item is followed by the query."""

    def __init__(self, request: ScoreRequest, chain: Chain) -> None:
        self._request = request
        self._prefix = [] if request.item_first else request.query
        self._suffix = request.query if request.item_first else []
        self._base = Sequence(chain, list(self._prefix), len(self._prefix), request.cache)
        super().__init__(request.cache, [self._base])
        self._scores: dict[int, list[float]] = {}
        self._empty = [index for index in range(len(request.items)) if not self._size(index)]
        # The next to be scored is last.
        self._todo = [index for index in reversed(range(len(request.items))) if self._size(index)]
        self.item_tokens = sum(map(self._size, self._todo))
        self._scored_tokens = 0  # Of the items that no sequence holds any more.

    @property
    def progress(self) -> int:
        return self._base.computed + sum(map(self._own_tokens, self.seqs[1:])) + self._scored_tokens

    def _own_tokens(self, fork: Sequence) -> int:
        """Where the pool is too small to keep the query, each fork computes that too."""
        return max(0, fork.computed - self._base.computed)

    def _size(self, index: int) -> int:
        return len(self._request.items[index]) + len(self._suffix)

    def _item(self, index: int) -> list[int]:
        return self._request.items[index] + self._suffix

    def _labels(self, rows: abc.Sequence[int]) -> Labels | None:
        return Labels(rows, self._request.labels, self._request.apply_softmax) if rows else None

    def _record(self, indexes: abc.Sequence[int], scores: list[float]) -> None:
        self._scores.update(dict.fromkeys(indexes, scores))
        if len(self._scores) == len(self._request.items):
            update = self.outbox()
            update.scores = [list(self._scores[index]) for index in range(len(self._scores))]
            update.finish, self.done = "stop", True


class PackedScoring(_Scoring):
    """Packs the items in rounds. Each round writes over the last, so any number fit in the same pages."""

    def __init__(self, request: ScoreRequest, chain: Chain, round_tokens: int) -> None:
        super().__init__(request, chain)
        self._round_tokens = round_tokens
        self._positions: list[int] = []
        self._readings: dict[int, list[int]] = {}  # The items to read at each offset, in rising order.
        self._next_round()

    def span(self, seq: Sequence, count: int) -> Span:
        start, end, prefix = seq.computed, seq.computed + count, len(self._prefix)
        rows = [offset - start for offset in self._readings if start <= offset < end]
        packing = Packing(prefix, self._positions[: end - prefix]) if end > prefix else None
        return seq.span(count, labels=self._labels(rows), packing=packing)

    def apply(self, seq: Sequence, span: Span, result: SpanResult) -> None:
        for row, scores in zip(span.labels.rows if span.labels else (), result.scores, strict=True):
            self._record(self._readings.pop(span.start + row), scores)
        if not (seq.behind or self.done):
            self._scored_tokens += len(self._positions)
            self._next_round()

    def _next_round(self) -> None:
        prefix = len(self._prefix)
        packed: list[int] = []
        self._positions = []
        if self._empty:
            self._readings[prefix - 1], self._empty = self._empty, []
        while self._todo and (
            not self._positions or len(self._positions) + self._size(self._todo[-1]) <= self._round_tokens
        ):
            index = self._todo.pop()
            packed += self._item(index)
            self._positions += range(1, self._size(index) + 1)
            self._readings[prefix + len(packed) - 1] = [index]
        self._base.overwrite(packed)


class ForkedScoring(_Scoring):
    """Runs each item on a fork of the query, for layers that cannot tell packed items apart."""

    def __init__(self, request: ScoreRequest, chain: Chain) -> None:
        super().__init__(request, chain)
        self._forks: dict[Sequence, int] = {}
        self._most_forks = _FORKS_AT_ONCE
        self._keeps_query = bool(self._prefix)
        self._fill()

    def due(self) -> list[Sequence]:
        base = self._base
        return [base] if base.behind and (self._keeps_query or self._empty) else list(self._forks)

    def span(self, seq: Sequence, count: int) -> Span:
        read = count == seq.behind and (seq is not self._base or self._empty)
        return seq.span(count, labels=self._labels([count - 1] if read else []))

    def apply(self, seq: Sequence, span: Span, result: SpanResult) -> None:
        if seq.behind:
            return
        if seq is not self._base:
            self._scored_tokens += self._own_tokens(seq)
            self._record([self._forks.pop(seq)], result.scores[0])
            seq.release()
        elif self._empty:
            self._record(self._empty, result.scores[0])
            self._empty = []
        if seq is self._base and not self._keeps_query:
            seq.release()
        self._fill()

    def make_do(self, seq: Sequence) -> bool:
        return seq in self._forks and seq is not next(iter(self._forks))

    def shrink(self) -> bool:
        if self._most_forks == 1 and not self._keeps_query:
            return False
        self._keeps_query &= self._most_forks > 1
        self._most_forks = 1
        self.release()
        self._todo += reversed(self._forks.values())
        self._forks.clear()
        self._fill()
        return True

    def release(self) -> None:
        super().release()
        for fork in self._forks:
            fork.origin = (self._base, len(self._prefix))

    def _fill(self) -> None:
        while self._todo and len(self._forks) < self._most_forks:
            index = self._todo.pop()
            self._forks[self._base.branch(self._item(index), replace(self.policy, store=False))] = index
        for fork in self._forks:
            fork.order = self._base.order
        self.seqs = [self._base, *self._forks]


def scoring_job(request: ScoreRequest, chain: Chain, plan: MemoryPlan, max_num_tokens: int) -> Job:
    """`chain` is of the query, or empty with `item_first`."""
    most = int(min(plan.max_seq_len, *(group.packable_tokens for group in plan.groups)))
    longest = len(request.query) + max(map(len, request.items))
    prefix = 0 if request.item_first else len(request.query)
    if longest > most or longest - prefix > _LONGEST_PACKED_ITEM:
        return ForkedScoring(request, chain)
    return PackedScoring(request, chain, min(max_num_tokens, most - prefix))
