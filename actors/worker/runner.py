"""Runs steps on a loaded model."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actors.backends.batch import ForwardBatch, SpanKind
from actors.backends.staging import upload
from actors.config import EngineConfig
from actors.distributed.mesh import Mesh
from actors.models.checkpoint import Checkpoint
from actors.models.errors import ModelError
from actors.models.fingerprint import fingerprint, weights_id
from actors.models.layout import ModelLayout
from actors.requests import ModelInfo, UnavailableError
from actors.resources import usable_cpus
from actors.step import Span, SpanResult, Step
from actors.worker.model_shard import ModelShard
from actors.worker.profiling import marked
from actors.worker.ranks.executor import Executor
from actors.worker.ranks.launching import ChildRank, Launcher
from actors.worker.ranks.memory import SpreadMemory
from actors.worker.readout import Readout, StepReadout
from actors.worker.warmup import largest_steps
from kvcache import MemoryPlan
from kvcache.storage.memory import PageMemory

__all__ = ["ModelLayout", "ModelRunner"]


class _Launched(NamedTuple):
    order: list[int]  # For each span of the batch, its index in the step.
    reading: StepReadout

    def results(self) -> list[SpanResult]:
        results = dict(zip(self.order, self.reading.results(), strict=True))
        return [results[index] for index in range(len(results))]


class ModelRunner:
    """A model's weights on their devices. One thread at a time may use it.

    With several ranks it is the first, and has `launcher` start the rest. `threads` are for each.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: EngineConfig,
        *,
        threads: int | None = None,
        launcher: Launcher = ChildRank,
    ) -> None:
        threads = min(threads or max(1, usable_cpus() // config.ranks), usable_cpus())
        self.layout = layout = ModelLayout.of(checkpoint, config)
        self.end_tokens = frozenset(token for token in checkpoint.end_tokens if token < layout.vocab_size)
        self.defaults = checkpoint.defaults
        self._last: _Launched | None = None

        mesh = Mesh(layout.sharding)
        located = config.model_copy(
            update={"model": str(checkpoint.path.absolute()), "backend": layout.backend}
        )
        self.executor = None if mesh.alone else Executor(located, mesh, threads, launcher)
        try:
            self._shard = ModelShard(
                checkpoint, layout, threads, mesh, self.executor.together if self.executor else None
            )
            self.device = self._shard.ops.device
            self._readout = Readout(self._shard)
            digest = self._shard.weights.digest(threads)
            self.fingerprint, self.weights_id = fingerprint(layout, digest), weights_id(layout, digest)
            if self.executor:
                self.executor.assemble(self.device)
        except BaseException:
            if self.executor:
                self.executor.close()
            raise

    def close(self) -> None:
        if self.executor:
            if self.layout.on_gpu:
                self._shard.ops.attach(())  # Frees the graphs, which NCCL's groups would wait for.
            self.executor.close()

    def info(self, plan: MemoryPlan) -> ModelInfo:
        pages = self.fingerprint, plan.tokens_per_block, plan.groups
        vocab_size = self.layout.vocab_size
        return ModelInfo(
            *pages, vocab_size, plan.max_seq_len, self.end_tokens, self.defaults, self.weights_id
        )

    def allocate(self, plan: MemoryPlan) -> PageMemory:
        """The device and host tiers of all ranks."""
        if self.executor:
            return SpreadMemory(plan, self.device, self.layout.sharding, self.executor)
        return PageMemory(plan, self.device)

    def attach(self, pages: Sequence[Tensor], graph_rows: int = 0) -> None:
        """Compute with these pages: for each group, uint8 [slots, page_bytes] on the runner's device.

        With several ranks they come from `allocate`, and the others take their own from there.
        With `graph_rows`, where the layout `uses_graphs`, up to so many sequences decode in a CUDA graph.
        The runner then keeps each group's last slot for padding rows, and refuses a step that names it.
        """
        self._shard.attach(pages, graph_rows)

    def free_device_bytes(self, max_num_tokens: int, max_batch_size: int) -> int | None:
        """The memory that graphs and the largest steps leave for pages on each GPU, or None on a CPU.

        Call it before `attach`. Running them also loads every kernel, so that no request waits for that.
        """
        if not self.layout.on_gpu:
            return None
        try:
            self._shard.attach_scratch(min(max_batch_size, max_num_tokens))
            for step in largest_steps(self.layout, max_num_tokens, max_batch_size):
                self.run(step)
        except (torch.OutOfMemoryError, UnavailableError) as error:
            if "OutOfMemoryError" not in repr(error):  # An executor names the error of the rank that failed.
                raise
            raise ModelError(
                f"a step of {max_num_tokens} tokens does not fit the GPU; lower max_num_tokens"
            ) from None
        finally:
            self._shard.detach()
        return self._shard.free_bytes()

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
            self._shard.copy(step.copies)
        launched = self._last = self._compute(step.spans, before) if step.spans else None
        done = torch.cuda.current_stream(self.device).record_event() if self.layout.on_gpu else None

        def finish() -> list[SpanResult]:
            if done is not None:
                with self.executor.fatal() if self.executor else nullcontext():
                    done.synchronize()
            return launched.results() if launched else []

        return finish

    def _compute(self, spans: Sequence[Span], before: _Launched | None) -> _Launched:
        with marked("plan"):
            # Sequences that begin with the same page come together, so that a kernel can read it once.
            keys = [
                (SpanKind.of(span), *span.page_tables[0][:1]) if span.page_tables else () for span in spans
            ]
            order = sorted(range(len(spans)), key=keys.__getitem__)
            spans = [spans[index] for index in order]
            batch = self._shard.batch(spans)
            tokens = self._tokens(spans, batch, before)
        self._shard.forward(spans, batch, tokens)
        with marked("sample"):
            return _Launched(order, self._readout.read(spans, batch))

    def _tokens(self, spans: Sequence[Span], batch: ForwardBatch, before: _Launched | None) -> Tensor:
        """Those that the step before is still drawing go from it to this one without leaving the device."""
        tokens = upload(batch.tokens, self.device)
        sources = {at: span.token_from for at, span in enumerate(spans) if span.token_from is not None}
        if not sources:
            return tokens
        drawn = {before.order[at]: row for row, at in enumerate(before.reading.drawing)} if before else {}
        if before is None or not drawn.keys() >= set(sources.values()):
            raise ValueError("a span takes its token from one that drew none")
        pairs = np.array([batch.row_starts[list(sources)], [drawn[at] for at in sources.values()]], np.int64)
        rows, draws = upload(pairs, self.device)
        return tokens.index_copy(0, rows, before.reading.tokens()[draws].int())
