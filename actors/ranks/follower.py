"""The life of a rank other than the first. It keeps nothing that must last, and ends with its leader."""

import json
import logging
import os
import select
import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from actors.config import EngineConfig
from actors.importing import long_lived
from actors.ranks.channel import ORDERS, Link

logger = logging.getLogger(__name__)

_PULSE_S = 0.25


def follow(folder: Path, rank: int, leave: Callable[[int], None] = os._exit) -> None:
    """`leave` ends the process from any thread, since the one that computes may be stuck on the GPU."""
    orders = json.loads((folder / ORDERS).read_text())
    link = Link.connect(folder, rank)
    speaking = threading.Lock()

    def say(complaint: str | None) -> None:
        with speaking:
            link.pulse.send(complaint)

    def beat() -> None:
        leader = select.poll()
        leader.register(link.pulse.socket, select.POLLIN)
        with suppress(OSError):
            while not leader.poll(1000 * _PULSE_S):  # The leader never speaks here, but to hang up.
                say(None)
        shutil.rmtree(folder, ignore_errors=True)  # The leader may have been killed.
        leave(0)

    def guarded(work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if not isinstance(error, ConnectionError):  # That is usually the leader hanging up.
                logger.exception("Rank %d has failed.", rank)
            with suppress(OSError):
                say(f"{type(error).__name__}: {error}")
            pulse.join()

    def work() -> None:
        with long_lived():  # Only now, so that the leader hears a pulse while torch loads.
            from actors.ranks.hand import Hand

        hand = Hand(EngineConfig.model_validate(orders["config"]), rank, orders["threads"])
        threading.Thread(target=guarded, args=[lambda: hand.serve_copies(link.copies)], daemon=True).start()
        link.calls.send(os.getpid())
        hand.serve_calls(link.calls)

    pulse = threading.Thread(target=beat, name="saltern-pulse", daemon=True)
    pulse.start()
    guarded(work)


if __name__ == "__main__":
    follow(Path(sys.argv[1]), int(sys.argv[2]))
