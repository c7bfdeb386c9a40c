"""A forward pass as CUDA graphs, cut wherever an operation must run outside them.

It knows nothing of models: whatever lies between two cuts is captured.
"""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from actors.backends.interface import Forward

Operation = Callable[[Tensor, Tensor], object]  # Reads the first's rows, and fills the second's.

# Destroying a graph or returning memory to the driver spoils a capture, even another engine's.
capture_lock = threading.RLock()


class _Cut(NamedTuple):
    operation: Operation
    x: Tensor
    out: Tensor


class Recording(NamedTuple):
    graphs: list[torch.cuda.CUDAGraph]
    cuts: list[_Cut]  # One after each graph but the last.
    tokens: Tensor
    result: Tensor

    def replay(self, tokens: Tensor) -> Tensor:
        """Padding rows keep the values of earlier steps, which are as good as any."""
        rows = len(tokens)
        self.tokens[:rows].copy_(tokens)
        for graph, (operation, x, out) in zip(self.graphs, self.cuts, strict=False):
            graph.replay()
            operation(x[:rows], out[:rows])
        self.graphs[-1].replay()
        return self.result[:rows]


class Recorder:
    """Its recordings share their memory, so each one's result lasts until the next replay of any."""

    def __init__(self, most_rows: int, device: torch.device) -> None:
        self._most_rows = most_rows
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        # A graph takes its stream's cuBLAS workspace with it when it dies, so the stream is not shared.
        # torch deals streams out in turn, and the tiers' copies take theirs from the other priority.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._buffers: dict[tuple[object, ...], Tensor] = {}
        self._graphs: list[torch.cuda.CUDAGraph] = []  # Of the capture under way, which is into the last.
        self._cuts: list[_Cut] = []

    @contextmanager
    def session(self) -> Iterator[None]:
        """Record within this. The collector must not find some forgotten graph in mid-capture."""
        with capture_lock:
            collecting = gc.isenabled()
            gc.collect()
            gc.disable()
            try:
                torch.cuda.current_stream(self._device).synchronize()
                torch.cuda.empty_cache()  # A capture cannot take what the allocator has cached.
                with torch.cuda.stream(self._stream):
                    yield
                self._stream.synchronize()
                torch.cuda.empty_cache()
            finally:
                if collecting:
                    gc.enable()

    def record(self, forward: Forward, rows: int) -> Recording:
        """Record the largest first, and the rest reuse its memory."""
        tokens = self._buffer("tokens", rows, (), torch.int32)
        # Libraries set themselves up on a shape's first use, and so do the buffers. No graph can hold that.
        result = self._fixed("result", forward(tokens))
        recording = Recording([], [], tokens, result)
        self._graphs, self._cuts = recording.graphs, recording.cuts
        try:
            self._begin()
            try:
                result.copy_(forward(tokens))
            finally:
                self._graphs[-1].capture_end()
        finally:
            self._graphs, self._cuts = [], []
        return recording

    def cut(self, operation: Operation, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Leave an operation for each replay to run. Its [rows, *shape] output lasts until the next cut."""
        cut = _Cut(operation, self._fixed("input", x), self._buffer("output", len(x), shape, x.dtype))
        if self._graphs:
            self._graphs[-1].capture_end()
            self._cuts.append(cut)
            self._begin()
        return cut.out

    def _begin(self) -> None:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        # Another engine's threads may be using the GPU meanwhile.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def _fixed(self, role: str, x: Tensor) -> Tensor:
        """Holding on to `x` itself would cost its memory again for every layer and every size."""
        return self._buffer(role, len(x), x.shape[1:], x.dtype).copy_(x)

    def _buffer(self, role: str, rows: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if (key := (role, dtype, *shape)) not in self._buffers:
            self._buffers[key] = torch.zeros(self._most_rows, *shape, dtype=dtype, device=self._device)
        return self._buffers[key][:rows]
