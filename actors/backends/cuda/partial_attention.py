"""Attention on a GPU to the blocks that one context rank holds.

FlashInfer's causal mask and its window count back from the last key, which is wrong once blocks are missing
in between. So the pages that all of a span's rows see are read with no mask, and only the rest with an
explicit one. That mask grows with the step and the window, and never with the context.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actors.backends.batch import ForwardBatch, Ints, SlotTable
from actors.backends.groups import AttentionSpec
from actors.backends.staging import staged, upload


class _Run(NamedTuple):
    """A span's rows, and a run of its keys that begins with a page."""

    rows: range
    slots: Ints
    keys: int
    visible: NDArray[np.bool_] | None = None  # [rows, keys]


class _Pass(NamedTuple):
    wrapper: Any
    rows: Tensor
    blind: Tensor  # [rows, 1]: those that see none of its keys. The kernel leaves anything there.


class PartialAttention:
    """For one attention group."""

    def __init__(
        self, group: AttentionSpec, tokens_per_block: int, dtype: torch.dtype, workspace: Tensor
    ) -> None:
        from flashinfer import BatchPrefillWithPagedKVCacheWrapper

        self._group = group
        self._size = tokens_per_block
        self._dtype = dtype
        self._device = workspace.device
        self._wrappers = [
            BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2") for _ in range(2)
        ]
        self._passes: list[_Pass] = []

    def compile(self) -> None:
        """FlashInfer packs a mask with a module of its own."""
        self._plan_pass(self._wrappers[0], [_Run(range(1), np.zeros(1, np.int32), 1, np.ones((1, 1), bool))])

    def plan(self, batch: ForwardBatch, table: SlotTable) -> None:
        whole, masked = [], []
        for span, (start, end) in enumerate(pairwise(batch.row_starts.tolist())):
            rows, slots = range(start, end), table.slots[table.starts[span] : table.starts[span + 1]]
            if not len(slots):
                continue
            offsets, shared_ends, own_starts = (
                column[start:end, None] for column in (batch.offsets, batch.shared_ends, table.own_starts)
            )
            first = int(table.starts[span] - table.origins[span]) * self._size
            keys = int(offsets[-1, 0]) + 1 - first
            common = int(np.where(own_starts <= shared_ends + first, offsets + 1, shared_ends).min()) - first
            if common == keys:
                whole.append(_Run(rows, slots, keys))
                continue
            if pages := max(0, common) // self._size:
                whole.append(_Run(rows, slots[:pages], pages * self._size))
            rest = np.arange(first + pages * self._size, first + keys, dtype=np.int32)
            visible = (rest < shared_ends) | ((own_starts <= rest) & (rest <= offsets))
            masked.append(_Run(rows, slots[pages:], len(rest), visible))
        planned = zip(self._wrappers, (whole, masked), strict=True)
        self._passes = [self._plan_pass(wrapper, runs) for wrapper, runs in planned if runs]

    def run(self, queries: Tensor, pages: Tensor) -> tuple[Tensor, Tensor]:
        attended = torch.zeros(queries.shape, dtype=torch.float32, device=self._device)
        log_sums = attended.new_full(queries.shape[:2], -math.inf)
        for wrapper, rows, blind in self._passes:
            part, sums = wrapper.run(queries[rows], pages, return_lse=True)
            sums = (sums * math.log(2)).masked_fill_(blind, -math.inf)  # FlashInfer's are to base 2.
            before = log_sums[rows]
            log_sums[rows] = total = torch.logaddexp(before, sums)
            weight = (sums - total).exp_().masked_fill_(blind, 0).unsqueeze(2)
            attended[rows] = attended[rows].lerp_(part.float().masked_fill_(blind.unsqueeze(2), 0), weight)
        return attended.flatten(1).to(queries.dtype), log_sums

    def _plan_pass(self, wrapper: Any, runs: list[_Run]) -> _Pass:
        group, device = self._group, self._device
        masks = [run.visible for run in runs if run.visible is not None]
        rows = np.concatenate([np.arange(run.rows.start, run.rows.stop) for run in runs])
        wrapper.plan(
            staged(np.cumsum([0, *(len(run.rows) for run in runs)], dtype=np.int32), device),
            staged(np.cumsum([0, *(len(run.slots) for run in runs)], dtype=np.int32), device),
            upload(np.concatenate([run.slots for run in runs]), device),
            staged(np.array([(run.keys - 1) % self._size + 1 for run in runs], np.int32), device),
            group.query_heads,
            group.kv_heads,
            group.head_dim,
            self._size,
            custom_mask=upload(np.concatenate([mask.ravel() for mask in masks]), device) if masks else None,
            sm_scale=group.scale,
            q_data_type=self._dtype,
            kv_data_type=self._dtype,
        )
        blind = ~np.concatenate([mask.any(axis=1) for mask in masks]) if masks else np.zeros(len(rows), bool)
        return _Pass(wrapper, upload(rows, device), upload(blind[:, None], device))
