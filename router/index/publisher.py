"""A replica's side of the index: sends its cache's changes, and brings back the verdicts on retention."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from kvcache.events import Changes, SharedRetention, Snapshot
from router.index.contract import IndexStore
from router.index.outage import CALL_TIMEOUT_S, Outage
from router.index.outbox import Outbox
from router.status import ReplicaStatus

# A claim reaches another copy after at most one poll here and one heartbeat there.
POLL_S = 0.1
HEARTBEAT_S = 0.3
_STEP_HEARTBEAT_S = 1.0
_LEAVE_TIMEOUT_S = 1.0

Result = TypeVar("Result")


class Source(Protocol):
    async def changes(self, after_seq: int) -> Changes | None: ...

    async def snapshot(self) -> Snapshot: ...

    async def share_retention(self, verdicts: list[SharedRetention]) -> None: ...

    def status(self) -> ReplicaStatus: ...


class Publisher:
    def __init__(self, store: IndexStore, replica_id: str, source: Source) -> None:
        self._store = store
        self._replica_id = replica_id
        self._source = source
        self._outbox = Outbox(replica_id)
        self._outage = Outage("publish to the index")
        self._sent_at = 0.0
        self._sent_requests = 0

    async def run(self) -> None:
        """Publish until cancelled, then leave the index. No failure of the index ends it."""
        try:
            while True:
                with self._outage.tolerated():
                    await self._round()
                await asyncio.sleep(HEARTBEAT_S if self._outage.ongoing else POLL_S)
        finally:
            with suppress(Exception):  # The lease ends by itself if this fails.
                async with asyncio.timeout(_LEAVE_TIMEOUT_S):
                    await self._store.leave(self._replica_id)

    async def _round(self) -> None:
        outbox = self._outbox
        if not outbox:  # While the index is away, changes wait in the cache's own bounded buffer.
            await self._collect()
        await self._send()
        if verdicts := outbox.take_verdicts():
            await self._keeping_lease(self._source.share_retention(verdicts))

    async def _collect(self) -> None:
        outbox = self._outbox
        if outbox.seq is not None:
            outbox.add_changes(await self._keeping_lease(self._source.changes(outbox.seq)))
        if outbox.seq is None:
            outbox.add_snapshot(await self._source.snapshot())
        status = self._source.status()
        load_changed = status.running + status.waiting != self._sent_requests
        if load_changed or time.monotonic() - self._sent_at >= HEARTBEAT_S:
            outbox.add_heartbeat()

    async def _send(self) -> None:
        outbox = self._outbox
        while outbox:
            status = self._source.status()
            async with asyncio.timeout(CALL_TIMEOUT_S):
                outbox.settle(await self._store.publish(outbox.first(status.encode())))
            self._sent_at, self._sent_requests = time.monotonic(), status.running + status.waiting

    async def _keeping_lease(self, call: Coroutine[Any, Any, Result]) -> Result:
        """The source answers only between steps, and a step may be longer than the lease."""
        answer = asyncio.create_task(call)
        try:
            while not (await asyncio.wait([answer], timeout=_STEP_HEARTBEAT_S))[0]:
                with self._outage.tolerated():
                    self._outbox.add_heartbeat()
                    await self._send()
            return answer.result()
        finally:
            answer.cancel()
