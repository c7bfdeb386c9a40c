"""Divides a step's queries among attention's tasks. kernels.h describes a tile."""

from collections.abc import Iterator

import numpy as np

from actors.backends.batch import ForwardBatch, Ints, SlotTable
from actors.backends.groups import AttentionSpec


def tile(
    batch: ForwardBatch,
    table: SlotTable,
    group: AttentionSpec,
    tokens_per_block: int,
    lanes: int,
    threads: int,
) -> tuple[Ints, int]:
    """[tiles, 4], and the most keys that any of them lists."""
    size, per_row = 2 * lanes, group.query_heads // group.kv_heads
    starts, origins = (batch.row_starts * per_row).tolist(), table.origins.tolist()
    may_share = not group.window_tokens and batch.stored is None
    decodes = batch.decodes if may_share else 0
    most_rows = min(size // per_row, decodes * group.kv_heads // threads)  # Every thread gets a task.

    tiles, most_keys, alone = [], int(batch.offsets.max()) + 1, dict.fromkeys(range(len(origins)))
    for rows, prefix_keys, keys in _sharing(
        batch.offsets[:decodes].tolist(), table, tokens_per_block, most_rows
    ):
        tiles.append((starts[rows.start], len(rows) * per_row, origins[rows.start], prefix_keys))
        most_keys = max(most_keys, keys)
        for row in rows:
            del alone[row]
    tiles += [
        (first, min(size, starts[span + 1] - first), origins[span], 0)
        for span in alone
        for first in range(starts[span], starts[span + 1], size)
    ]
    return np.array(tiles, np.int32), most_keys


def _sharing(
    offsets: list[int], table: SlotTable, tokens_per_block: int, most_rows: int
) -> Iterator[tuple[range, int, int]]:
    """Runs of decoding rows that begin with the same pages, each with its shared keys and all its keys."""
    if most_rows < 2:
        return
    starts = table.starts.tolist()

    def common_keys(one: int, other: int) -> int:
        if table.slots[starts[one]] != table.slots[starts[other]]:
            return 0
        blocks = min(offsets[one], offsets[other]) // tokens_per_block
        ours, theirs = (table.slots[starts[row] : starts[row] + blocks] for row in (one, other))
        return int(np.append(ours != theirs, True).argmax()) * tokens_per_block

    first = 0
    while first < len(offsets):
        end, prefix, total = first + 1, offsets[first], offsets[first] + 1
        while end < min(len(offsets), first + most_rows):
            shared = min(prefix, common_keys(first, end))
            # Every query of a tile is scored against every key, so long keys of their own undo the gain.
            if 4 * shared < 3 * (max(offsets[first : end + 1]) + 1):
                break
            end, prefix, total = end + 1, shared, total + offsets[end] + 1
        if end - first > 1:
            yield range(first, end), prefix, total - (end - first - 1) * prefix
        first = end
