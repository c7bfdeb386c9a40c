"""The leader's hold on the other ranks: it starts them, tells them what to do, watches them and ends them."""

import json
import logging
import os
import selectors
import shutil
import socket
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from actors.config import EngineConfig
from actors.distributed.mesh import Mesh
from actors.requests import UnavailableError
from actors.worker.ranks.channel import ORDERS, SOCKET, Channel, Link, encode
from actors.worker.ranks.launching import Launcher, RankProcess

logger = logging.getLogger(__name__)

_POLL_S = 0.2
_LAST_WORDS_S = 1.0
_START_S = 300.0
_ABORT_S = 5.0
_LONGEST_PARENT = 64  # A socket's path ends at 103 characters.


class Executor:
    """No rank can be replaced alone, since each holds part of every sequence. Any failure ends them all."""

    def __init__(self, config: EngineConfig, mesh: Mesh, threads: int, launch: Launcher) -> None:
        """Returns at once, so that the leader loads its weights while the others load theirs."""
        self.links: list[Link] = []  # These and the next, of rank 1 onward.
        self.pids: list[int] = []
        self._on_failure: Callable[[UnavailableError], None] = lambda error: None
        self._config = config
        self._mesh = mesh
        self._failure: str | None = None
        self._ended = threading.Event()
        self._ending = threading.Lock()
        # Until `serve`, since importing, loading and warming up take longer than any step.
        self._silence_s = self._patience_s = max(_START_S, config.step_timeout_s)
        self._waits: dict[object, float] = {}  # When each `fatal` block that is open began.
        self._aborts: list[threading.Thread] = []
        self._processes: list[RankProcess] = []
        parent = tempfile.gettempdir()
        parent = parent if len(parent) <= _LONGEST_PARENT else "/tmp"
        self._folder = Path(tempfile.mkdtemp(prefix="saltern-ranks-", dir=parent))
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(str(self._folder / SOCKET))
            self._listener.listen(len(Link._fields) * config.ranks)
            settings = config.model_dump(mode="json", exclude_unset=True)
            orders = {"config": settings, "threads": threads, "leader": os.getpid()}
            (self._folder / ORDERS).write_text(json.dumps(orders))
            for rank in range(1, config.ranks):
                self._processes.append(launch(self._folder, rank))
        except BaseException:
            self.close()
            raise

    def assemble(self, device: torch.device) -> None:
        """Wait until every rank has its weights, and connect the mesh."""
        self.links = self._accept()
        self._listener.close()
        (self._folder / SOCKET).unlink()  # The folder stays, since NCCL goes on reading its store.
        threading.Thread(target=self._watch, name="saltern-ranks", daemon=True).start()
        with self.fatal():
            self.pids = [link.calls.receive() for link in self.links]
        timeout_s = 2 * self._patience_s  # The watch comes first: torch's own ends the whole process.
        with self.together("connect", self._folder, timeout_s):
            self._mesh.connect(self._folder, device, timeout_s)

    def serve(self, on_failure: Callable[[UnavailableError], None]) -> None:
        """The start is over, and the configured timeouts hold. `on_failure` is called from any thread."""
        self._silence_s, self._patience_s = self._config.rank_timeout_s, self._config.step_timeout_s
        self._on_failure = on_failure
        self.check()

    @contextmanager
    def together(self, method: str, *arguments: object) -> Iterator[None]:
        """The followers run `method` while the leader runs the block. They meet only in the mesh."""
        message = encode((method, arguments))
        with self.fatal():
            for link in self.links:
                link.calls.socket.sendall(message)
            yield

    @contextmanager
    def fatal(self) -> Iterator[None]:
        """For work that waits for other ranks, or leaves them out of step if it stops halfway."""
        self.check()
        self._waits[wait := object()] = time.monotonic()
        try:
            yield
        except Exception as error:
            if not self._ended.wait(_LAST_WORDS_S):  # A follower may be about to say why.
                self._fail(f"rank 0 has failed ({type(error).__name__}: {error})")
            raise UnavailableError(self._failure) from error
        finally:
            del self._waits[wait]
        self.check()  # A step that was aborted may end as if it had succeeded.

    def check(self) -> None:
        if self._failure is not None:
            raise UnavailableError(self._failure)

    def close(self) -> None:
        self._end("the ranks have stopped", failed=False)
        for abort in self._aborts:
            abort.join(_ABORT_S)
        self._listener.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _accept(self) -> list[Link]:
        channels: defaultdict[int, dict[str, Channel]] = defaultdict(dict)
        ranks = range(1, self._config.ranks)
        deadline = time.monotonic() + self._silence_s
        self._listener.settimeout(_POLL_S)
        while missing := [rank for rank in ranks if len(channels[rank]) < len(Link._fields)]:
            try:
                channel = Channel(self._listener.accept()[0])
                rank, name = channel.receive()
                channels[rank][name] = channel
            except OSError:
                if exited := [rank for rank in missing if self._processes[rank - 1].exited()]:
                    raise UnavailableError(f"rank {exited[0]} exited as it started") from None
                if time.monotonic() > deadline:
                    raise UnavailableError(
                        f"rank {missing[0]} did not start within {self._silence_s:g} s"
                    ) from None
        return [Link(**channels[rank]) for rank in ranks]

    def _watch(self) -> None:
        with selectors.DefaultSelector() as selector:
            for rank, link in enumerate(self.links, 1):
                selector.register(link.pulse.socket, selectors.EVENT_READ, rank)
            heard = dict.fromkeys(range(1, self._config.ranks), time.monotonic())
            while self._failure is None:
                now = time.monotonic()  # Before the look, so a pause of this process counts against nobody.
                for key, _ in selector.select(_POLL_S):
                    heard[key.data] = time.monotonic()
                    self._listen_to(key.data)
                if now - heard[rank := min(heard, key=heard.__getitem__)] > self._silence_s:
                    self._fail(f"rank {rank} has been silent for {self._silence_s:g} s")
                if now - min(self._waits.copy().values(), default=now) > self._patience_s:
                    self._fail(f"the ranks have not answered for {self._patience_s:g} s")

    def _listen_to(self, rank: int) -> None:
        pulse = self.links[rank - 1].pulse
        try:
            if complaint := pulse.receive():
                self._fail(f"rank {rank} has failed ({complaint})")
            else:
                pulse.send(self._silence_s)  # How long it may wait for the next answer.
        except OSError:
            self._fail(f"rank {rank} has exited")

    def _fail(self, reason: str) -> None:
        self._end(" ".join(reason.split()), failed=True)

    def _end(self, reason: str, *, failed: bool) -> None:
        with self._ending:
            if self._failure is not None:
                return
            self._failure = reason
            self._ended.set()
            if failed:
                logger.error("The replica cannot go on: %s.", reason)
                self._on_failure(UnavailableError(reason))
            for process in self._processes:  # This is what wakes a leader that waits in gloo.
                process.kill()
            self._aborts = self._mesh.abort()
            for link in self.links:
                for channel in link:
                    channel.hang_up()
