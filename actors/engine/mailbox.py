"""Handing results from the engine's thread to a reader on some event loop."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from actors.requests import Update


class Mailbox:
    """Holds one update, into which later ones are merged: a slow reader costs no more than its own answer."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.arrived = asyncio.Event()
        self._lock = threading.Lock()
        self._update: Update | None = None
        self._error: Exception | None = None

    def put(self, update: Update | None, error: Exception | None) -> bool:
        """True if the reader has to be woken."""
        with self._lock:
            self._error = self._error or error
            held = self._update
            if held is not None and update is not None:
                held.extend(update)
            self._update = held or update
        return held is None

    async def take(self) -> Update:
        while True:
            self.arrived.clear()
            with self._lock:
                update, self._update = self._update, None
                error = self._error
            if update is not None:
                return update
            if error is not None:
                raise error
            await self.arrived.wait()


def wake(mailboxes: Iterable[Mailbox]) -> None:
    """One call into each event loop, however many of its readers have mail."""
    events: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Event]] = defaultdict(list)
    for mailbox in mailboxes:
        events[mailbox.loop].append(mailbox.arrived)
    for loop, each in events.items():
        with suppress(RuntimeError):  # The loop has closed, and its readers with it.
            loop.call_soon_threadsafe(_set_all, each)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
