"""A disk folder's two records of purges: those that it has accepted, and those whose files are gone."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from itertools import product
from pathlib import Path

from kvcache.purges import ACCEPTED_HEADER, HEADER, Purge, PurgeLog
from kvcache.storage.disk import DiskFolder, is_held
from kvcache.storage.files import delete_pages, every_file, sync_deletions, sync_folder, write_synced
from kvcache.storage.io_threads import IoThreads

logger = logging.getLogger(__name__)

_FINISHED, _ACCEPTED = "purges", "purges-accepted"
_HEADERS = {_FINISHED: HEADER, _ACCEPTED: ACCEPTED_HEADER}
_STOPPING_S = 0.5


class PurgeRecords:
    """Make it before the folder is scanned. Each record has a thread, so neither waits for page files."""

    def __init__(self, disk: DiskFolder) -> None:
        self._disk = disk
        self._stop_at = math.inf
        try:
            self._finished = _read(disk.path, _FINISHED) or PurgeLog()
            if _read(disk.path, _ACCEPTED) is None:  # Any page may be one whose purge was answered.
                logger.warning("%s is damaged, so that folder's pages are deleted.", disk.path / _ACCEPTED)
                for path in every_file(disk.path):
                    path.unlink()
                sync_deletions(disk.path)
                self._write(_ACCEPTED, self._finished)
        except OSError as error:
            raise ValueError(f"{error.filename or disk.path} cannot be used: {error.strerror}") from None
        self._accepting = _LatestLog("saltern-accept", lambda log: self._write(_ACCEPTED, log))
        try:
            self._finishing = _LatestLog("saltern-finish", self._finish)
        except BaseException:
            self._accepting.lane.close(time.monotonic() + _STOPPING_S)
            raise

    def read(self) -> tuple[PurgeLog, list[Purge]]:
        """The purges that this folder has finished, and all that it or a folder beside it knows of."""
        purges: list[Purge] = []
        for folder, name in product(self._folders(), _HEADERS):
            try:
                log = _read(folder, name)
            except OSError:
                if folder == self._disk.path:
                    raise
                log = None
            if log is None:
                logger.warning("%s cannot be read. Purges that only it has are not applied.", folder / name)
            purges += log or ()
        return self._finished.copy(), purges

    def accept(self, log: PurgeLog) -> Future[None]:
        """Done once a restart would carry out these purges."""
        return self._accepting.put(log)

    def finish(self, log: PurgeLog) -> Future[None]:
        """The cache has deleted its own files of these purges. Delete the others, and record that."""
        return self._finishing.put(log)

    def close(self, deadline: float) -> bool:
        """What is unfinished by then is left to the next start. False if a thread is stuck."""
        self._stop_at = deadline - _STOPPING_S
        return all([each.lane.close(deadline) for each in (self._accepting, self._finishing)])  # noqa: C419

    def _finish(self, log: PurgeLog) -> None:
        disk = self._disk
        for folder in self._folders():
            # Whoever takes such a folder reads this one's record, so a failure there undoes no purge.
            with suppress(OSError):
                if folder != disk.path and not is_held(folder):
                    self._delete(every_file(folder), (_read(folder, _FINISHED) or PurgeLog()).news(log))
        self._delete(every_file(disk.path, but=disk.files.path), self._finished.news(log))
        if disk.littered:  # Left unfinished, they are carried out again at the next start.
            raise OSError("a purged page's file could not be deleted")
        sync_deletions(disk.path)
        self._write(_FINISHED, log)
        self._finished = log

    def _delete(self, files: Iterator[Path], purges: list[Purge]) -> None:
        def in_time() -> Iterator[Path]:
            for path in files:
                if time.monotonic() > self._stop_at:
                    raise TimeoutError("the engine stopped before a purge's files were all deleted")
                yield path

        if purges:
            delete_pages(in_time(), {purge.scope: math.inf for purge in purges})

    def _folders(self) -> list[Path]:
        return [folder for folder in self._disk.path.parent.glob("[0-9]*/") if folder.name.isdigit()]

    def _write(self, name: str, log: PurgeLog) -> None:
        folder = self._disk.path
        part = folder / f"{name}.part"
        write_synced(part, log.encode(_HEADERS[name]))
        part.replace(folder / name)
        sync_folder(folder)
        sync_folder(folder.parent)


def _read(folder: Path, name: str) -> PurgeLog | None:
    """None if it is damaged. A failure to read it may pass, and is raised."""
    try:
        return PurgeLog.parse((folder / name).read_bytes(), _HEADERS[name])
    except FileNotFoundError:
        return PurgeLog()
    except ValueError:
        return None


class _LatestLog:
    """Works on logs on a thread of its own. A log covers the earlier ones, so only the latest waits."""

    def __init__(self, name: str, work: Callable[[PurgeLog], None]) -> None:
        self.lane = IoThreads(name, failure="A purge could not be recorded")
        self._work = work
        self._lock = threading.Lock()
        self._waiting: tuple[PurgeLog, Future[None]] | None = None

    def put(self, log: PurgeLog) -> Future[None]:
        with self._lock:
            if self._waiting is None:
                self.lane.calls.put(self._run)
            self._waiting = log, self._waiting[1] if self._waiting else Future()
            return self._waiting[1]

    def _run(self) -> None:
        with self._lock:
            assert self._waiting is not None
            (log, done), self._waiting = self._waiting, None
        try:
            self._work(log)
        except Exception as error:
            done.set_exception(error)
            raise
        done.set_result(None)
