"""Which replicas can take requests, as Serve knows it. The index has no part in this, so it may be away."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any, NamedTuple

from actors.meter import Ticket
from actors.peers import PeerFetch
from actors.replica import Greeting
from actors.requests import ModelInfo, Request, UnavailableError, Update
from router.pinning import CALL_ERRORS, PinnedHandle

POLL_S = 0.2
_ANSWER_TIMEOUT_S = 5.0
_SILENCE_S = 10.0


class Answers(NamedTuple):
    """What came of asking several replicas. Each is in one of the two."""

    values: dict[str, Any]
    failures: dict[str, Exception]

    def whole(self, what: str) -> dict[str, Any]:
        """The values, if every replica gave one. `what` was asked for, as in "the purge"."""
        if self.failures:
            causes = (f"{name} ({_cause(error)})" for name, error in self.failures.items())
            raise UnavailableError(f"{what} failed on replica {', '.join(causes)}; send it again")
        return self.values


def _cause(error: Exception) -> str:
    """Ray's own errors quote tracebacks and addresses, which are not for clients."""
    cause = getattr(error, "cause", error)
    return str(cause) if isinstance(cause, UnavailableError) else "no answer"


class Roster:
    def __init__(self, handle: PinnedHandle, model: str = "") -> None:
        self.handle = handle
        self._model = model
        self.info: ModelInfo | None = None
        self.started = False  # All replicas have been up at once, or the cluster served before this ingress.
        self._greeted: set[str] = set()
        self._met: set[str] = set()  # Have answered once, whatever became of them.

    def serving(self) -> list[str]:
        return [replica for replica in self.handle.replicas() if replica in self._greeted]

    def suspect(self, replica: str) -> None:
        """Leave a replica out until it answers again. Serve takes seconds to notice a death."""
        self._greeted.discard(replica)

    async def run(self) -> None:
        while True:
            running = self.handle.replicas()
            self._greeted.intersection_update(running)
            greetings: dict[str, Greeting] = (await self.ask(set(running) - self._greeted, "greet")).values
            self._met = self._met.intersection(running).union(greetings)
            # In an update to another model, the other one's replicas would misread this ingress's tokens.
            greetings = {replica: each for replica, each in greetings.items() if each.model == self._model}
            self._greeted.update(greetings)
            for greeting in greetings.values():
                self.info = greeting.info
                self.started |= greeting.has_served or len(self._greeted) >= greeting.replicas
            await asyncio.sleep(POLL_S)

    async def wait_for_any(self, timeout_s: float) -> None:
        """A rolling update stops the last old replica as the first new one starts: wait for its greeting."""
        began = time.monotonic()
        while not self.serving():
            newcomers = not self._met.issuperset(self.handle.replicas())
            if time.monotonic() - began >= max(timeout_s, _ANSWER_TIMEOUT_S if newcomers else 0):
                raise UnavailableError("no replica is running; try again shortly")
            await asyncio.sleep(POLL_S)

    async def ask(self, replicas: Iterable[str], method: str, *args: Any) -> Answers:
        answers = Answers({}, {})

        async def ask_one(replica: str) -> None:
            try:
                async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                    answers.values[replica] = await self.handle.call(replica, method, *args)
            except (UnavailableError, *CALL_ERRORS) as error:
                answers.failures[replica] = error

        await asyncio.gather(*map(ask_one, replicas))
        return Answers(*(dict(sorted(part.items())) for part in answers))

    async def stream(
        self, replica: str, request: Request, fetch: PeerFetch | None, ticket: Ticket
    ) -> AsyncGenerator[Update, None]:
        async with aclosing(self.handle.stream(replica, "stream", request, fetch, ticket)) as updates:
            while (update := await self._next(replica, updates)) is not None:
                if isinstance(update, Exception):
                    raise update
                yield update

    async def _next(self, replica: str, updates: AsyncGenerator[Any, None]) -> Any:
        """A host that loses power closes no connection. Give up once Serve drops a replica that is silent."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if replica in self.handle.replicas():
                timer = loop.call_later(_SILENCE_S, check)
            else:
                limit.reschedule(loop.time())

        async with asyncio.timeout(None) as limit:
            timer = loop.call_later(_SILENCE_S, check)
            try:
                return await anext(updates, None)
            finally:
                timer.cancel()
