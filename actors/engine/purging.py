"""Applies purges to one engine, and records them beside its disk tier once their files are gone."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from actors.engine.scheduler import Scheduler
from actors.requests import UnavailableError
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
        self._log = scheduler.purges = own
        self._started_at = time.time()
        self._apply(neighbours, running=False)
        # The cluster may know of purges that came while this replica was down.
        cache.embargo = clustered

    def known(self) -> PurgeLog:
        with self._lock:
            return PurgeLog(self._log)

    async def purge(self, purge: Purge) -> int:
        """Returns how many pages were held, once their files have been deleted."""
        return await self._run(lambda: self._apply([purge], running=True, also={purge.scope}))

    async def reconcile(self, purges: list[Purge], *, first: bool) -> None:
        """Catch up with the cluster's record."""

        def catch_up() -> tuple[int, Future[None]]:
            if first:
                self._apply([purge for purge in purges if purge.at < self._started_at], running=False)
                # No replica may have lived to finish them there.
                self._cache.purge_connector(dict(self.known()))
            self._cache.embargo = False
            return self._apply(purges, running=True)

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
            except OSError as error:
                recorded.set_exception(UnavailableError(f"the disk tier could not be purged: {error}"))
            else:
                recorded.set_result(None)

        self._storage.after_writes(record)
        return pages, recorded
