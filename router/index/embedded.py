"""The index without Redis: one process holds it for the whole cluster."""

import time
from collections.abc import Callable

from kvcache.purges import STAMP_BYTES, Purge, PurgeLog
from router.index.records import LEASE_S, IndexedReplica, IndexUpdate, Position, Receipt
from router.index.state import IndexState


class EmbeddedStore:
    """An `IndexStore`. Its arguments and results are plain data, so it can be hosted as an actor."""

    def __init__(self, *, lease_s: float = LEASE_S, clock: Callable[[], float] = time.monotonic) -> None:
        self._state = IndexState(lease_s)
        self._clock = clock
        self._purges = PurgeLog()
        self._stamp = b""

    async def publish(self, batch: IndexUpdate) -> Receipt:
        return self._state.publish(batch, self._clock())

    async def read(self, positions: dict[str, Position]) -> list[IndexedReplica]:
        return self._state.read(positions, self._clock())

    async def scan(self, replica: str, cursor: int) -> tuple[int, bytes]:
        return 0, self._state.scan(replica)

    async def purges(self, new: list[Purge], stamp: bytes) -> tuple[bytes, list[Purge] | None]:
        if self._purges.merge(new) or not self._stamp:
            self._stamp = self._purges.encode()[:STAMP_BYTES]
        return self._stamp, None if stamp == self._stamp else list(self._purges)

    async def leave(self, replica: str) -> None:
        self._state.leave(replica, self._clock())

    async def close(self) -> None:
        """There is no connection to release."""
