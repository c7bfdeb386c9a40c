"""One ingress, its mirror of the index, and the replicas, driven by a trace's arrivals."""

import heapq
from collections.abc import Iterable, Iterator
from math import inf

from cluster.replay.replica import Setup, SimulatedReplica, SimulatedRequest
from cluster.replay.trace import TraceRequest
from kvcache import Chain, namespace_key
from router.index.follower import POLL_S
from router.index.mirror import Mirror
from router.index.state import IndexState
from router.layout import PageLayout
from router.policy import Candidates, Router

_ROOT = namespace_key("replay")


def replay(requests: Iterable[TraceRequest], setup: Setup) -> Iterator[SimulatedRequest]:
    """Yields each request as it gets its first token."""
    cluster = _Cluster(setup)
    for request in requests:
        yield from cluster.run_until(request.arrival_s)
        cluster.admit(request)
    yield from cluster.run_until(inf)


def chain_of(request: TraceRequest, tokens_per_block: int, most_blocks: int | None = None) -> Chain:
    chain = Chain(_ROOT, tokens_per_block)
    chain.extend_blocks(request.blocks[:most_blocks])
    return chain


class _Cluster:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        names = (f"replica-{number}" for number in range(setup.replicas))
        self._replicas = {name: SimulatedReplica(name, setup) for name in names}
        self._index = IndexState(lease_s=inf)  # Replicas publish only when a request is about to be routed.
        self._mirror = Mirror()
        self._mirrored_at = -inf
        self._router = Router(self._mirror, setup.policy, peer_fetch=setup.fetch_tokens_per_s > 0)
        self._layout = PageLayout(setup.tokens_per_block)
        self._ends: list[tuple[float, str]] = []

    def admit(self, request: TraceRequest) -> None:
        now, size = request.arrival_s, self._setup.tokens_per_block
        if now - self._mirrored_at >= POLL_S:
            self._refresh_mirror(now)
        # Of a prompt that is larger than a whole cache, only the start is kept.
        chain = chain_of(request, size, self._setup.capacity_tokens // size)
        among = Candidates(self._mirror.replicas, self._layout, chain.keys)
        route = self._router.route([among], request.tokens, now)
        queue = self._replicas[route.replicas[0]].queue
        queue.append(SimulatedRequest(now, request.tokens, chain, route))
        if len(queue) == 1:
            self._start(route.replicas[0], now)

    def run_until(self, moment: float) -> Iterator[SimulatedRequest]:
        while self._ends and self._ends[0][0] <= moment:
            now, name = heapq.heappop(self._ends)
            job = self._replicas[name].finish(now)
            self._router.first_token(job.route, now)
            self._router.finish(job.route, now)
            if self._replicas[name].queue:
                self._start(name, now)
            yield job

    def _start(self, name: str, now: float) -> None:
        replica = self._replicas[name]
        fetch = replica.queue[0].route.fetch
        seconds = replica.start(self._replicas[fetch.peer] if fetch else None, now)
        heapq.heappush(self._ends, (now + seconds, name))

    def _refresh_mirror(self, now: float) -> None:
        self._mirrored_at = now
        for replica in self._replicas.values():
            replica.publish(self._index, now)
        mirror = self._mirror
        for member in mirror.update(self._index.read(mirror.positions(), now), now):
            mirror.apply(member.replica, self._index.scan(member.replica))
            mirror.loaded(member)
        mirror.sweep()
