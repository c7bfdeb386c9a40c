"""The CUDA backend: torch's matrix products, and FlashInfer's paged attention."""

import logging
import os
import shutil
import sysconfig
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from actors.backends.batch import Batch, Kind
from actors.backends.dense import DenseOps
from actors.backends.groups import Groups
from actors.step import Span

logger = logging.getLogger(__name__)

_WORKSPACE_BYTES = 128 << 20


def current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


class _Part(NamedTuple):
    """The rows of one kind, and the wrapper that is planned for them."""

    rows: slice
    wrapper: Any


class CudaBackend(DenseOps):
    def __init__(self, groups: Groups, tokens_per_block: int, dtype: torch.dtype) -> None:
        super().__init__(groups, tokens_per_block, current_device(), dtype)
        workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=self.device)
        self._wrappers = [_create_wrappers(workspace) for _ in groups.attention]

    def compile(self) -> None:
        """Have FlashInfer build its kernels, with and without a window, which it does on the first plan."""
        logger.info("Loading FlashInfer's attention kernel; the first time, compiling it takes minutes")
        # pip put it beside Python, in an environment that may not be activated.
        if not shutil.which("ninja"):
            os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
        span = Span([0], 0, [[0]] * len(self._groups))
        self._plan_attention(Batch.of([span], self._groups, self._tokens_per_block))
        torch.cuda.current_stream(self.device).synchronize()

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        self._plan_attention(batch)

    def _plan_attention(self, batch: Batch) -> None:
        self._parts: list[list[_Part]] = [[] for _ in batch.tables]
        first = 0
        for kind, members in groupby(batch.spans, Kind.of):
            spans = list(members)
            self._plan_kind(batch, kind, spans, slice(first, first + len(spans) + 1))
            first += len(spans)

    def attend(self, qkv: Tensor, group: int, layer: int) -> Tensor:
        queries, pages = self._store(qkv, group, layer)
        out = queries.new_empty(queries.shape)
        for rows, wrapper in self._parts[group]:
            wrapper.run(queries[rows], pages, out=out[rows])
        return out.flatten(1)

    def _plan_kind(self, batch: Batch, kind: Kind, spans: Sequence[Span], bounds: slice) -> None:
        row_starts = batch.row_starts[bounds]
        # The indices stay on the host, where the planner reads them. A full last page counts as full, not 0.
        row_index = torch.from_numpy(row_starts - row_starts[0])
        last_page_tokens = torch.from_numpy(batch.offsets[row_starts[1:] - 1] % self._tokens_per_block + 1)
        mask = self._item_mask(spans) if kind is Kind.PACKED else {}

        for group, table, wrappers, parts in zip(
            self._groups.attention, batch.tables, self._wrappers, self._parts, strict=True
        ):
            # Pages that a window has passed are left out. The masks count back from the last token.
            starts = table.starts[bounds]
            slots = self._upload(table.slots[starts[0] : starts[-1]])
            pages = torch.from_numpy(starts - starts[0]), slots, last_page_tokens
            sizes = group.query_heads, group.kv_heads, group.head_dim, self._tokens_per_block
            options = {"sm_scale": group.scale, "q_data_type": self.dtype, "kv_data_type": self.dtype}
            options["window_left"] = (group.window_tokens or 0) - 1  # Less the token itself. -1 is no window.
            if kind is Kind.DECODE:
                wrappers[kind].plan(*pages, *sizes, **options)
            else:
                wrappers[kind].plan(row_index, *pages, *sizes, causal=True, **options, **mask)
            parts.append(_Part(slice(int(row_starts[0]), int(row_starts[-1])), wrappers[kind]))

    def _item_mask(self, spans: Sequence[Span]) -> dict[str, Any]:
        """FlashInfer reads these through raw pointers: it neither converts nor moves them."""
        packings = [span.packing for span in spans if span.packing is not None]
        positions = np.zeros((len(packings), max(len(packing.positions) for packing in packings)), np.uint16)
        for row, packing in zip(positions, packings, strict=True):
            row[: len(packing.positions)] = packing.positions
        return {
            "prefix_len_ptr": self._upload(
                np.array([packing.prefix_tokens for packing in packings], np.uint32)
            ),
            "token_pos_in_items_ptr": self._upload(positions.ravel()),
            "token_pos_in_items_len": positions.shape[1],
            "max_item_len_ptr": self._upload(positions.max(axis=1)),
        }


def _create_wrappers(workspace: Tensor) -> dict[Kind, Any]:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper, BatchPrefillWithPagedKVCacheWrapper

    # With fa2, and tensor cores for decode, one compiled module serves all three and any ratio of heads.
    # Left on "auto", a wrapper may start a second compilation in mid-service.
    return {
        Kind.DECODE: BatchDecodeWithPagedKVCacheWrapper(
            workspace, "NHD", use_tensor_cores=True, backend="fa2"
        ),
        Kind.PREFILL: BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2"),
        Kind.PACKED: BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2"),
    }
