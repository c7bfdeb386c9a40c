"""Decode steps as CUDA graphs: one for each bucket of batch sizes, all reading the same fixed buffers."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from actors.backends.groups import AttentionSpec, GroupSpecs
from actors.backends.interface import Forward
from kvcache.groups import blocks_for

_MOST_RESIDENT_BLOCKS = 512  # FlashInfer plans for two thread blocks on each of the GPU's multiprocessors.


def bucket_sizes(most_rows: int) -> list[int]:
    """1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on. Above 16, padding is less than a third of a step."""
    powers = [1 << bits for bits in range(most_rows.bit_length())]
    sizes = {*powers, *(3 * power // 2 for power in powers if power >= 16)}
    return [*sorted(size for size in sizes if size < most_rows), most_rows]


def split_bytes(group: AttentionSpec, tile_queries: int = 128, least_tiles: int = 0) -> int:
    """To fill the GPU, FlashInfer splits the keys, and keeps float32 partial results for every tile."""
    tiles = max(_MOST_RESIDENT_BLOCKS // group.kv_heads, least_tiles)
    return 4 * group.query_heads * tiles * tile_queries * (group.head_dim + 1) + (1 << 20)


def workspace_bytes(group: AttentionSpec, rows: int) -> int:
    """In a graph the keys are always split, however many rows there are."""
    per_kv_head = group.query_heads // group.kv_heads
    tile_queries = 16 if per_kv_head <= 16 else 128
    return split_bytes(group, tile_queries, rows + blocks_for(rows * per_kv_head, tile_queries))


@dataclass(slots=True)
class Bucket:
    rows: int
    wrappers: list[Any]  # For each attention group. A wrapper's batch size is fixed.
    graph: torch.cuda.CUDAGraph | None = None


class DecodeGraphs:
    """A graph holds addresses: of these buffers, of its wrappers' plans, of the weights and of the pages."""

    def __init__(self, groups: GroupSpecs, most_rows: int, most_blocks: int, workspace: Tensor) -> None:
        from flashinfer import BatchDecodeWithPagedKVCacheWrapper

        def ints(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=workspace.device)

        self.tokens = ints(most_rows)
        # Each row's position, its place in its page, and its slot in each group.
        self.rows = ints(2 + len(groups), most_rows, dtype=torch.int64)
        self._hidden: Tensor | None = None
        self._pool = torch.cuda.graph_pool_handle()

        needed = max(workspace_bytes(group, most_rows) for group in groups.attention)
        if needed > len(workspace):
            workspace = ints(needed, dtype=torch.uint8)
        tables = [
            (ints(most_rows + 1), ints(most_rows * most_blocks), ints(most_rows)) for _ in groups.attention
        ]

        def wrapper(rows: int, starts: Tensor, slots: Tensor, last_page_tokens: Tensor) -> Any:
            return BatchDecodeWithPagedKVCacheWrapper(
                workspace,
                "NHD",
                use_cuda_graph=True,
                use_tensor_cores=True,
                paged_kv_indptr_buffer=starts[: rows + 1],
                paged_kv_indices_buffer=slots,
                paged_kv_last_page_len_buffer=last_page_tokens[:rows],
                backend="fa2",
            )

        self._sizes = bucket_sizes(most_rows)
        self.buckets: Sequence[Bucket] = [
            Bucket(rows, [wrapper(rows, *table) for table in tables]) for rows in self._sizes
        ]

    def bucket_for(self, rows: int) -> Bucket | None:
        index = bisect_left(self._sizes, rows)
        return self.buckets[index] if index < len(self.buckets) else None

    def record(self, bucket: Bucket, forward: Forward) -> None:
        """Capture a bucket that has been planned. The largest goes first, and the rest reuse its memory."""
        tokens = self.tokens[: bucket.rows]
        # Libraries set themselves up on a shape's first use, which no graph can hold.
        hidden = forward(tokens)
        if self._hidden is None:
            self._hidden = hidden
        graph = torch.cuda.CUDAGraph()
        # Another engine's threads may be using the GPU meanwhile.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            self._hidden[: bucket.rows].copy_(forward(tokens))
        bucket.graph = graph

    def replay(self, bucket: Bucket, tokens: Tensor) -> Tensor:
        """Padding rows keep the tokens of earlier steps, which are as good as any."""
        assert bucket.graph is not None and self._hidden is not None
        self.tokens[: len(tokens)].copy_(tokens)
        bucket.graph.replay()
        return self._hidden[: len(tokens)]
