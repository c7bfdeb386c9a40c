"""Applies purges to one engine, and records them beside its disk tier once their files are gone."""

import asyncio
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from actors.engine.scheduler import Scheduler
from kvcache import KvCacheManager
from kvcache.keys import Scope
from kvcache.purges import Purge, PurgeLog
from kvcache.storage import TieredStorage


class Purger:
    """Make it after the disk tier is restored, and before the engine's thread starts."""

    def __init__(
        self,
        cache: KvCacheManager,
        scheduler: Scheduler,
        storage: TieredStorage,
        call: Callable[[Callable[[], Any]], Future[Any]],
        clustered: bool,
    ) -> None:
        self._cache = cache
        self._scheduler = scheduler
        self._storage = storage
        self._call = call
        self._lock = threading.Lock()  # For the log, which other threads read.
        own, neighbours = storage.disk.read_purges() if storage.disk else (PurgeLog(), [])
        self._log = own
        self._apply(neighbours, running=False)
        # The cluster may know of purges that came while this folder had no writer.
        cache.embargo = clustered and storage.disk is not None

    def known(self) -> PurgeLog:
        with self._lock:
            return PurgeLog(self._log)

    async def purge(self, purge: Purge) -> int:
        """Returns how many pages were held, once their files have been deleted."""
        return await self._run(lambda: self._apply([purge], running=True, also={purge.scope}))

    async def reconcile(self, purges: list[Purge], *, first: bool) -> None:
        """Catch up with the cluster's record. What the `first` look finds is from before this engine."""

        def catch_up() -> tuple[int, Future[None]]:
            outcome = self._apply(purges, running=not first)
            self._cache.embargo = False
            return outcome

        await self._run(catch_up)

    async def _run(self, function: Callable[[], tuple[int, Future[None]]]) -> int:
        pages, recorded = await asyncio.wrap_future(self._call(function))
        await asyncio.shield(asyncio.wrap_future(recorded))
        return int(pages)

    def _apply(
        self, purges: Iterable[Purge], *, running: bool, also: Iterable[Scope] = ()
    ) -> tuple[int, Future[None]]:
        with self._lock:
            scopes = self._log.merge(purges).union(also)
        recorded: Future[None] = Future()
        if not scopes:
            recorded.set_result(None)
            return 0, recorded
        pages = self._scheduler.purge(scopes) if running else self._cache.forget(scopes)
        log, disk = self.known(), self._storage.disk

        def record() -> None:
            try:
                if disk:
                    disk.purge_foreign(scopes)
                    disk.write_purges(log)
            finally:  # Unrecorded, it is only applied again after a restart.
                recorded.set_result(None)

        self._storage.after_writes(record)
        return pages, recorded
