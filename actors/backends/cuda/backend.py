"""The CUDA backend: torch's matrix products, FlashInfer's kernels, and graphs for decoding."""

import logging
import os
import shutil
import sysconfig
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from actors.backends.batch import ForwardBatch, Ints, SpanKind
from actors.backends.cuda.fused import FusedOps
from actors.backends.cuda.graphs import Bucket, DecodeGraphs, split_bytes
from actors.backends.cuda.partial_attention import PartialAttention
from actors.backends.groups import AttentionSpec, GroupSpecs
from actors.backends.interface import Forward
from actors.backends.staging import staged
from actors.step import Packing, Span
from kvcache.groups import blocks_for

logger = logging.getLogger(__name__)

_LEAST_WORKSPACE_BYTES = 128 << 20


def current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


class _Part(NamedTuple):
    """The rows of one kind, and the wrapper that is planned for them."""

    rows: slice
    wrapper: Any


class CudaBackend(FusedOps):
    def __init__(
        self, groups: GroupSpecs, tokens_per_block: int, dtype: torch.dtype, *, sharded: bool = False
    ) -> None:
        super().__init__(groups, tokens_per_block, current_device(), dtype)
        size = max([_LEAST_WORKSPACE_BYTES, *map(split_bytes, groups.attention)])
        self._workspace = torch.zeros(size, dtype=torch.uint8, device=self.device)
        whole, partial = ((), groups.attention) if sharded else (groups.attention, ())
        self._wrappers = [_create_wrappers(self._workspace) for _ in whole]
        self._partial = [
            PartialAttention(group, tokens_per_block, dtype, self._workspace) for group in partial
        ]
        self._parts: list[list[_Part]] = []
        self._planned = torch.cuda.Event()
        self._forward: Forward | None = None
        self._graphs: DecodeGraphs | None = None
        self._bucket: Bucket | None = None  # Of the planned step, if a graph runs it.

    def compile(self) -> None:
        """Attention is built on its first plan, with and without a window."""
        logger.info("Loading FlashInfer's kernels; the first time, compiling them takes minutes")
        # pip put it beside Python, in an environment that may not be activated.
        if not shutil.which("ninja"):
            os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
        span = Span([0], 0, [[0]] * len(self._groups))
        if not self._partial:
            self._plan_attention(ForwardBatch.of([span], self._groups, self._tokens_per_block))
        for attention in self._partial:
            attention.compile()
        super().compile()
        torch.cuda.current_stream(self.device).synchronize()

    def attach(self, pools: Sequence[Tensor]) -> None:
        super().attach(pools)
        self._graphs = self._bucket = None

    def capture(self, forward: Forward) -> Forward:
        self._forward = forward

        def captured(tokens: Tensor) -> Tensor:
            if self._graphs is None or self._bucket is None:
                return forward(tokens)
            return self._graphs.replay(self._bucket, tokens)

        return captured

    def record_graphs(self, most_rows: int, context_tokens: int) -> None:
        """From now on, the last slot of each attached pool is for padding rows alone."""
        assert self._forward is not None and not self._groups.recurrent
        most_blocks = blocks_for(context_tokens, self._tokens_per_block)
        graphs = DecodeGraphs(self._groups, most_rows, most_blocks, self._workspace)
        span = Span([0], 0, [[len(pool) - 1] for pool in self._pools])
        batch = ForwardBatch.of([span], self._groups, self._tokens_per_block)
        for bucket in reversed(graphs.buckets):
            self._plan_bucket(batch, graphs, bucket)
            graphs.record(bucket, self._forward)
        self._graphs = graphs

    def plan(self, batch: ForwardBatch) -> None:
        # A wrapper stages its plan in one pinned buffer. The last plan's copies come before its step's
        # work, so this does not wait for a step that is computing.
        self._planned.synchronize()
        graphs = self._graphs
        self._bucket = graphs.bucket_for(batch.span_count) if graphs and batch.only_decodes else None
        try:
            if graphs and self._bucket:
                self._plan_bucket(batch, graphs, self._bucket)
            else:
                super().plan(batch)
                self._plan_attention(batch)
        finally:
            self._planned.record(torch.cuda.current_stream(self.device))

    def attend(self, qkv: Tensor, group: int, layer: int) -> Tensor:
        queries, pages = self._store(qkv, group, layer)
        out = queries.new_empty(queries.shape)
        for rows, wrapper in self._parts[group]:
            wrapper.run(queries[rows], pages, out=out[rows])
        return out.flatten(1)

    def attend_part(self, qkv: Tensor, group: int, layer: int) -> tuple[Tensor, Tensor]:
        return self._partial[group].run(*self._store(qkv, group, layer))

    def _plan_bucket(self, batch: ForwardBatch, graphs: DecodeGraphs, bucket: Bucket) -> None:
        """Fill the fixed buffers. A padding row is a sequence of one token, in the scratch slot."""
        count, padding = batch.span_count, bucket.rows - batch.span_count
        rows = np.zeros(graphs.rows.shape, np.int64)
        rows[0, :count], rows[1, :count] = batch.positions, batch.offsets % self._tokens_per_block
        last_page_tokens = self._staged(rows[1, : bucket.rows].astype(np.int32) + 1)
        for index, (group, table) in enumerate(zip(self._groups.attention, batch.tables, strict=True)):
            scratch = len(self._pools[index]) - 1
            rows[2 + index, :count], rows[2 + index, count:] = table.slots[table.blocks], scratch
            starts = np.append(table.starts, table.starts[-1] + np.arange(1, padding + 1, dtype=np.int32))
            slots = self._upload(np.append(table.slots, np.full(padding, scratch, np.int32)))
            bucket.wrappers[index].plan(
                self._staged(starts), slots, last_page_tokens, *self._sizes(group), **self._options(group)
            )
        graphs.rows.copy_(staged(rows, self.device), non_blocking=True)
        self._positions, self._row_places, *self._row_slots = graphs.rows[:, : bucket.rows]
        self._parts = [[_Part(slice(None), wrapper)] for wrapper in bucket.wrappers]

    def _plan_attention(self, batch: ForwardBatch) -> None:
        if self._partial:
            for attention, table in zip(self._partial, batch.tables, strict=True):
                attention.plan(batch, table)
            return
        self._parts = [[] for _ in batch.tables]
        for kind, spans in batch.kinds.items():
            self._plan_kind(batch, kind, slice(spans.start, spans.stop + 1))

    def _plan_kind(self, batch: ForwardBatch, kind: SpanKind, bounds: slice) -> None:
        row_starts = batch.row_starts[bounds]
        # The indices stay on the host, where the planner reads them. A full last page counts as full, not 0.
        row_index = self._staged(row_starts - row_starts[0])
        last_page_tokens = self._staged(batch.offsets[row_starts[1:] - 1] % self._tokens_per_block + 1)
        mask = self._item_mask(batch.packings) if kind is SpanKind.PACKED else {}

        for group, table, wrappers, parts in zip(
            self._groups.attention, batch.tables, self._wrappers, self._parts, strict=True
        ):
            # Pages that a window has passed are left out. The masks count back from the last token.
            starts = table.starts[bounds]
            slots = self._upload(table.slots[starts[0] : starts[-1]])
            pages = self._staged(starts - starts[0]), slots, last_page_tokens
            sizes, options = self._sizes(group), self._options(group)
            if kind is SpanKind.DECODE:
                wrappers[kind].plan(*pages, *sizes, **options)
            else:
                wrappers[kind].plan(row_index, *pages, *sizes, causal=True, **options, **mask)
            parts.append(_Part(slice(int(row_starts[0]), int(row_starts[-1])), wrappers[kind]))

    def _sizes(self, group: AttentionSpec) -> tuple[int, int, int, int]:
        return group.query_heads, group.kv_heads, group.head_dim, self._tokens_per_block

    def _options(self, group: AttentionSpec) -> dict[str, Any]:
        return {
            "sm_scale": group.scale,
            "q_data_type": self.dtype,
            "kv_data_type": self.dtype,
            "window_left": (group.window_tokens or 0) - 1,  # Less the token itself. -1 is no window.
        }

    def _staged(self, values: Ints) -> Tensor:
        return staged(values, self.device)

    def _item_mask(self, packings: Sequence[Packing]) -> dict[str, Any]:
        """FlashInfer reads these through raw pointers: it neither converts nor moves them."""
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


def _create_wrappers(workspace: Tensor) -> dict[SpanKind, Any]:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper, BatchPrefillWithPagedKVCacheWrapper

    # With fa2, and tensor cores for decode, one compiled module serves all three and any ratio of heads.
    # Left on "auto", a wrapper may start a second compilation in mid-service.
    return {
        SpanKind.DECODE: BatchDecodeWithPagedKVCacheWrapper(
            workspace, "NHD", use_tensor_cores=True, backend="fa2"
        ),
        SpanKind.PREFILL: BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2"),
        SpanKind.PACKED: BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2"),
    }
