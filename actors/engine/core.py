"""One model, its cache and its scheduler, behind a face that any thread or event loop may call."""

import asyncio
import logging
import os
import secrets
import threading
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import ExitStack
from itertools import count
from typing import Any, TypeVar

import torch

from actors.config import EngineConfig
from actors.engine.budget import context_per_cost
from actors.engine.grammar import Grammars
from actors.engine.intake import Intake
from actors.engine.loop import EngineLoop
from actors.engine.mailbox import Mailbox
from actors.engine.planning import largest_batch, plan_for_layout, step_tokens
from actors.engine.purging import Purger
from actors.engine.scheduler import Limits, Scheduler
from actors.engine.speed import StepClock
from actors.models.checkpoint import Checkpoint, ModelError
from actors.ranks.launching import ChildRank, Launcher
from actors.requests import GenerateRequest, ModelInfo, Request, Sampling, UnavailableError, Update
from actors.resources import usable_cpus
from actors.runner import ModelLayout, ModelRunner
from actors.step import Draw, Span, SpanResult, Step
from kvcache import CacheEvent, KvCacheManager, Tier
from kvcache.connector import Layout, load_connector
from kvcache.errands import Errand, PageBundle
from kvcache.events import Changes, PageRecord, SharedRetention, Snapshot
from kvcache.groups import blocks_for
from kvcache.keys import Key
from kvcache.manager import Census
from kvcache.purges import PurgeLog
from kvcache.storage import TieredStorage
from router.status import ReplicaStatus, Speeds, TierUsage

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_COUNTERS = ("computed_tokens", "preemptions", "recomputes", "offloads", "loads", "drops", "disk_errors")
_PROBE_TOKENS = 64
_LAST_STEP_S = 30.0


class EngineCore:
    def __init__(
        self,
        config: EngineConfig,
        *,
        replica_id: str = "local",
        replicas_on_host: int = 1,
        clustered: bool = False,
        shares: Mapping[str, float] | None = None,
        launcher: Launcher = ChildRank,
    ) -> None:
        self._config = config
        self._tenants = list(shares or [""])
        self._closing = threading.Lock()
        # Should the start fail, all is given back, so that another in this process finds the disk tier free.
        with ExitStack() as ranks, ExitStack() as stores:
            self._connector = load_connector(config.kv_cache.connector) if config.kv_cache.connector else None
            stores.callback(self._close_connector)
            self.checkpoint = Checkpoint.open(config.model, config.revision)
            layout = ModelLayout.of(self.checkpoint, config)
            if not layout.on_gpu:  # Refuse a quota before the wait for the weights.
                plan_for_layout(config, layout, None, replicas_on_host)
            elif config.ranks > 1 and launcher is ChildRank:
                _check_gpus(config.ranks)
            threads = max(1, usable_cpus() // (replicas_on_host * config.ranks))
            self._runner = ModelRunner(self.checkpoint, config, threads=threads, launcher=launcher)
            ranks.callback(self._runner.close)
            self._start(replica_id, replicas_on_host, clustered, shares, stores)
            self._stores = stores.pop_all()
            ranks.pop_all()

    def _start(
        self,
        replica_id: str,
        replicas_on_host: int,
        clustered: bool,
        shares: Mapping[str, float] | None,
        stores: ExitStack,
    ) -> None:
        config, layout = self._config, self._runner.layout
        budget = step_tokens(config, layout)
        free_bytes = self._runner.free_device_bytes(budget, largest_batch(config, layout))
        self.plan = plan = plan_for_layout(config, layout, free_bytes, replicas_on_host)
        for note in plan.notes:
            logger.warning("%s.", note)
        self.info = ModelInfo(
            self._runner.fingerprint,
            plan.tokens_per_block,
            plan.groups,
            layout.vocab_size,
            plan.max_seq_len,
            self._runner.end_tokens,
            self._runner.defaults,
            self._runner.weights_id,
        )
        self.epoch = secrets.token_hex(8)

        awake = threading.Event()
        self._storage = TieredStorage(
            plan,
            config.kv_cache,
            self.info.fingerprint,
            self._runner.device,
            awake.set,
            self._runner.allocate(plan),
        )
        stores.callback(self._storage.close)
        self._runner.attach(self._storage.memory.pages_with_scratch, min(plan.max_batch_size, budget))
        if self._connector:
            self._connector.worker.register(
                Layout(self.info.fingerprint, plan.tokens_per_block, plan.groups, self._storage.pages)
            )
        self._cache = KvCacheManager(
            plan,
            config.kv_cache,
            self._storage,
            epoch=self.epoch,
            clustered=clustered,
            headroom_tokens=budget,
            shares=shares,
            connector=self._connector,
            wake=awake.set,
        )
        restored = self._storage.scan()
        self._clock = self._time_steps(budget)
        self._cache.advance(time.monotonic())
        self._cache.restore(restored)
        self._intake = Intake(self._cache, self.info.fingerprint, layout.vocab_size, budget)
        self._grammars = Grammars(self.checkpoint.path, self.info)
        context = context_per_cost(layout.weight_bytes * config.tensor_parallel_size, plan)
        limits = Limits(budget, config.max_queued_requests, config.kv_cache.enable_block_reuse, context)
        purges = PurgeLog()
        self._scheduler = Scheduler(self._cache, limits, replica_id, purges)
        self._report()
        overlaps = layout.on_gpu if config.overlap_steps is None else config.overlap_steps
        self._loop = EngineLoop(
            self._cache, self._scheduler, self._launch, self._clock, awake, self._report, overlaps
        )
        self.purger = Purger(
            self._cache,
            self._scheduler,
            purges,
            self._storage.purge_records,
            self._loop.call,
            clustered,
            time.time(),
        )
        if crew := self._runner.crew:
            crew.serve(self._loop.refuse)
        self._loop.start()

    async def stream(self, request: Request, *, fetched: range = range(0)) -> AsyncGenerator[Update, None]:
        """`fetched` are the blocks that were just imported from a peer, to be reported as such."""
        matcher = await self._grammars.matcher(request) if isinstance(request, GenerateRequest) else None
        job, mailbox = self._intake.job_for(request, matcher), Mailbox()
        job.fetched = fetched
        self._loop.submit(job, mailbox)
        finished = False
        try:
            while not finished:
                update = await mailbox.take()
                finished = update.finish is not None
                yield update
        finally:
            if not finished:
                self._loop.cancel(job)

    def status(self) -> ReplicaStatus:
        return self._status

    def check_health(self) -> None:
        if self._loop.stopped is not None:
            raise UnavailableError(str(self._loop.stopped))
        if (stalled_s := time.monotonic() - self._loop.last_turn) > self._config.step_timeout_s:
            raise UnavailableError(f"the engine has been in one step for {stalled_s:.0f} s")

    @property
    def rank_pids(self) -> list[int]:
        return [os.getpid(), *(self._runner.crew.pids if self._runner.crew else ())]

    @property
    def event_seq(self) -> int:
        return self._cache.event_seq

    async def lookup(self, keys: list[Key]) -> list[PageRecord]:
        return await self._ask(lambda: self._cache.lookup(keys))

    async def prefetch(self, keys: list[Key], tier: Tier) -> int:
        return await self._ask(lambda: self._cache.prefetch(keys, tier))

    async def census(self) -> Census:
        return await self._ask(lambda: self._cache.census(self._tenants))

    async def events(self, after_seq: int) -> list[CacheEvent] | None:
        return [] if after_seq == self.event_seq else await self._ask(lambda: self._cache.events(after_seq))

    async def changes(self, after_seq: int) -> Changes | None:
        return await self._ask(lambda: self._cache.changes(after_seq))

    async def snapshot(self) -> Snapshot:
        return await self._ask(self._cache.snapshot)

    async def share_retention(self, verdicts: list[SharedRetention]) -> None:
        await self._ask(lambda: self._cache.share_retention(verdicts))

    async def export_pages(self, keys: list[Key]) -> PageBundle:
        return await self._send(lambda: self._cache.export_pages(keys)) or PageBundle()

    async def import_pages(self, bundle: PageBundle, *, urgent: bool) -> int:
        return await self._send(lambda: self._cache.import_pages(bundle, urgent=urgent)) or 0

    async def chains_above(self, priority: int) -> list[tuple[Key, list[Key]]]:
        return await self._ask(lambda: self._cache.chains_above(priority))

    def close(self) -> None:
        """Fail the open streams, and write what is worth keeping to disk within `shutdown_flush_s`."""
        if not self._closing.acquire(blocking=False):
            return
        try:
            if self._loop.stop(self._config.kv_cache.shutdown_flush_s, _LAST_STEP_S):
                self._stores.close()
        finally:
            self._runner.close()

    def _close_connector(self) -> None:
        try:
            if self._connector:
                self._connector.worker.close()
        except Exception:  # It may never have been registered, and must not hide why the start failed.
            logger.exception("The connector failed to close.")

    async def _ask(self, function: Callable[[], Result]) -> Result:
        result: Result = await asyncio.wrap_future(self._loop.call(function))
        return result

    async def _send(self, function: Callable[[], Errand[Result]]) -> Result | None:
        result: Any = await asyncio.wrap_future(self._loop.call(function))
        return result  # type: ignore[no-any-return]

    def _launch(self, step: Step) -> Callable[[], list[SpanResult]]:
        finish = self._on_device(lambda: self._runner.launch(step))
        return lambda: self._on_device(finish)

    def _on_device(self, work: Callable[[], Result]) -> Result:
        try:
            return work()
        except Exception as failure:
            if self._runner.layout.on_gpu and not isinstance(failure, UnavailableError):
                try:
                    torch.cuda.synchronize(self._runner.device)
                except RuntimeError as error:  # Such an error is permanent: every later step would fail too.
                    raise UnavailableError("the GPU has failed") from error
            raise

    def _time_steps(self, budget: int) -> StepClock:
        """Run a few steps on the empty pool, so that the router knows a speed before the first request."""
        clock, plan = StepClock(), self.plan
        most = min(_PROBE_TOKENS, budget, plan.max_seq_len, plan.tokens_per_block * plan.max_batch_size)
        for run, tokens in enumerate((1, 1, most)):
            tables = [[0]] * len(plan.groups)
            for pool in plan.pools:
                slots = [count(shard, plan.shards) for shard in range(plan.shards)]
                for group in pool.groups:
                    state = plan.groups[group].recurrent
                    blocks = range(1 if state else blocks_for(tokens, plan.tokens_per_block))
                    tables[group] = [next(slots[block % plan.shards]) for block in blocks]
            draw = Draw(Sampling(temperature=0), [0] * tokens, tokens)
            start = time.monotonic()
            self._runner.run(Step([Span([0] * tokens, 0, tables, draw)]))
            if run:  # The first touches every weight for the first time.
                clock.record(tokens, time.monotonic() - start)
        return clock

    def _report(self) -> None:
        scheduler, plan = self._scheduler, self.plan
        behind = [sum(strand.behind for strand in job.due()) for job in scheduler.running]
        queued = [*scheduler.preempted, *scheduler.waiting]
        step_s, token_s = self._clock.line()
        token_bytes = sum(group.page_bytes for group in plan.groups) / plan.tokens_per_block
        loads = {
            tier.label: speed / token_bytes for tier, speed in self._storage.load_bytes_per_s.copy().items()
        }
        counters = dict.fromkeys(_COUNTERS, 0) | self._cache.counters | dict(scheduler.counters)
        counters["disk_errors"] += self._storage.disk.damaged if self._storage.disk else 0
        self._status = ReplicaStatus(
            running=len(scheduler.running),
            waiting=len(queued),
            decoding=behind.count(1),
            queued_tokens=sum(behind) - behind.count(1) + sum(job.strands[0].behind for job in queued),
            max_batch_size=plan.max_batch_size,
            tiers={tier.label: TierUsage(*usage) for tier, usage in self._cache.usage().items()},
            speeds=Speeds(step_s, 1 / token_s, loads),
            counters=counters,
        )


def _check_gpus(ranks: int) -> None:
    """Child processes take the GPUs that follow the first."""
    if (gpus := torch.cuda.device_count()) and (gpus < ranks or torch.cuda.current_device()):
        raise ModelError(
            f"{ranks} ranks need the first {ranks} GPUs that this process sees, which are {gpus} in all, "
            "with the first as the current device; choose them with CUDA_VISIBLE_DEVICES"
        )
