"""An ingress's side of the store, which keeps an outage from slowing its requests."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from actors.requests import UnavailableError
from cluster.api.store.contract import ResponseStore
from kvcache.keys import KEY_BYTES, Key

logger = logging.getLogger(__name__)

T = TypeVar("T")

TIMEOUT_S = 2.0
_PROBE_S = 0.1
_TRANSFERS_AT_ONCE = 2  # For each tenant.
_AWAY = "the store of responses does not answer; try again shortly"


class StoreClient:
    """Once a call has failed, others fail at once, until a probe in the background gets an answer."""

    def __init__(self, store: ResponseStore) -> None:
        self._store = store
        self._away = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._transfers: defaultdict[Key, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_TRANSFERS_AT_ONCE)
        )

    async def ask(self, call: Callable[[ResponseStore], Awaitable[T]]) -> T:
        if self._away:
            raise UnavailableError(_AWAY)
        try:
            async with asyncio.timeout(TIMEOUT_S):
                return await call(self._store)
        except Exception as error:  # Each store, and the transport to it, has errors of its own.
            if not self._away:  # Their messages may quote a command, and so users' text.
                logger.warning("Cannot reach the store of responses (%s).", type(error).__name__)
                self._away = True
                self._start(self._probe())
            raise UnavailableError(_AWAY) from None

    async def transfer(self, tenant: Key, call: Callable[[ResponseStore], Awaitable[T]]) -> T:
        """For a call that carries text. It waits here, since a backlog in the store times out everyone's."""
        async with self._transfers[tenant]:
            return await self.ask(call)

    def abandon(self, tenant: Key, name: str) -> None:
        """Give up a reservation without waiting. If that fails, it expires."""

        async def delete() -> None:
            with suppress(UnavailableError):
                await self.ask(lambda store: store.delete(tenant, name))

        self._start(delete())

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _probe(self) -> None:
        task = asyncio.current_task()
        while task and not task.cancelling():  # redis-py can swallow a cancellation.
            with suppress(Exception):
                async with asyncio.timeout(TIMEOUT_S):
                    await self._store.find(bytes(KEY_BYTES), "probe")
                logger.info("Can reach the store of responses again.")
                self._away = False
                return
            await asyncio.sleep(_PROBE_S)
