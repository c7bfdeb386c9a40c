"""How a leader starts a follower, and the way to do that without Ray."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

_REAP_S = 5.0


class RankProcess(Protocol):
    def exited(self) -> bool: ...

    def kill(self) -> None:
        """Even if it hangs."""


# Has a new process run `follower.follow(folder, rank)`. Its GPU, if any, must be the first that it sees.
Launcher = Callable[[Path, int], RankProcess]


class ChildRank:
    """Rank r takes the r-th of the GPUs that the leader sees."""

    def __init__(self, folder: Path, rank: int) -> None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpu = str(rank) if visible is None else ",".join(visible.split(",")[rank : rank + 1])
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "actors.worker.ranks.follower", folder, str(rank)],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # After Ctrl-C, the leader still needs it to write the disk tier.
        )

    def exited(self) -> bool:
        return self._process.poll() is not None

    def kill(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # A driver that hangs can hold even a killed process.
            self._process.wait(_REAP_S)
