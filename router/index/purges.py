"""Keeps a replica's record of purges and the index's equal, so that none is lost while either is away."""

import asyncio
from typing import Protocol

from kvcache.purges import Purge, PurgeLog
from router.index.contract import IndexStore
from router.index.outage import CALL_TIMEOUT_S, Outage

POLL_S = 1.0


class Purgeable(Protocol):
    def known(self) -> PurgeLog: ...

    async def reconcile(self, purges: list[Purge], *, first: bool) -> None: ...


class PurgeSync:
    def __init__(self, store: IndexStore, replica: Purgeable) -> None:
        self._store = store
        self._replica = replica
        self._outage = Outage("read the record of purges")
        self._stamp = b""
        self._theirs = PurgeLog()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            await self.once()

    async def once(self) -> None:
        """No failure of the index comes out of it."""
        with self._outage.tolerated():
            async with asyncio.timeout(CALL_TIMEOUT_S):
                stamp, purges = await self._store.purges(
                    self._theirs.news(self._replica.known()), self._stamp
                )
            if purges is not None:
                await self._replica.reconcile(purges, first=not self._stamp)
                self._stamp, self._theirs = stamp, PurgeLog(purges)
