"""The backend over the C kernels: weights as narrow as the checkpoint's, and arithmetic in float32."""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from actors.backends.batch import Batch, Ints
from actors.backends.cpu.library import ROW_ARRAYS, WEIGHT_TYPES, Group, Kernels, Op, OpKind
from actors.backends.cpu.recording import Recording
from actors.backends.interface import AttentionGroup, Forward, Matrix, Norm

_LEAST_RECORDED_ROWS = 512  # Rows that are never used are never touched, and cost no memory.


class CpuBackend:
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, groups: Sequence[AttentionGroup], tokens_per_block: int, kernels: Kernels) -> None:
        self._kernels = kernels
        self._groups = [
            Group(g.query_heads, g.kv_heads, g.head_dim, tokens_per_block, g.scale) for g in groups
        ]
        self._recording: Recording | None = None
        self._scratch = torch.empty(0, dtype=torch.float32)

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        outputs, inputs = weight.shape
        # A panel gives each input two vectors of weights: [panels, inputs, 2, lanes], or for bfloat16
        # [panels, inputs, lanes, 2].
        order = (0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2)
        packed = self._panels(weight, gated).permute(order).contiguous()
        if bias is not None:
            bias = self._panels(bias.float().unsqueeze(1), gated).contiguous()
        return Matrix(packed, bias, inputs, outputs // 2 if gated else outputs)

    def attach(self, pools: Sequence[Tensor]) -> None:
        self._pools = pools
        for group, pool in zip(self._groups, pools, strict=True):
            group.pages, group.page_floats = pool.data_ptr(), pool.stride(0)

    def plan(self, batch: Batch) -> None:
        keys = int(batch.offsets.max()) + 1
        floats = max(self._kernels.scratch_floats(group.head_dim, keys) for group in self._groups)
        if len(self._scratch) < floats * self._kernels.threads:
            self._scratch = torch.empty(2 * floats * self._kernels.threads, dtype=torch.float32)
        tiles = [self._tiles(batch, group.query_heads // group.kv_heads) for group in self._groups]
        self._planned = batch, tiles  # The groups hold only their addresses.
        for group, table, own_tiles in zip(self._groups, batch.tables, tiles, strict=True):
            group.scratch, group.scratch_floats = self._scratch.data_ptr(), floats
            group.table, group.tiles, group.tile_count = (
                table.ctypes.data,
                own_tiles.ctypes.data,
                len(own_tiles),
            )
            for name in ROW_ARRAYS:
                setattr(group, name, getattr(batch, name).ctypes.data)

    def capture(self, forward: Forward) -> Forward:
        replay: _Replay | None = None

        def captured(tokens: Tensor) -> Tensor:
            nonlocal replay
            rows = len(tokens)
            if replay is None or replay.recording.rows < rows:
                self._recording = Recording(max(_LEAST_RECORDED_ROWS, 1 << (rows - 1).bit_length()))
                try:
                    replay = _Replay(forward, self._recording)
                finally:
                    self._recording = None
            replay.tokens[:rows] = tokens
            self._kernels.run(replay.ops, rows)
            return replay.result[:rows]

        return captured

    def rows(self, matrix: Matrix, indices: Tensor) -> Tensor:
        assert indices.dtype == torch.int32
        return self._submit(_weighted(OpKind.ROWS, matrix), indices, self._new(indices, matrix.inputs))

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        op = Op(OpKind.NORM, inputs=x.shape[1], weight=norm.weight.data_ptr(), epsilon=norm.epsilon)
        return self._submit(op, x, self._new(x, x.shape[1]))

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        op = _weighted(OpKind.LINEAR, matrix)
        op.residual = _address(residual)
        return self._submit(op, x, self._new(x, matrix.outputs) if residual is None else residual)

    def gated(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._submit(_weighted(OpKind.GATED, matrix), x, self._new(x, matrix.outputs))

    def rotate(self, qkv: Tensor, table: Tensor, group: int) -> Tensor:
        address = ctypes.addressof(self._groups[group])
        return self._submit(
            Op(OpKind.ROTATE, outputs=qkv.shape[1], weight=table.data_ptr(), group=address), qkv, qkv
        )

    def attend(self, qkv: Tensor, group: int, layer: int) -> Tensor:
        own = self._groups[group]
        out = self._new(qkv, own.query_heads * own.head_dim)
        for kind in OpKind.STORE, OpKind.ATTEND:
            op = Op(kind, inputs=qkv.shape[1], outputs=out.shape[1], layer=layer, group=ctypes.addressof(own))
            self._submit(op, qkv, out)
        return out

    def _new(self, x: Tensor, width: int) -> Tensor:
        if self._recording is not None:
            return self._recording.allocate(width)
        return torch.empty(len(x), width, dtype=torch.float32)

    def _submit(self, op: Op, x: Tensor, out: Tensor) -> Tensor:
        assert x.is_contiguous() and out.is_contiguous()
        assert op.kind == OpKind.ROWS or x.dtype == torch.float32
        op.x, op.out = x.data_ptr(), out.data_ptr()
        if self._recording is not None:
            self._recording.ops.append(op)
        else:
            self._kernels.run((Op * 1)(op), len(x))
        return out

    def _panels(self, weight: Tensor, gated: bool) -> Tensor:
        """[panels, 2, lanes, inputs], padded with zeros. A gated panel pairs gates with their ups."""
        lanes, inputs = self._kernels.lanes, weight.shape[1]
        parts = weight.view(2 if gated else 1, -1, inputs)
        if padding := -parts.shape[1] % (lanes if gated else 2 * lanes):
            parts = functional.pad(parts, (0, 0, 0, padding))
        return parts.view(2, -1, lanes, inputs).transpose(0, 1) if gated else parts.view(-1, 2, lanes, inputs)

    def _tiles(self, batch: Batch, queries_per_row: int) -> Ints:
        size = 2 * self._kernels.lanes
        starts = (batch.row_starts * queries_per_row).tolist()
        tiles = [
            (first, min(size, end - first), table_start)
            for start, end, table_start in zip(starts, starts[1:], batch.table_starts.tolist(), strict=False)
            for first in range(start, end, size)
        ]
        return np.array(tiles, np.int32)


class _Replay:
    def __init__(self, forward: Forward, recording: Recording) -> None:
        self.recording = recording
        self.tokens = torch.empty(recording.rows, dtype=torch.int32)
        self.result = forward(self.tokens)
        self.ops = (Op * len(recording.ops))(*recording.ops)


def _weighted(kind: OpKind, matrix: Matrix) -> Op:
    weight_type, weight = WEIGHT_TYPES[matrix.weight.dtype], matrix.weight.data_ptr()
    return Op(kind, weight_type, matrix.inputs, matrix.outputs, weight=weight, bias=_address(matrix.bias))


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
