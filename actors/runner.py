"""Runs steps on a loaded model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actors.backends.batch import Batch, Ints, Kind
from actors.backends.cuda import CudaBackend
from actors.backends.selection import create_backend
from actors.backends.staging import upload
from actors.backends.threads import usable_cpus
from actors.config import EngineConfig
from actors.models.checkpoint import Checkpoint, ModelError
from actors.models.decoder import Decoder
from actors.models.fingerprint import fingerprint
from actors.models.layout import ModelLayout
from actors.models.readout import Head, Reading, Readout
from actors.models.warmup import largest_steps
from actors.models.weights import Weights
from actors.profiling import marked
from actors.step import PageCopy, Span, SpanResult, Step

__all__ = ["ModelLayout", "ModelRunner"]


class _Launched(NamedTuple):
    order: list[int]  # For each span of the batch, its index in the step.
    reading: Reading

    def results(self) -> list[SpanResult]:
        results = dict(zip(self.order, self.reading.results(), strict=True))
        return [results[index] for index in range(len(results))]


class ModelRunner:
    """A model's weights on their device. One thread at a time may use it."""

    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, *, threads: int | None = None) -> None:
        threads = min(threads or usable_cpus(), usable_cpus())
        self.layout = layout = ModelLayout.of(checkpoint, config)
        self.end_tokens = frozenset(token for token in checkpoint.end_tokens if token < layout.vocab_size)
        self.defaults = checkpoint.defaults
        self._pages: Sequence[Tensor] = ()
        self._last: _Launched | None = None

        weights = Weights(checkpoint, layout.weight_dtype)
        self._ops = create_backend(layout, threads)
        self.device = self._ops.device
        try:
            self._forward, head = self._load(checkpoint, weights, threads)
        except torch.OutOfMemoryError:
            size = f"{layout.weight_bytes / 2**30:.1f} GiB"
            raise ModelError(
                f"the weights of {checkpoint.name} ({size}) do not fit the GPU's free memory"
            ) from None
        self._readout = Readout(self._ops, head, layout.on_gpu)
        self.fingerprint = fingerprint(layout, weights.digest(threads))

    def attach(self, pages: Sequence[Tensor], graph_rows: int = 0) -> None:
        """Compute with these pages: for each group, uint8 [slots, page_bytes] on the runner's device.

        With `graph_rows`, where the layout `uses_graphs`, up to so many sequences decode in a CUDA graph.
        The runner then keeps each group's last slot for padding rows, and refuses a step that names it.
        """
        layout, groups = self.layout, self.layout.architecture.groups
        formats = [(layout.dtype, group.page_shape(layout.tokens_per_block)) for group in groups.attention]
        if groups.mamba:
            formats.append((torch.float32, groups.mamba.page_shape))
        pools = [
            pool.view(dtype).view(len(pool), *shape)
            for pool, (dtype, shape) in zip(pages, formats, strict=True)
        ]
        self._ops.attach(pools)
        self._pages = list(pages)
        if graph_rows and layout.uses_graphs:
            assert isinstance(self._ops, CudaBackend)
            with torch.inference_mode():
                self._ops.record_graphs(graph_rows, layout.context_tokens)
            self._pages = [pool[:-1] for pool in pages]

    def free_device_bytes(self, max_num_tokens: int, max_batch_size: int) -> int | None:
        """The GPU memory that graphs and the largest steps leave for pages, or None on a CPU.

        Call it before `attach`. Running them also loads every kernel, so that no request waits for that.
        """
        if not self.layout.on_gpu:
            return None
        assert not self._pages, "the warm-up replaces the attached pages"
        torch.cuda.empty_cache()
        sizes = [group.page_bytes for group in self.layout.groups]
        try:
            pages = [torch.zeros(2, size, dtype=torch.uint8, device=self.device) for size in sizes]
            self.attach(pages, min(max_batch_size, max_num_tokens))
            for step in largest_steps(self.layout, max_num_tokens, max_batch_size):
                self.run(step)
        except torch.OutOfMemoryError:
            raise ModelError(
                f"a step of {max_num_tokens} tokens does not fit the GPU; lower max_num_tokens"
            ) from None
        finally:
            self._pages = ()
        # torch's allocator still holds what those steps needed, so that does not count as free.
        return int(torch.cuda.mem_get_info(self.device)[0])

    def run(self, step: Step) -> list[SpanResult]:
        """Make the step's copies, compute its spans, and return a result for each span, in order."""
        return self.launch(step)()

    @torch.inference_mode()
    def launch(self, step: Step) -> Callable[[], list[SpanResult]]:
        """Queue a step behind the last one. The function waits for its end, and returns what `run` would.

        Until then the step's slots are in use. The step itself is not read after this call.
        """
        before, self._last = self._last, None
        if step.copies:
            with marked("copy pages"):
                for copy in step.copies:
                    self._copy(copy)
        launched = self._last = self._compute(step.spans, before) if step.spans else None
        done = torch.cuda.current_stream(self.device).record_event() if self.layout.on_gpu else None

        def finish() -> list[SpanResult]:
            if done is not None:
                done.synchronize()
            return launched.results() if launched else []

        return finish

    def _load(
        self, checkpoint: Checkpoint, weights: Weights, threads: int
    ) -> tuple[Callable[[Batch, Tensor], Tensor], Head]:
        layout = self.layout
        if layout.architecture.variation is not None:
            decoder = Decoder(layout.architecture, weights, self._ops, layout.context_tokens)
            return decoder.forward, decoder.head
        from actors.models.generic.model import GenericModel  # transformers' model code is slow to import.

        weights.check_unquantized()
        model = GenericModel(checkpoint, layout, self._ops, threads)
        return model.forward, model.head

    def _compute(self, spans: Sequence[Span], before: _Launched | None) -> _Launched:
        with marked("plan"):
            # Sequences that begin with the same page come together, so that a kernel can read it once.
            keys = [(Kind.of(span), *span.page_tables[0][:1]) if span.page_tables else () for span in spans]
            order = sorted(range(len(spans)), key=keys.__getitem__)
            groups, tokens_per_block = self.layout.architecture.groups, self.layout.tokens_per_block
            batch = Batch.of([spans[index] for index in order], groups, tokens_per_block)
            self._check(batch)
            self._ops.plan(batch)
            tokens = self._tokens(batch, before)
        with marked("forward"):
            hidden = self._forward(batch, tokens)
        with marked("sample"):
            return _Launched(order, self._readout.read(hidden, batch))

    def _tokens(self, batch: Batch, before: _Launched | None) -> Tensor:
        """Those that the step before is still drawing go from it to this one without leaving the device."""
        tokens = upload(batch.tokens, self.device)
        sources = {at: span.token_from for at, span in enumerate(batch.spans) if span.token_from is not None}
        if not sources:
            return tokens
        drawn = {before.order[at]: row for row, at in enumerate(before.reading.drawing)} if before else {}
        if before is None or not drawn.keys() >= set(sources.values()):
            raise ValueError("a span takes its token from one that drew none")
        pairs = np.array([batch.row_starts[list(sources)], [drawn[at] for at in sources.values()]], np.int64)
        rows, draws = upload(pairs, self.device)
        return tokens.index_copy(0, rows, before.reading.tokens()[draws].int())

    def _copy(self, copy: PageCopy) -> None:
        pool = self._pages[copy.group]
        # numpy wakes none of torch's threads, which would go on spinning beside the kernels' own.
        pages = pool.numpy() if pool.is_cpu else pool
        pages[copy.target] = pages[copy.source]

    def _check(self, batch: Batch) -> None:
        """Kernels trust their indices, so a wrong one must stop here."""
        _check_range("token", batch.tokens, self.layout.vocab_size)
        for span in batch.spans:
            for asked in span.targets, span.labels:
                if asked is not None and asked.tokens:
                    _check_range("token", np.array(asked.tokens, np.int32), self.layout.vocab_size)
        _check_range("position", batch.positions, self.layout.context_tokens)
        if not self._pages:
            raise ValueError("no pages are attached")
        tables = [*(table.slots for table in batch.tables), batch.state_slots]
        for slots, pool in zip(tables, self._pages, strict=False):
            _check_range("slot", slots, len(pool))


def _check_range(name: str, values: Ints, end: int) -> None:
    if values.min() < 0 or values.max() >= end:
        raise ValueError(f"a step has a {name} outside [0, {end})")
