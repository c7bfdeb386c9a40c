"""The life of a rank other than the first. It keeps nothing that must last, and ends with its leader."""

import json
import logging
import os
import selectors
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from actors.config import EngineConfig
from actors.worker.importing import long_lived
from actors.worker.ranks.channel import ORDERS, Link

logger = logging.getLogger(__name__)

_PULSE_S = 0.25
_LONGEST_WAIT_S = 86400.0  # A selector cannot take infinity.


def follow(
    folder: Path, rank: int, leave: Callable[[int], None] = os._exit, *, kills_frozen_leader: bool = False
) -> None:
    """`leave` ends the process from any thread, since the one that computes may be stuck on the GPU."""
    orders = json.loads((folder / ORDERS).read_text())
    link = Link.connect(folder, rank)
    speaking = threading.Lock()

    def say(complaint: str | None) -> None:
        with speaking:
            link.pulse.send(complaint)

    def beat() -> None:
        with selectors.DefaultSelector() as selector, suppress(OSError):
            selector.register(link.pulse.socket, selectors.EVENT_READ)
            patience_s = None  # The leader answers only once it has its own weights.
            while True:
                say(None)
                if not selector.select(patience_s if kills_frozen_leader else None):
                    logger.error("Rank 0 has been silent for %g s, so rank %d ends it.", patience_s, rank)
                    os.kill(orders["leader"], signal.SIGKILL)  # Its socket is open, so the id is not stale.
                patience_s = min(link.pulse.receive(), _LONGEST_WAIT_S)
                time.sleep(_PULSE_S)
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
        with long_lived():  # Only now, so that the pulse does not wait for torch.
            from actors.worker.ranks.rank_worker import RankWorker

        worker = RankWorker(EngineConfig.model_validate(orders["config"]), rank, orders["threads"])
        threading.Thread(target=guarded, args=[lambda: worker.serve_copies(link.copies)], daemon=True).start()
        link.calls.send(os.getpid())
        worker.serve_calls(link.calls)

    pulse = threading.Thread(target=beat, name="saltern-pulse", daemon=True)
    pulse.start()
    guarded(work)


if __name__ == "__main__":
    follow(Path(sys.argv[1]), int(sys.argv[2]))
