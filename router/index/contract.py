"""What every store of the index does."""

from typing import Protocol

from kvcache.purges import Purge
from router.index.records import IndexedReplica, IndexUpdate, Position, Receipt


class IndexStore(Protocol):
    """Any call may fail or hang while the store is away, and every call is safe to repeat."""

    async def publish(self, batch: IndexUpdate) -> Receipt:
        """Apply a batch once, renew the replica's lease, and return the verdicts that are due to it."""

    async def read(self, positions: dict[str, Position]) -> list[IndexedReplica]:
        """The live replicas, each with its moves since the reader's position."""

    async def scan(self, replica: str, cursor: int) -> tuple[int, bytes]:
        """The next cursor, and some of a replica's pages as moves. The cursor starts and ends at 0."""

    async def purges(self, new: list[Purge], stamp: bytes) -> tuple[bytes, list[Purge] | None]:
        """Add to the record of purges. Returns its stamp, and all of it unless that stamp was given."""

    async def leave(self, replica: str) -> None:
        """Forget a replica now, without waiting for its lease to end."""

    async def close(self) -> None:
        """Release this client's connections."""
