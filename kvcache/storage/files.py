"""One model's page files in a folder. Every method blocks, and raises `OSError` when the disk fails."""

import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from kvcache.copies import PageHeader
from kvcache.keys import Key, Scope, digest
from kvcache.memory_plan import DISK_HEADER_BYTES
from kvcache.storage import pagefile
from kvcache.storage.pagefile import DamagedPageError, FileHead

MODEL_FOLDERS = "v[0-9]*-" + "[0-9a-f]" * 32
_FILES = ("??/*.page", "??/*.part")


def model_folder_name(fingerprint: str) -> str:
    return f"v{pagefile.FORMAT_VERSION}-{digest(fingerprint.encode()).hex()}"


def files_in(model_folder: Path) -> Iterator[Path]:
    for pattern in _FILES:
        yield from model_folder.glob(pattern)


def every_file(folder: Path, but: Path | None = None) -> Iterator[Path]:
    """The files of all models."""
    for model_folder in folder.glob(MODEL_FOLDERS):
        if model_folder != but:
            yield from files_in(model_folder)


def delete_pages(paths: Iterable[Path], until: Mapping[Scope, float]) -> None:
    """Delete each scope's pages up to a Unix time. A failure is raised once the rest have been tried."""
    failure = None
    for path in paths:
        try:
            head = PageFiles.any_head(path)
            owner = head.header.owner
            if any(head.written_at <= until.get(each, 0.0) for each in (Scope(*owner), Scope(owner.tenant))):
                path.unlink()
        except (FileNotFoundError, DamagedPageError):
            continue
        except OSError as error:
            failure = error
    if failure:
        raise failure


def write_synced(path: Path, data: bytes) -> None:
    with open(path, "wb", opener=private_opener) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Make the names in it, and those that have gone, survive a loss of power."""
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def sync_deletions(folder: Path) -> None:
    """Or a loss of power could bring back a page that a record says is gone."""
    for each in folder.glob(f"{MODEL_FOLDERS}/??/"):
        sync_folder(each)


def private_opener(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


class PageFiles:
    def __init__(self, folder: Path, fingerprint: str, page_bytes: Sequence[int]) -> None:
        self.path = folder / model_folder_name(fingerprint)
        self._model = digest(fingerprint.encode())
        self._page_bytes = page_bytes  # By group.

    def path_of(self, group: int, key: Key) -> Path:
        name = key.hex()
        return self.path / name[:2] / f"{name}-{group}.page"

    def write(self, header: PageHeader, payload: memoryview) -> None:
        """A crash leaves a whole file, or one that fails its checksum. So nothing needs to be synced."""
        path = self.path_of(header.group, header.key)
        for folder in (self.path, path.parent):
            folder.mkdir(mode=0o700, exist_ok=True)
        part = path.with_suffix(f".{secrets.token_hex(4)}.part")
        try:
            with open(part, "xb", opener=private_opener) as file:
                file.write(pagefile.encode_head(header, self._model, payload, time.time()))
                file.write(payload)
            part.replace(path)
        except OSError:
            with suppress(OSError):
                part.unlink()
            raise

    def read(self, group: int, key: Key, payload: memoryview) -> FileHead:
        with open(self.path_of(group, key), "rb", opener=private_opener) as file:
            head = pagefile.decode_head(file.read(DISK_HEADER_BYTES), self._model, time.time())
            if file.readinto(payload) != payload.nbytes:
                raise DamagedPageError("the file is cut short")
        pagefile.check_payload(head, group, key, payload)
        return head

    def head(self, path: Path) -> FileHead:
        """Check all of a file but its payload."""
        with open(path, "rb", buffering=0, opener=private_opener) as file:
            head = pagefile.decode_head(file.read(pagefile.HEAD_BYTES), self._model, time.time())
            size = os.fstat(file.fileno()).st_size
        group = head.header.group
        if group >= len(self._page_bytes) or path != self.path_of(group, head.header.key):
            raise DamagedPageError("the file holds another page")
        if size != DISK_HEADER_BYTES + self._page_bytes[group]:
            raise DamagedPageError("the file has the wrong size")
        return head

    @staticmethod
    def any_head(path: Path) -> FileHead:
        """Of any model's page."""
        with open(path, "rb", buffering=0, opener=private_opener) as file:
            return pagefile.decode_head(file.read(pagefile.HEAD_BYTES), None, time.time())

    def rewrite(self, header: PageHeader, unix_time: float) -> None:
        with open(self.path_of(header.group, header.key), "r+b", buffering=0, opener=private_opener) as file:
            file.seek(pagefile.RETENTION_OFFSET)
            file.write(pagefile.encode_retention(header.retention, unix_time))
