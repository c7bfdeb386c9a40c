"""A simulated replica: a real cache, and an engine that prefills one request at a time in arrival order."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

from kvcache import Chain, KvCacheConfig, KvCacheManager, LayerGroup, Lease, Tier, plan_memory
from kvcache.copies import PageHeader, Transfer
from kvcache.keys import Key
from kvcache.transfer.tasks import Task
from router.index.outbox import Outbox
from router.index.state import IndexState
from router.policy import Policy, Route
from router.status import ReplicaStatus, Speeds, TierUsage

_Result = TypeVar("_Result")


@dataclass(frozen=True, slots=True)
class Setup:
    replicas: int
    capacity_tokens: int  # Of each replica.
    policy: Policy = "cost"
    eviction: Literal["adaptive", "lru"] = "adaptive"
    tokens_per_block: int = 512
    prefill_tokens_per_s: float = 8_000
    fetch_tokens_per_s: float = 80_000  # 0 turns peer fetch off.


@dataclass(slots=True)
class SimulatedRequest:
    """A request on its way through the cluster. The last three fields are filled in as it goes."""

    arrival_s: float
    tokens: int
    chain: Chain
    route: Route
    hit_tokens: int = 0  # With those fetched.
    fetched_tokens: int = 0
    ttft_s: float = 0.0


class NoBytes:
    """A storage whose copies end at once. The replica charges for their time itself."""

    def __init__(self) -> None:
        self._started: list[Transfer] = []

    def start(self, transfer: Transfer) -> None:
        self._started.append(transfer)

    def finished(self) -> list[Transfer]:
        finished, self._started = self._started, []
        return finished

    def abandon(self, transfer: Transfer) -> None:
        """No copy lasts long enough to be given up."""

    def rewrite(self, header: PageHeader) -> None:
        """There is no disk tier."""

    def delete(self, header: PageHeader) -> None:
        """There is no disk tier."""

    def after_writes(self, call: Callable[[], None]) -> None:
        call()


class SimulatedReplica:
    def __init__(self, name: str, setup: Setup) -> None:
        self.queue: deque[SimulatedRequest] = deque()  # The first is running.
        self._setup = setup
        size = setup.tokens_per_block
        capacity = setup.capacity_tokens // size * size
        config = KvCacheConfig(
            tokens_per_block=size, max_tokens=capacity, eviction=setup.eviction, max_util_for_resume=1
        )
        plan = plan_memory([LayerGroup("attention", 1)], config, max_seq_len=capacity, max_batch_size=1)
        self._cache = KvCacheManager(plan, config, NoBytes(), epoch=name, clustered=True)
        self._outbox = Outbox(name)
        self._speeds = Speeds(0.0, setup.prefill_tokens_per_s, {"peer": setup.fetch_tokens_per_s})
        self._lease: Lease | None = None

    def start(self, peer: "SimulatedReplica | None", now: float) -> float:
        """Begin the first job, and return how many seconds it will take."""
        job, cache, setup = self.queue[0], self._cache, self._setup
        cache.advance(now)
        hit = cache.match(job.chain)
        fetch_s = 0.0
        if peer and job.route.fetch:
            own_tokens = hit.tokens
            self._fetch(peer, job.chain.keys[own_tokens // setup.tokens_per_block :], now)
            hit = cache.match(job.chain)
            job.fetched_tokens = hit.tokens - own_tokens
            fetch_s = job.fetched_tokens / setup.fetch_tokens_per_s
        job.hit_tokens = hit.tokens
        self._lease = cache.acquire(hit)
        placed = self._lease is not None and self._lease.prepare()
        assert placed, "a lone lease always fits"
        return fetch_s + max(1, job.tokens - hit.tokens) / setup.prefill_tokens_per_s

    def finish(self, now: float) -> SimulatedRequest:
        assert self._lease is not None
        job = self.queue.popleft()
        self._cache.advance(now)
        self._lease.commit(len(job.chain))
        self._lease.release()
        job.ttft_s = now - job.arrival_s
        return job

    def publish(self, index: IndexState, now: float) -> None:
        outbox = self._outbox
        if outbox.seq is not None:
            outbox.add_changes(self._cache.changes(outbox.seq))
        if outbox.seq is None:
            outbox.add_snapshot(self._cache.snapshot())
        outbox.add_heartbeat()
        status = self._status().encode()
        while outbox:
            outbox.settle(index.publish(outbox.first(status), now))

    def _status(self) -> ReplicaStatus:
        running = min(1, len(self.queue))
        return ReplicaStatus(
            running=running,
            waiting=len(self.queue) - running,
            decoding=0,
            queued_tokens=0,  # Only other ingresses need this, and there is one.
            max_batch_size=1,
            tiers={Tier.DEVICE.label: TierUsage(*self._cache.usage()[Tier.DEVICE])},
            speeds=self._speeds,
        )

    def _fetch(self, peer: "SimulatedReplica", keys: list[Key], now: float) -> None:
        export = peer._cache.export_pages(keys)
        if bundle := peer._outcome(export, now):
            self._outcome(self._cache.import_pages(bundle, urgent=True), now)

    def _outcome(self, task: Task[_Result], now: float) -> _Result | None:
        while not task.done:
            self._cache.advance(now)
        return task.result
