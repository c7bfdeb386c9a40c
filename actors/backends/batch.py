"""A step's spans as flat arrays, built once and read by every layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate, chain

import numpy as np
from numpy.typing import NDArray

from actors.step import Span
from kvcache.groups import blocks_for

Ints = NDArray[np.int32]


class Kind(IntEnum):
    """A batch keeps the spans of one kind together, since a GPU has a kernel for each."""

    DECODE = 0
    PREFILL = 1
    PACKED = 2

    @classmethod
    def of(cls, span: Span) -> "Kind":
        if span.packing is not None and span.end > span.packing.prefix_tokens:
            return cls.PACKED
        return cls.DECODE if len(span.tokens) == 1 else cls.PREFILL


@dataclass(frozen=True, slots=True)
class Batch:
    """A row is one new token. It sees the offsets [0, shared_end) and [own_start, offset] of its sequence."""

    spans: Sequence[Span]  # In the order of their kinds.
    row_starts: Ints  # [spans + 1]
    table_starts: Ints  # [spans + 1]
    tables: Sequence[
        Ints
    ]  # For each group, the spans' page tables one after another, cut at the spans' ends.
    # The rest have an entry for each row.
    tokens: Ints
    offsets: Ints
    positions: Ints  # For RoPE.
    shared_ends: Ints
    own_starts: Ints
    blocks: Ints  # Where the row's own block stands in `tables`.

    @classmethod
    def of(cls, spans: Sequence[Span], tokens_per_block: int) -> "Batch":
        """Lay out spans that are sorted by `Kind.of`."""
        lengths = [len(span.tokens) for span in spans]
        blocks = [blocks_for(span.end, tokens_per_block) for span in spans]
        row_starts = np.array([0, *accumulate(lengths)], np.int32)
        table_starts = np.array([0, *accumulate(blocks)], np.int32)
        starts = np.array([span.start for span in spans], np.int32)
        offsets = np.arange(row_starts[-1], dtype=np.int32) + np.repeat(starts - row_starts[:-1], lengths)
        shared_ends, own_starts = _visible_ranges(spans, row_starts, offsets)
        return cls(
            spans=spans,
            row_starts=row_starts,
            table_starts=table_starts,
            tables=[_table(spans, group, blocks) for group in range(len(spans[0].page_tables))],
            tokens=np.fromiter(chain.from_iterable(span.tokens for span in spans), np.int32),
            offsets=offsets,
            positions=shared_ends + offsets - own_starts,
            shared_ends=shared_ends,
            own_starts=own_starts,
            blocks=np.repeat(table_starts[:-1], lengths) + offsets // tokens_per_block,
        )


def _table(spans: Sequence[Span], group: int, blocks: Sequence[int]) -> Ints:
    tables = (span.page_tables[group][:count] for span, count in zip(spans, blocks, strict=True))
    table = np.fromiter(chain.from_iterable(tables), np.int32)
    if len(table) != sum(blocks):
        raise ValueError("a page table ends before its span does")
    return table


def _visible_ranges(spans: Sequence[Span], row_starts: Ints, offsets: Ints) -> tuple[Ints, Ints]:
    shared_ends, own_starts = np.zeros_like(offsets), np.zeros_like(offsets)
    for span, end in zip(spans, row_starts[1:].tolist(), strict=True):
        if span.packing is None or span.end <= span.packing.prefix_tokens:
            continue
        prefix = span.packing.prefix_tokens
        first = max(span.start, prefix)
        rows = slice(end - (span.end - first), end)
        within_item = np.array(span.packing.positions[first - prefix :], np.int32)
        if len(within_item) != span.end - first:
            raise ValueError("a packing's positions do not end where its span does")
        shared_ends[rows] = prefix
        own_starts[rows] = offsets[rows] + 1 - within_item
        if within_item.min() < 1 or own_starts[rows].min() < prefix:
            raise ValueError("a packing's positions do not count from 1 within each item")
    return shared_ends, own_starts
