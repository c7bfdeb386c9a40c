"""`python -m cluster.bench.step`: the host's time for a decode step, with no forward pass and no draw."""

import json
import math
import random
import time

import torch

from actors.backends.groups import AttentionSpec, GroupSpecs
from actors.engine.intake import Intake
from actors.engine.scheduler import Scheduler, SchedulerLimits
from actors.engine.scheduler_output import SchedulerOutput
from actors.requests import GenerateRequest, Sampling
from actors.worker.batch_builder import BatchBuilder
from actors.worker.persistent_batch import PersistentBatch
from actors.worker.results import PendingResult
from actors.worker.samplers.host import HostSampler
from cluster.bench.cache import empty_cache, filled_cache

_VOCAB = 128_256
_BUDGET = 8192
_STEPS = 512


class _Host:
    """The engine's loop, less the model. In a `full` cache every new block evicts a page."""

    def __init__(self, sequences: int, context: int, *, rows: bool, full: bool) -> None:
        self._rng = random.Random(0)
        pages = 2 * sequences * context // 16
        self._cache = cache = filled_cache(pages, self._rng) if full else empty_cache(pages)
        self._intake = Intake(cache, "bench", _VOCAB, _BUDGET)
        self.scheduler = Scheduler(
            cache, SchedulerLimits(_BUDGET, sequences, rows_from=1 if rows else math.inf), "bench"
        )
        groups = GroupSpecs(AttentionSpec(layers=32, query_heads=32, kv_heads=8, head_dim=128, scale=1.0))
        builder = BatchBuilder(groups, cache.plan.tokens_per_block, 2 * context, _VOCAB)
        builder.pool_slots = [pages]
        self._batch = PersistentBatch(builder, HostSampler(_VOCAB), torch.device("cpu"))
        self._draws = torch.randint(1, _VOCAB, (61, sequences), dtype=torch.int32)
        self._steps = 0
        self._ahead: tuple[SchedulerOutput, PendingResult] | None = None

    def submit(self, context: int, sampling: Sampling) -> None:
        # Lengths differ, so that block ends are spread over the steps.
        prompt = self._rng.choices(range(_VOCAB), k=context - self._rng.randrange(16))
        request = GenerateRequest(prompt, context, sampling, stop_tokens=frozenset([0]))
        self.scheduler.submit(self._intake.job_for(request))

    def step(self) -> SchedulerOutput:
        scheduler = self.scheduler
        self._cache.advance(time.monotonic())
        flight = self._ahead or self._launch(scheduler.plan())
        assert flight is not None
        batch, pending = flight
        self._ahead = self._launch(scheduler.plan_ahead(batch))
        self._cache.advance(time.monotonic())
        scheduler.apply(batch, pending.result())
        for job in scheduler.changed:
            job.update = None
        scheduler.changed.clear()
        return batch

    def _launch(self, batch: SchedulerOutput | None) -> tuple[SchedulerOutput, PendingResult] | None:
        if batch is None or (prepared := self._batch.prepare(batch.step)) is None:
            return None
        self._steps += 1
        tokens = self._draws[self._steps % len(self._draws), : len(prepared.draw_rows)]
        self._batch.keep(prepared, tokens)
        return batch, PendingResult(prepared, tokens)


@torch.inference_mode()
def step_ms(
    sampling: Sampling, *, rows: bool = True, full: bool = True, sequences: int = 256, context: int = 2048
) -> float:
    """The mean over consecutive steps, in the thread's own time, with the garbage collector on."""
    host = _Host(sequences, context, rows=rows, full=full)
    for _ in range(sequences):
        host.submit(context, sampling)
    while host.step().tokens != sequences or host.scheduler.waiting:
        pass
    start = time.thread_time()
    tokens = sum(host.step().tokens for _ in range(_STEPS))
    assert tokens == _STEPS * sequences
    return 1000 * (time.thread_time() - start) / _STEPS


def main() -> None:
    report = {
        "step_ms": step_ms(Sampling()),
        "step_with_room_ms": step_ms(Sampling(), full=False),
        "penalised_step_ms": step_ms(Sampling(repetition_penalty=1.1)),
        "slow_twin_step_ms": step_ms(Sampling(), rows=False),
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
