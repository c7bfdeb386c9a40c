"""A folder of page files that several writers keep within one size, with no lock between them."""

import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvcache.copies import PageHeader
from kvcache.keys import Key, Scope
from kvcache.memory_plan import file_bytes
from kvcache.retention import Retention
from kvcache.storage.files import MODEL_FOLDERS, PageFiles, delete_pages, every_file, files_in, sync_deletions
from kvcache.storage.pagefile import DamagedPageError, FileHead
from kvcache.storage.purge_marks import PurgeMarks

_SWEEPS_PER_FILL = 16
_RETRY_S = 10.0  # A folder that is full of higher priorities is not counted again for every lower one.
_ABANDONED_S = 600.0  # A half-written file this old has lost its writer.


class _File(NamedTuple):
    path: Path
    status: os.stat_result
    head: FileHead | None  # None for another model's.


class Volume:
    """Each writer counts the folder again after writing a sixteenth of the cap, and may overshoot by that."""

    def __init__(self, root: Path, fingerprint: str, page_bytes: Sequence[int], max_bytes: int) -> None:
        self._root = root.expanduser()
        try:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"the connector's path {str(root)!r} cannot be used: {error.strerror}") from None
        if max_bytes < (least := sum(map(file_bytes, page_bytes))):
            raise ValueError(f"the connector's max_size is {max_bytes} bytes and it needs at least {least}")
        self.files = PageFiles(self._root, fingerprint, page_bytes)
        self.marks = PurgeMarks(self._root)
        self._max_bytes = max_bytes
        self._allowance_bytes = 0
        self._refused: tuple[int, float] = (-1, 0.0)  # The priority that found no room, and until when.

    def read(self, group: int, key: Key, payload: memoryview) -> Retention | None:
        path = self.files.path_of(group, key)
        try:
            head = self.files.read(group, key, payload)
        except DamagedPageError:
            path.unlink(missing_ok=True)  # Or it would stand in the way of a good copy.
            return None
        except FileNotFoundError:
            return None
        with suppress(OSError):
            os.utime(path)  # The time of its last use orders eviction.
        return head.header.retention

    def write(self, header: PageHeader, payload: memoryview) -> None:
        size = file_bytes(payload.nbytes)
        # No request holds this copy, so its countdown starts now.
        header = header._replace(
            retention=header.retention._replace(expires_in_s=header.retention.duration_s)
        )
        priority, now = header.retention.priority, time.monotonic()
        if self._allowance_bytes < size and (priority > self._refused[0] or now > self._refused[1]):
            self._sweep(max(size, self._max_bytes // _SWEEPS_PER_FILL), priority)
            self._refused = (priority if self._allowance_bytes < size else -1, now + _RETRY_S)
        if self._allowance_bytes >= size:
            self._allowance_bytes -= size
            self.files.write(header, payload)

    def purge(self, until: Mapping[Scope, float]) -> None:
        """Delete each scope's pages up to a Unix time, and all those that any writer has marked."""
        marks = self.marks.read()
        if marks or until:
            delete_pages(every_file(self._root), {**until, **dict.fromkeys(marks.values(), math.inf)})
        if marks:
            sync_deletions(self._root)
            self.marks.remove(marks)

    def _list(self) -> Iterator[_File]:
        for folder in self._root.glob(MODEL_FOLDERS):
            for path in files_in(folder):
                with suppress(FileNotFoundError):  # Another writer was quicker.
                    status, head = path.stat(), None
                    if path.suffix != ".page":
                        if time.time() - status.st_mtime > _ABANDONED_S:
                            path.unlink()
                        continue
                    with suppress(DamagedPageError):
                        head = self.files.head(path) if folder == self.files.path else None
                    yield _File(path, status, head)

    def _sweep(self, wanted_bytes: int, priority: int) -> None:
        """Free room from the cheapest and oldest, tails first, and never from a page above `priority`."""
        files = list(self._list())
        free_bytes = self._max_bytes - sum(file_bytes(file.status.st_size) - file_bytes(0) for file in files)
        if free_bytes < wanted_bytes:
            for (its_priority, *_), file in sorted(_weigh(files), key=lambda each: each[0]):
                if free_bytes >= wanted_bytes or its_priority > priority:
                    break
                file.path.unlink(missing_ok=True)
                free_bytes += file_bytes(file.status.st_size) - file_bytes(0)
        self._allowance_bytes = min(wanted_bytes, free_bytes)


def _weigh(files: list[_File]) -> list[tuple[tuple[int, float, int], _File]]:
    """A page counts with the priority and last use of its best descendant, and goes after it."""
    headers = {file.head.header[:2]: file for file in files if file.head}
    weights: dict[Path, tuple[int, float, int]] = {}

    def own(file: _File) -> tuple[int, float]:
        return (file.head.header.retention if file.head else Retention()).priority, file.status.st_mtime

    for start in sorted(files, key=own, reverse=True):
        file: _File | None = start
        height = 0
        while file and file.path not in weights:
            weights[file.path] = (*own(start), height)
            file = headers.get((file.head.header.group, file.head.header.parent)) if file.head else None
            height += 1
    return [(weights[file.path], file) for file in files]
