"""The disk tier's folder: which one this process may write, what it holds, and its size cap."""

import fcntl
import os
from contextlib import suppress
from itertools import count
from pathlib import Path

from kvcache.copies import PageHeader
from kvcache.memory_plan import MemoryPlan, file_bytes
from kvcache.storage.files import PageFiles, every_file, files_in, model_folder_name


def _lock_folder(root: Path, fingerprint: str) -> tuple[Path, int]:
    """Take a numbered folder that no live process holds, if possible one that has this model's pages."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    warm = sorted(path.parent for path in root.glob(f"[0-9]*/{model_folder_name(fingerprint)}"))
    for index in count():
        folder = warm[index] if index < len(warm) else root / str(index - len(warm))
        folder.mkdir(mode=0o700, exist_ok=True)
        if (lock := _try_lock(folder)) is not None:
            return folder, lock
    raise AssertionError


def _try_lock(folder: Path) -> int | None:
    lock = os.open(folder / "lock", os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # It lapses when the process dies.
    except OSError as error:
        os.close(lock)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return lock


def is_held(folder: Path) -> bool:
    """Whether a live process has this folder. It is let go at once, for a replica that may be starting."""
    if (lock := _try_lock(folder)) is not None:
        os.close(lock)
    return lock is None


class DiskFolder:
    """One thread writes and deletes. Any may read through `files`."""

    def __init__(self, root: Path, fingerprint: str, plan: MemoryPlan, quota_bytes: int) -> None:
        try:
            self.path, self._lock = _lock_folder(root.expanduser(), fingerprint)
        except OSError as error:
            raise ValueError(f"disk_cache_path {str(root)!r} cannot be used: {error.strerror}") from None
        self._page_bytes = [group.page_bytes for group in plan.groups]
        self.files = PageFiles(self.path, fingerprint, self._page_bytes)
        self.damaged = 0
        self.littered = False  # A file that should have been deleted may still be there.
        self._spare_bytes = quota_bytes
        # Other models' pages, newest first. They are kept for as long as this model leaves room for them.
        # One that a purge has deleted stays listed, and its room comes back when its turn to go comes.
        self._foreign: list[tuple[float, int, Path]] = []

    def scan(self) -> list[PageHeader]:
        """The pages that an earlier run left, oldest first. Deletes what can never be used."""
        heads = []
        for path in files_in(self.files.path):
            try:
                head = self.files.head(path) if path.suffix == ".page" else None
            except OSError:
                head = None
                self.damaged += 1
            if head and head.header.public:
                heads.append(head)
                self._spare_bytes -= file_bytes(head.payload_bytes)
            else:
                self._unlink(path)
        for path in every_file(self.path, but=self.files.path):
            with suppress(OSError):
                status = path.stat()
                self._foreign.append((status.st_mtime, status.st_size, path))
                self._spare_bytes -= status.st_size
        self._foreign.sort(reverse=True)
        self._shed_foreign(0)
        return [head.header for head in sorted(heads, key=lambda head: head.written_at)]

    def write(self, header: PageHeader, payload: memoryview) -> None:
        self._shed_foreign(file_bytes(payload.nbytes))
        self.files.write(header, payload)
        self._spare_bytes -= file_bytes(payload.nbytes)

    def delete(self, header: PageHeader) -> None:
        if self._unlink(self.files.path_of(header.group, header.key)):
            self._spare_bytes += file_bytes(self._page_bytes[header.group])

    def close(self) -> None:
        os.close(self._lock)

    def _unlink(self, path: Path) -> bool:
        try:
            path.unlink()
        except OSError as error:
            self.littered |= not isinstance(error, FileNotFoundError | NotADirectoryError)
            return False
        return True

    def _shed_foreign(self, wanted_bytes: int) -> None:
        while self._foreign and self._spare_bytes < wanted_bytes:
            _, size, path = self._foreign.pop()
            self._spare_bytes += size
            with suppress(OSError):
                path.unlink()
