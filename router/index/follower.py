"""An ingress's side of the index: keeps its mirror current."""

import asyncio
import time

from router.index.contract import IndexStore
from router.index.mirror import Mirror
from router.index.outage import CALL_TIMEOUT_S, Outage
from router.index.records import BATCH_ITEMS, MOVE_BYTES, IndexedReplica

POLL_S = 0.2
_SLICE_BYTES = 4 * BATCH_ITEMS * MOVE_BYTES  # A few milliseconds of the event loop that serves requests.


class Follower:
    """Stamps what it hears with `time.monotonic()`, so the router must be given the same clock."""

    def __init__(self, store: IndexStore, mirror: Mirror) -> None:
        self._store = store
        self._mirror = mirror

    async def run(self) -> None:
        """Follow until cancelled. While the index is away, the mirror keeps what it last knew."""
        outage = Outage("read the index")
        while True:
            with outage.tolerated():
                await self.refresh()
            await asyncio.sleep(POLL_S)

    async def refresh(self) -> None:
        async with asyncio.timeout(CALL_TIMEOUT_S):
            members = await self._store.read(self._mirror.positions())
        for member in self._mirror.update(members, time.monotonic()):
            await self._load(member)
        while self._mirror.sweep():
            await asyncio.sleep(0)

    async def _load(self, member: IndexedReplica) -> None:
        """Pages may move during the scan. The log from before its start is replayed, and mends that."""
        cursor = 0
        while True:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                cursor, moves = await self._store.scan(member.replica, cursor)
            for start in range(0, len(moves), _SLICE_BYTES):
                self._mirror.apply(member.replica, moves[start : start + _SLICE_BYTES])
                await asyncio.sleep(0)
            if not cursor:
                break
        self._mirror.loaded(member)
