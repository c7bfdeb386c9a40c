"""Runs steps on a loaded model."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from actors.backends.batch import Batch, Ints, Kind
from actors.backends.selection import create_backend
from actors.backends.threads import usable_cpus
from actors.config import EngineConfig
from actors.models.checkpoint import Checkpoint, ModelError
from actors.models.layout import ModelLayout
from actors.models.llama import Llama
from actors.models.readout import Readout
from actors.models.warmup import largest_steps
from actors.models.weights import Weights
from actors.profiling import marked
from actors.step import PageCopy, Span, SpanResult, Step

__all__ = ["ModelLayout", "ModelRunner"]


# Change it with the order of a page's contents, so that stored pages of the old order are never read.
_PAGE_LAYOUT = "layers, key or value, tokens, heads, dim"


class ModelRunner:
    """A model's weights on their device. One thread at a time may use it."""

    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, *, threads: int | None = None) -> None:
        threads = min(threads or usable_cpus(), usable_cpus())
        self.layout = layout = ModelLayout.of(checkpoint, config)
        self.end_tokens = frozenset(token for token in checkpoint.end_tokens if token < layout.vocab_size)
        self.defaults = checkpoint.defaults
        self._tokens_per_block = config.kv_cache.tokens_per_block
        self._pages: Sequence[Tensor] = ()

        weights = Weights(checkpoint, layout.weight_dtype)
        self._ops = create_backend(layout, self._tokens_per_block, threads)
        self.device = self._ops.device
        try:
            model = Llama(layout.architecture, weights, self._ops, layout.context_tokens)
        except torch.OutOfMemoryError:
            size = f"{layout.weight_bytes / 2**30:.1f} GiB"
            raise ModelError(
                f"the weights of {checkpoint.name} ({size}) do not fit the GPU's free memory"
            ) from None
        self._forward = self._ops.capture(model.forward)
        self._readout = Readout(self._ops, model.head)
        self.fingerprint = _fingerprint(layout, weights.digest(threads), self._tokens_per_block)

    def attach(self, pages: Sequence[Tensor]) -> None:
        """Compute with these pages: for each group, uint8 [slots, page_bytes] on the runner's device."""
        pools = [
            pool.view(self.layout.dtype).view(len(pool), *group.page_shape(self._tokens_per_block))
            for pool, group in zip(pages, self.layout.attention, strict=True)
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
            for step in largest_steps(self.layout, self._tokens_per_block, max_num_tokens, max_batch_size):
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

    def _compute(self, spans: Sequence[Span]) -> list[SpanResult]:
        with marked("plan"):
            order = sorted(range(len(spans)), key=lambda index: Kind.of(spans[index]))
            batch = Batch.of([spans[index] for index in order], self._tokens_per_block)
            self._check(batch)
            self._ops.plan(batch)
        with marked("forward"):
            hidden = self._forward(torch.from_numpy(batch.tokens).to(self.device, non_blocking=True))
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
        if not np.diff(batch.row_starts).all():
            raise ValueError("a span has no tokens")
        _check_range("token", batch.tokens, self.layout.vocab_size)
        for span in batch.spans:
            for asked in span.targets, span.labels:
                if asked is not None and asked.tokens:
                    _check_range("token", np.array(asked.tokens, np.int32), self.layout.vocab_size)
        _check_range("position", batch.positions, self.layout.context_tokens)
        if len(batch.tables) != len(self._pages):
            raise ValueError(
                f"a step has {len(batch.tables)} page tables for {len(self._pages)} attached pools"
            )
        for table, pool in zip(batch.tables, self._pages, strict=True):
            _check_range("slot", table, len(pool))


def _check_range(name: str, values: Ints, end: int) -> None:
    if values.min() < 0 or values.max() >= end:
        raise ValueError(f"a step has a {name} outside [0, {end})")


def _fingerprint(layout: ModelLayout, weights_digest: str, tokens_per_block: int) -> str:
    architecture = layout.architecture
    facts = {
        "weights": [weights_digest, str(layout.weight_dtype)],
        "attention": [[g.layers, g.query_heads, g.kv_heads, g.head_dim, g.scale] for g in layout.attention],
        # YaRN and LongRoPE take their factor from the context length when it is not given.
        "rope": [architecture.rope_parameters, layout.max_position_tokens],
        "layers": [architecture.rms_norm_eps, architecture.attention_bias, architecture.mlp_bias],
        "pages": [_PAGE_LAYOUT, str(layout.dtype), tokens_per_block],
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
