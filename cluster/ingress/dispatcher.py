"""The replicas as one engine: routes each request, and moves it if its replica fails."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from ray.serve.handle import DeploymentHandle

from actors.index import IndexAddress, open_index
from actors.meter import Reading, Ticket
from actors.peers import PeerFetch
from actors.requests import (
    CachePolicy,
    GenerateRequest,
    ModelInfo,
    QueueFullError,
    Request,
    ScoreRequest,
    UnavailableError,
    Update,
)
from actors.tracing import REQUEST_ID
from cluster.config import ClusterConfig
from cluster.ingress.failover import Progress
from cluster.ingress.purging import purge_everywhere
from cluster.ingress.roster import POLL_S, Roster
from kvcache.events import CacheEvent, PageRecord
from kvcache.keys import Chain, Scope
from kvcache.tiers import Tier
from router.follower import Follower
from router.index import IndexStore
from router.mirror import Mirror
from router.pinning import CALL_ERRORS, PinnedHandle
from router.policy import Route, Router

logger = logging.getLogger(__name__)

_REPLACEMENT_WAIT_S = 120.0  # How long a request that has begun waits when no replica is left.
_MAX_REFUSED_CALLS = 8
_EVENT_POLL_S = 0.2


class Dispatcher:
    """A `ClusterService`. Make it on the event loop that will use it."""

    def __init__(self, config: ClusterConfig, roster: Roster, index: IndexStore) -> None:
        self._config = config
        self._roster = roster
        self._index = index
        self._mirror = Mirror()
        self._router: Router | None = None
        self._streaming_events = True
        self._tasks = [asyncio.create_task(roster.run()), asyncio.create_task(self._follow_index())]

    async def _follow_index(self) -> None:
        await self._roster.wait_for_any(math.inf)  # Until then the index is empty, or is starting too.
        await Follower(self._index, self._mirror).run()

    @classmethod
    def connect(
        cls, config: ClusterConfig, replicas: DeploymentHandle[Any], index: IndexAddress
    ) -> "Dispatcher":
        return cls(config, Roster(PinnedHandle(replicas), config.model), open_index(index, replicas.app_name))

    async def settle(self) -> None:
        """Wait while there are replicas and none of them can be used yet."""
        await asyncio.sleep(POLL_S)
        while self._roster.handle.replicas() and not self._roster.serving():
            await asyncio.sleep(POLL_S)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._index.close()

    @property
    def info(self) -> ModelInfo:
        if self._roster.info is None:
            raise UnavailableError("the model is still loading; try again shortly")
        return self._roster.info

    async def ready(self) -> None:
        _ = self.info

    async def healthy(self) -> bool:
        if not self._roster.started:
            return False
        try:
            await self._roster.wait_for_any(0)  # As a new request would, in the midst of a rolling update.
        except UnavailableError:
            return False
        return True

    async def stream(self, request: Request) -> AsyncGenerator[Update, None]:
        progress = Progress(request, self._config.max_failovers)
        chain = self._reusable_chain(request)
        full: set[str] = set()
        refused_calls, arrived = 0, time.monotonic()
        while refused_calls < _MAX_REFUSED_CALLS:
            await self._roster.wait_for_any(_REPLACEMENT_WAIT_S if progress.begun else 0)
            router, route = self._route(request, chain, full)
            replica = route.replicas[0]
            ticket = self._ticket(route, chain, progress, time.monotonic() - arrived)
            try:
                async with aclosing(self._run(progress.remainder(), chain, route, ticket)) as updates:
                    async for update in updates:
                        router.first_token(route, time.monotonic())
                        yield progress.record(update)
                return
            except QueueFullError:
                full.add(replica)
                if full.issuperset(self._roster.serving()):
                    if not progress.begun:
                        raise
                    full.clear()
                    refused_calls += 1
                    await asyncio.sleep(1)
            except (UnavailableError, *CALL_ERRORS) as error:
                router.fail(route, time.monotonic())
                self._roster.suspect(replica)
                if isinstance(error, ConnectionRefusedError):
                    refused_calls += 1
                else:
                    logger.warning("Replica %s failed during a request (%s).", replica, type(error).__name__)
                    progress.lose_replica(others=len(self._roster.serving()))
            finally:
                router.finish(route, time.monotonic())
        raise UnavailableError("no replica accepted the request; try again shortly")

    def _route(self, request: Request, chain: Chain, full: set[str]) -> tuple[Router, Route]:
        if self._router is None:
            size, groups = self.info.tokens_per_block, self.info.groups
            self._router = Router(self._mirror, self._config.routing, tokens_per_block=size, groups=groups)
        if isinstance(request, ScoreRequest):
            tokens, max_tokens = len(request.query) + sum(map(len, request.items)), 1
        else:
            tokens, max_tokens = len(request.prompt), request.max_tokens
        hint = request.cache.routing_hint
        serving = self._roster.serving()
        among = [replica for replica in serving if replica not in full] or serving
        return self._router, self._router.route(
            chain.keys,
            tokens,
            time.monotonic(),
            max_tokens=max_tokens,
            store=request.cache.store,
            among=among,
            short_key=chain.key_at(len(chain)) if chain.tail else None,
            hint=chain.root + hint.encode("utf-8", "surrogatepass") if hint else None,
        )

    def _ticket(self, route: Route, chain: Chain, progress: Progress, age_s: float) -> Ticket:
        blocks = route.fetch.blocks.stop if route.fetch else route.hit_blocks
        predicted = min(blocks * chain.tokens_per_block, max(0, len(chain) - 1))
        return Ticket(
            REQUEST_ID.get(), age_s, predicted, route.routed_away, progress.losses > 0, progress.reported
        )

    async def _run(
        self, request: Request, chain: Chain, route: Route, ticket: Ticket
    ) -> AsyncGenerator[Update, None]:
        """One attempt, on the route's first replica."""
        replica, fetch = route.replicas[0], None
        if route.fetch:
            fetch = PeerFetch(route.fetch.peer, chain.keys[: route.fetch.blocks.stop])
        async with aclosing(self._roster.stream(replica, request, fetch, ticket)) as updates:
            async for update in updates:
                if route.routed_away and update.report and update.report.miss_reason:
                    update.report = replace(update.report, miss_reason="routed_away")
                yield update

    def _reusable_chain(self, request: Request) -> Chain:
        if isinstance(request, ScoreRequest):
            tokens = [] if request.item_first else request.query
        elif isinstance(request, GenerateRequest) and request.prompt_logprobs is not None:
            tokens = []
        else:
            tokens = request.prompt
        return self._chain(tokens if self._config.kv_cache.enable_block_reuse else [], request.cache)

    def _chain(self, tokens: list[int], policy: CachePolicy) -> Chain:
        return policy.chain(self.info.fingerprint, self.info.tokens_per_block, tokens)

    async def purge(self, scope: Scope) -> dict[str, int]:
        return await purge_everywhere(scope, self._roster, self._index)

    async def describe(self) -> list[dict[str, Any]]:
        return list((await self._roster.ask(self._roster.serving(), "describe")).values.values())

    async def readings(self) -> list[Reading]:
        found: dict[str, Reading] = (await self._roster.ask(self._roster.serving(), "reading")).values
        lags = {replica: time.monotonic() - view.status_at for replica, view in self._mirror.replicas.items()}
        return [reading._replace(index_lag_s=lags.get(replica)) for replica, reading in found.items()]

    async def lookup(self, tokens: list[int], policy: CachePolicy) -> dict[str, list[PageRecord]]:
        held = await self._roster.ask(self._roster.serving(), "lookup", self._chain(tokens, policy).keys)
        return {replica: pages for replica, pages in held.whole("the look-up").items() if pages}

    async def prefetch(self, tokens: list[int], policy: CachePolicy, tier: Tier) -> dict[str, int]:
        held = await self._roster.ask(
            self._roster.serving(), "prefetch", self._chain(tokens, policy).keys, tier
        )
        return {replica: blocks for replica, blocks in held.whole("the prefetch").items() if blocks}

    async def events(self) -> AsyncGenerator[tuple[str, str, CacheEvent | None], None]:
        pages = await self._roster.ask(self._roster.serving(), "events", None)
        positions = {replica: page.seq for replica, page in pages.values.items()}
        while self._streaming_events:
            await asyncio.sleep(_EVENT_POLL_S)
            # A replica that starts later is read from its first event.
            positions = {replica: positions.get(replica, 0) for replica in self._roster.handle.replicas()}
            reads = (self._roster.ask([replica], "events", seq) for replica, seq in positions.items())
            for answers in await asyncio.gather(*reads):
                for replica, page in answers.values.items():
                    positions[replica] = page.seq
                    for event in [None] if page.events is None else page.events:
                        yield replica, page.epoch, event

    def end_event_streams(self) -> None:
        """They never end by themselves, and would hold up a drain."""
        self._streaming_events = False
