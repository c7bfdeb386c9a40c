"""Keeps a background loop alive while the index is away, and logs each outage once."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

CALL_TIMEOUT_S = 5.0

logger = logging.getLogger(__name__)


class Outage:
    def __init__(self, activity: str) -> None:
        self._activity = activity
        self.ongoing = False

    @contextmanager
    def tolerated(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each store, and the transport to it, has errors of its own.
            if not self.ongoing:
                cause = f"{type(error).__name__}: {error}"
                logger.warning("Cannot %s (%s). Requests are still served.", self._activity, cause)
            self.ongoing = True
        else:
            if self.ongoing:
                logger.info("Can %s again.", self._activity)
            self.ongoing = False
        # redis-py sends under `wait_for`, which in Python 3.11 can swallow a cancellation.
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError
