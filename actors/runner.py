"""Runs steps on a loaded model."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from actors.backends.batch import Batch, Ints, Kind
from actors.backends.selection import create_backend
from actors.backends.threads import usable_cpus
from actors.config import EngineConfig
from actors.models.checkpoint import Checkpoint, ModelError
from actors.models.decoder import Decoder
from actors.models.fingerprint import fingerprint
from actors.models.layout import ModelLayout
from actors.models.readout import Head, Readout
from actors.models.warmup import largest_steps
from actors.models.weights import Weights
from actors.profiling import marked
from actors.step import PageCopy, Span, SpanResult, Step

__all__ = ["ModelLayout", "ModelRunner"]


class ModelRunner:
    """A model's weights on their device. One thread at a time may use it."""

    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, *, threads: int | None = None) -> None:
        threads = min(threads or usable_cpus(), usable_cpus())
        self.layout = layout = ModelLayout.of(checkpoint, config)
        self.end_tokens = frozenset(token for token in checkpoint.end_tokens if token < layout.vocab_size)
        self.defaults = checkpoint.defaults
        self._pages: Sequence[Tensor] = ()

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
        self._readout = Readout(self._ops, head)
        self.fingerprint = fingerprint(layout, weights.digest(threads))

    def attach(self, pages: Sequence[Tensor]) -> None:
        """Compute with these pages: for each group, uint8 [slots, page_bytes] on the runner's device."""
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

    def free_device_bytes(self, max_num_tokens: int, max_batch_size: int) -> int | None:
        """The GPU memory that the largest steps leave for pages, or None on a CPU. Call it before `attach`.

        Running them also compiles every kernel, so that no request waits for that.
        """
        if not self.layout.on_gpu:
            return None
        assert not self._pages, "the warm-up replaces the attached pages"
        torch.cuda.empty_cache()
        sizes = [group.page_bytes for group in self.layout.groups]
        self.attach([torch.zeros(1, size, dtype=torch.uint8, device=self.device) for size in sizes])
        try:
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

    @torch.inference_mode()
    def run(self, step: Step) -> list[SpanResult]:
        """Make the step's copies, compute its spans, and return a result for each span, in order."""
        if step.copies:
            with marked("copy pages"):
                for copy in step.copies:
                    self._copy(copy)
        results = self._compute(step.spans) if step.spans else []
        if self.layout.on_gpu:
            # The caller may now move these pages, and the next plan reuses FlashInfer's staging buffer.
            torch.cuda.current_stream(self.device).synchronize()
        return results

    def _load(
        self, checkpoint: Checkpoint, weights: Weights, threads: int
    ) -> tuple[Callable[[Batch], Tensor], Head]:
        layout = self.layout
        if layout.architecture.variation is not None:
            decoder = Decoder(layout.architecture, weights, self._ops, layout.context_tokens)
            return decoder.forward, decoder.head
        from actors.models.generic.model import GenericModel  # transformers' model code is slow to import.

        weights.check_unquantized()
        model = GenericModel(checkpoint, layout, self._ops, threads)
        return model.forward, model.head

    def _compute(self, spans: Sequence[Span]) -> list[SpanResult]:
        with marked("plan"):
            order = sorted(range(len(spans)), key=lambda index: Kind.of(spans[index]))
            groups, tokens_per_block = self.layout.architecture.groups, self.layout.tokens_per_block
            batch = Batch.of([spans[index] for index in order], groups, tokens_per_block)
            self._check(batch)
            self._ops.plan(batch)
        with marked("forward"):
            hidden = self._forward(batch)
        with marked("sample"):
            results = dict(zip(order, self._readout.read(hidden, batch), strict=True))
        return [results[index] for index in range(len(order))]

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
