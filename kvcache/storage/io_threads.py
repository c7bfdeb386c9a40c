"""Threads that run calls in order."""

import logging
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

logger = logging.getLogger(__name__)
_QUIET_S = 60.0  # Between two log lines about failures.
_PAGE_FAILURE = "A cache page could not be moved, and may have to be computed again"


class IoThreads:
    """The threads are daemons, so that a hung disk cannot keep the process alive."""

    def __init__(self, name: str, threads: int = 1, failure: str = _PAGE_FAILURE) -> None:
        self.calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._failure = failure
        self._quiet_until = 0.0
        self._threads: list[threading.Thread] = []
        try:
            for _ in range(threads):
                (thread := threading.Thread(target=self._run, name=name, daemon=True)).start()
                self._threads.append(thread)
        except BaseException:
            self.close(time.monotonic() + 1)
            raise

    def attempt(self, call: Callable[[], None]) -> None:
        try:
            call()
        except Exception as error:  # The calls behind it must still run.
            if time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _QUIET_S
                logger.warning("%s: %s", self._failure, error)

    def close(self, deadline: float) -> bool:
        """Finish what is queued. False if that took past the deadline."""
        for _ in self._threads:
            self.calls.put(None)
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def _run(self) -> None:
        while call := self.calls.get():
            self.attempt(call)
